package throttle

import (
	"math"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/alloctest"
)

const mib = 1 << 20

func limiter(iops, bandwidth int64) *Limiter {
	l := new(Limiter)
	l.Set(iops, bandwidth)
	return l
}

// client sends commands of one length for as long as it may.
type client struct {
	Flow
	length int
	late   time.Duration // How much later than it was told it asks again.
	think  time.Duration // The pause after each command.
	due    time.Time
	passed int
}

func newClient(length int, limiters ...*Limiter) *client {
	c := &client{length: length}
	c.Follow(limiters...)
	return c
}

// clock is simulated time.
type clock struct{ now time.Time }

func newClock() *clock { return &clock{time.Unix(1, 0)} }

// run counts what each client passes in a span.
func (k *clock) run(span time.Duration, clients ...*client) {
	for _, c := range clients {
		c.due, c.passed = k.now, 0
	}
	for end := k.now.Add(span); ; {
		next := clients[0]
		for _, c := range clients {
			if c.due.Before(next.due) {
				next = c
			}
		}
		if !next.due.Before(end) {
			k.now = end
			return
		}
		k.now = next.due
		if wait := next.Pass(k.now, next.length); wait > 0 {
			next.due = k.now.Add(wait + next.late)
		} else {
			next.due = k.now.Add(next.think)
			next.passed++
		}
	}
}

func near(t *testing.T, what string, got, want int) {
	t.Helper()
	if math.Abs(float64(got-want)) > 0.03*float64(want)+1 {
		t.Errorf("%s: %d commands passed, want about %d", what, got, want)
	}
}

func TestRateIsReachedAndNotExceeded(t *testing.T) {
	for what, c := range map[string]struct {
		limiters []*Limiter
		length   int
		late     time.Duration
		want     int
	}{
		"IOPS":                     {[]*Limiter{limiter(2000, 0)}, 4096, 0, 20000},
		"one a second":             {[]*Limiter{limiter(1, 0)}, 4096, 0, 10},
		"a high rate, asked late":  {[]*Limiter{limiter(20000, 0)}, 4096, 30 * time.Millisecond, 200000},
		"bandwidth":                {[]*Limiter{limiter(0, 4*mib)}, 4096, 0, 10240},
		"commands above the burst": {[]*Limiter{limiter(0, 2*mib)}, mib, 0, 20},
		"the lower of two parts":   {[]*Limiter{limiter(100, 4*mib)}, 4096, 0, 1000},
		"the lower of two limits":  {[]*Limiter{limiter(500, 0), nil, limiter(100, 0)}, 4096, 0, 1000},
		"waits do not add up":      {[]*Limiter{limiter(0, 2*mib), limiter(0, 2*mib)}, mib, 0, 20},
	} {
		alone := newClient(c.length, c.limiters...)
		alone.late = c.late
		newClock().run(10*time.Second, alone)
		near(t, what, alone.passed, c.want)
	}
}

func TestIdleTimeEarnsOnlyTheBurst(t *testing.T) {
	k, c := newClock(), newClient(4096, limiter(1000, 0))
	k.run(time.Second, c)
	k.now = k.now.Add(time.Hour)
	k.run(time.Nanosecond, c)
	if c.passed < 100 || c.passed > 201 { // The limiter's burst, and the surplus of a flow that was waiting.
		t.Errorf("after an hour, %d commands passed at once", c.passed)
	}
}

func TestFlowsShareEqually(t *testing.T) {
	disk := limiter(0, 20*mib)
	large, small := newClient(mib, disk), newClient(4096, disk)
	newClock().run(20*time.Second, large, small)
	near(t, "large commands", large.passed, 200)
	near(t, "small commands", small.passed, 200*256)

	disk = limiter(3000, 0)
	prompt, late, modest := newClient(0, disk), newClient(0, disk), newClient(0, disk, limiter(200, 0))
	late.late = 10 * time.Millisecond
	newClock().run(20*time.Second, prompt, late, modest)
	near(t, "a flow under a lower limit too", modest.passed, 20*200)
	near(t, "all flows", prompt.passed+late.passed+modest.passed, 20*3000)
	if late.passed < prompt.passed*9/10 {
		t.Errorf("a prompt flow passed %d commands, and a late one %d", prompt.passed, late.passed)
	}

	disk = limiter(10000, 0)
	deep, shallow := newClient(0, disk), newClient(0, disk)
	shallow.think = 20 * time.Microsecond
	newClock().run(10*time.Second, deep, shallow)
	if shallow.passed < 40000 {
		t.Errorf("beside %d commands of a deep queue, %d of a shallow one passed", deep.passed, shallow.passed)
	}
}

func TestFlowThatLeavesGivesUpItsShare(t *testing.T) {
	for what, leave := range map[string]func(*Flow){"StopWaiting": (*Flow).StopWaiting, "Follow": func(f *Flow) { f.Follow() }} {
		k, disk := newClock(), limiter(1000, 0)
		staying, leaving := newClient(0, disk), newClient(0, disk)
		k.run(time.Second, staying, leaving)
		leave(&leaving.Flow)
		k.run(10*time.Second, staying)
		near(t, what, staying.passed, 10000)
	}
}

func TestNewRateAppliesToWhatWaits(t *testing.T) {
	k, disk := newClock(), limiter(0, 1)
	c := newClient(mib, disk)
	if wait := c.Pass(k.now, mib); wait != maxWait {
		t.Fatalf("told to wait %v", wait)
	}
	for _, rate := range []int64{1000, 10} {
		disk.Set(0, rate*mib)
		k.run(10*time.Second, c)
		near(t, "after a change", c.passed, 10*int(rate))
	}
	for _, rate := range []int64{math.MaxInt64, 0} {
		disk.Set(rate, rate)
		if wait := c.Pass(k.now.Add(time.Millisecond), 256*mib); wait != 0 {
			t.Errorf("at a rate of %d, told to wait %v", rate, wait)
		}
	}
	c.Follow(disk)
	if c.Limited() {
		t.Error("a limiter without a bound is followed")
	}
}

func TestPassingAllocatesNothing(t *testing.T) {
	k, clients := newClock(), []*client{newClient(4096, limiter(1000, mib), limiter(2000, 0))}
	alloctest.None(t, func() { k.run(time.Second, clients...) })
}
