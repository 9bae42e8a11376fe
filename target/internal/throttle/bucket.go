package throttle

import "time"

// bucket is a token bucket that divides its tokens equally among the claims that wait for them, so a flow of
// large commands gets no more than a flow of small ones. No goroutine hands the tokens out. The bucket keeps a
// running total of what one waiter has earned, and each claim collects the increase since it last looked.
type bucket struct {
	rate    float64 // Tokens a second. Zero is no bound.
	spare   float64 // Tokens earned while nobody waited, up to the burst.
	waiters int
	share   float64 // The running total of one waiter's tokens. It restarts when nobody waits.
}

// claim is one flow's account with a bucket.
type claim struct {
	balance   float64
	waiting   bool
	collected float64 // The bucket's share when the claim last collected it.
}

func (b *bucket) burst() float64 { return max(b.rate*Burst.Seconds(), 1) }

func (b *bucket) setRate(rate int64) {
	unbounded := b.rate == 0
	b.rate = float64(rate)
	if unbounded || b.spare > b.burst() {
		b.spare = b.burst()
	}
}

// earn adds the tokens of a span of time.
func (b *bucket) earn(elapsed time.Duration) {
	tokens := b.rate * elapsed.Seconds()
	if b.waiters > 0 {
		b.share += tokens / float64(b.waiters)
	} else {
		b.addSpare(tokens)
	}
}

func (b *bucket) addSpare(tokens float64) { b.spare = min(b.spare+tokens, b.burst()) }

// fill brings a claim's balance up to need, and returns zero. If it cannot, the claim waits, and fill
// returns when to try again.
func (b *bucket) fill(c *claim, need float64) time.Duration {
	if b.rate == 0 {
		b.leave(c)
		c.balance = need
		return 0
	}
	// A claim keeps some surplus, so that one which comes back late loses nothing.
	most := need + b.burst()/float64(max(b.waiters, 1))
	b.leave(c)
	if c.balance > most {
		b.addSpare(c.balance - most)
		c.balance = most
	}
	lacking := need - c.balance
	switch {
	case lacking <= 0:
		return 0
	case lacking <= b.spare:
		c.balance, b.spare = need, b.spare-lacking
		return 0
	}
	c.balance, b.spare = c.balance+b.spare, 0
	c.waiting, c.collected = true, b.share
	b.waiters++
	seconds := (need - c.balance) * float64(b.waiters) / b.rate
	return max(time.Duration(min(seconds, maxWait.Seconds())*float64(time.Second)), minWait)
}

// leave ends a claim's wait, if it has one, and gives it what it is owed.
func (b *bucket) leave(c *claim) {
	if !c.waiting {
		return
	}
	c.balance, c.waiting = c.balance+b.share-c.collected, false
	b.waiters--
	if b.waiters == 0 {
		b.share = 0 // A small total keeps its precision.
	}
}
