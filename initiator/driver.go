package initiator

import (
	"cmp"
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/reactor"
)

// cpuBudget lets a queue's owner busy-poll only while a processor is left over for other goroutines. It is
// global because all the queues of a process share its processors, whoever has opened them.
var cpuBudget = sync.OnceValue(reactor.NewCPUBudget)

// driver is what a queue shares with its siblings: the loop that their owner drives, in which each
// queue and each session is a member, and the requests that have finished.
type driver struct {
	loop   *reactor.Loop
	queues int // How many queues are open. The last to close closes the loop.

	finished  []*Request // The next Poll or Wait returns these.
	returned  []*Request // The last Poll or Wait returned these. The two slices swap, so neither is allocated again.
	timed     bool       // Whether any of the queues has timestamps.
	signalled bool       // Whether a caller in another goroutine has just been given its result.

	watched <-chan struct{} // The Done channel of the context whose end wakes the owner.
	unwatch func() bool
	woken   atomic.Bool
}

func (d *driver) poll(clock *monotonic.Clock) []*Request {
	if d.queues > 0 {
		d.loop.Round()
	}
	return d.takeFinished(clock)
}

func (d *driver) takeFinished(clock *monotonic.Clock) []*Request {
	d.finished, d.returned = d.returned[:0], d.finished
	if d.timed && len(d.returned) > 0 {
		now := clock.Now()
		for _, r := range d.returned {
			if r.Submitted != 0 {
				r.Polled = now
			}
		}
	}
	return d.returned
}

func (d *driver) wait(ctx context.Context, clock *monotonic.Clock) ([]*Request, error) {
	for {
		outcome := d.loop.Round()
		if outcome != reactor.Idle {
			d.loop.Pace(outcome)
		}
		if d.signalled {
			// The caller that was just woken is queued on this processor, where polling would keep it waiting.
			d.signalled = false
			runtime.Gosched()
		}
		switch {
		case len(d.finished) > 0 || d.takeWake():
			return d.takeFinished(clock), nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case outcome == reactor.Idle:
			d.watch(ctx)
			d.loop.Pace(outcome)
		}
	}
}

func (d *driver) arm() (fd int, deadline time.Time, idle bool) {
	if d.queues == 0 {
		return -1, time.Now(), false
	}
	fd, deadline, idle = d.loop.Export()
	return fd, deadline, !d.takeWake() && idle && len(d.finished) == 0
}

// wake is the one method of a driver that any goroutine may call.
func (d *driver) wake() {
	d.woken.Store(true)
	d.loop.Interrupt()
}

func (d *driver) takeWake() bool { return d.woken.Load() && d.woken.Swap(false) }

// watch arranges for the owner to wake when ctx ends. That allocates, but only for a new context.
func (d *driver) watch(ctx context.Context) {
	if ctx.Done() == d.watched {
		return
	}
	if d.unwatch != nil {
		d.unwatch()
	}
	d.watched, d.unwatch = ctx.Done(), context.AfterFunc(ctx, d.loop.Interrupt)
}

// runUntil serves the sessions for an owner that is opening or closing a queue.
func (d *driver) runUntil(ctx context.Context, done func() bool) error {
	d.watch(ctx)
	defer d.loop.Suspend()
	for outcome := d.loop.Round(); !done(); outcome = d.loop.Round() {
		if err := ctx.Err(); err != nil {
			return err
		}
		d.loop.Pace(min(outcome, reactor.Served)) // Polling would only slow the logins down.
	}
	return nil
}

// removeQueue is the last step of disconnecting a queue.
func (d *driver) removeQueue() {
	d.queues--
	if d.queues == 0 {
		d.watch(context.Background())
		d.loop.Close()
	}
}

// disownBuffers is for a queue that closes while a sibling has yet to return its finished requests. It
// removes their buffers, which lie in a mapping that is about to go, and gives them an error instead.
func (d *driver) disownBuffers(mapping []byte) {
	for _, r := range d.finished {
		for _, buffer := range []*[]byte{&r.Data, &r.Command.In, &r.Command.Out} {
			if _, inside := arena.Offset(mapping, *buffer); inside {
				*buffer, r.Err = nil, cmp.Or(r.Err, ErrClosed)
			}
		}
	}
}
