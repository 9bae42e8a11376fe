// Package throttle bounds the rate of commands and of their bytes.
//
// A [Limiter] is one limit, such as that of a disk. A [Flow] is one session's commands to one disk. Call
// [Flow.Pass] for each command in order, to charge it to all the limiters that apply. Nothing here blocks,
// allocates for a command or has a goroutine: a flow that must wait is told when to ask again.
package throttle

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

const (
	// Burst is how much of its rate a limiter saves up while it is not used.
	Burst = 100 * time.Millisecond
	// A flow waits at least minWait, so that a high rate passes its commands in batches. It asks again
	// after maxWait at the latest, and so notices a new rate, or that other flows have stopped waiting.
	minWait = time.Millisecond
	maxWait = Burst / 2
)

// The resources that a limiter bounds.
const (
	commands = iota
	bytes
	resources
)

// Limiter is a limit that any number of flows share equally. It is safe for concurrent use. The zero
// value bounds nothing.
type Limiter struct {
	mu              sync.Mutex
	iops, bandwidth int64
	buckets         [resources]bucket
	updated         time.Time
}

// Set changes the commands and the bytes that may pass in a second. Zero is no bound.
func (l *Limiter) Set(iops, bandwidth int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.iops, l.bandwidth = iops, bandwidth
	l.buckets[commands].setRate(iops)
	l.buckets[bytes].setRate(bandwidth)
}

// Rates returns what was last set.
func (l *Limiter) Rates() (iops, bandwidth int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.iops, l.bandwidth
}

// advance adds the tokens earned up to now. The caller holds the lock. Each reactor reads the clock for itself,
// so now may lie before the last update.
func (l *Limiter) advance(now time.Time) {
	if elapsed := now.Sub(l.updated); elapsed > 0 {
		l.updated = now
		for i := range l.buckets {
			l.buckets[i].earn(elapsed)
		}
	}
}

// account is a flow's claims on one limiter.
type account struct {
	limiter *Limiter
	claims  [resources]claim
}

// fill returns zero if the account has all that is needed, and otherwise when to try again.
func (a *account) fill(now time.Time, need [resources]float64) (wait time.Duration) {
	l := a.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	l.advance(now)
	for i := range l.buckets {
		wait = sooner(wait, l.buckets[i].fill(&a.claims[i], need[i]))
	}
	return wait
}

func (a *account) leave() {
	l := a.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.buckets {
		l.buckets[i].leave(&a.claims[i])
	}
}

// sooner returns the shorter of two waits, where zero stands for none.
func sooner(a, b time.Duration) time.Duration { return cmp.Or(min(a, b), a, b) }

// Flow is a sequence of commands under some limiters. One goroutine at a time owns it. The zero value
// is under none.
type Flow struct{ accounts []account }

// Limited reports whether the flow is under any limiter.
func (f *Flow) Limited() bool { return len(f.accounts) > 0 }

// Follow puts the flow under those of the limiters that are not nil and now have a bound, and no others.
func (f *Flow) Follow(limiters ...*Limiter) {
	f.StopWaiting()
	former := f.accounts
	f.accounts = nil
	for _, l := range limiters {
		if l == nil {
			continue
		}
		if iops, bandwidth := l.Rates(); iops == 0 && bandwidth == 0 {
			continue
		}
		next := account{limiter: l}
		if i := slices.IndexFunc(former, func(a account) bool { return a.limiter == l }); i >= 0 {
			next = former[i]
		}
		f.accounts = append(f.accounts, next)
	}
}

// Pass charges the flow for a command of length bytes, and returns zero. If the command must wait, it returns
// how long to wait before asking again. The flow then earns its share of each limiter that holds it back, until
// it passes or calls StopWaiting. It earns from all of them at once, so their waits do not add up.
func (f *Flow) Pass(now time.Time, length int) (wait time.Duration) {
	need := [resources]float64{commands: 1, bytes: float64(length)}
	for i := range f.accounts {
		wait = sooner(wait, f.accounts[i].fill(now, need))
	}
	if wait > 0 {
		return wait
	}
	for i := range f.accounts {
		for resource, amount := range need {
			f.accounts[i].claims[resource].balance -= amount
		}
	}
	return 0
}

// StopWaiting leaves the flow's share to others, when the command that had to wait is gone.
func (f *Flow) StopWaiting() {
	for i := range f.accounts {
		f.accounts[i].leave()
	}
}
