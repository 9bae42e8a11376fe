package initiator

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/reactor"
)

// crowd is shared because the processors are: owners may poll only while one is left over.
var crowd = sync.OnceValue(reactor.NewCPUBudget)

// driver is what a queue shares with its siblings: the loop that their owner drives, in which each
// queue and each session is a member, and the requests that have finished.
type driver struct {
	loop   *reactor.Loop
	queues int // Those that are open. The loop is closed with the last.

	finished, returned []*Request
	timed              bool // Whether any of the queues has timestamps.
	signalled          bool // Whether a caller in another goroutine has just been given its result.

	watched <-chan struct{} // The context whose end wakes the owner.
	unwatch func() bool
	woken   atomic.Bool
}

// Poll sends what was submitted and returns the requests that have finished, without blocking. The
// slice is valid until the next Poll or Wait.
func (q *Queue) Poll() []*Request {
	if q.queues > 0 {
		q.loop.Round()
	}
	return q.take()
}

func (q *Queue) take() []*Request {
	q.finished, q.returned = q.returned[:0], q.finished
	if q.timed && len(q.returned) > 0 {
		now := q.clock.Now()
		for _, r := range q.returned {
			if r.Submitted != 0 {
				r.Polled = now
			}
		}
	}
	return q.returned
}

// Wait is Poll that polls briefly and then sleeps until a request has finished. It returns none after
// a Wake, and fails only when ctx ends or the queue has been closed.
func (q *Queue) Wait(ctx context.Context) ([]*Request, error) {
	if q.mapping == nil {
		return nil, ErrClosed
	}
	for {
		outcome := q.loop.Round()
		if outcome != reactor.Idle {
			q.loop.Pace(outcome)
		}
		if q.signalled {
			// Its goroutine is queued on this processor, where polling would keep it waiting.
			q.signalled = false
			runtime.Gosched()
		}
		switch {
		case len(q.finished) > 0 || q.takeWake():
			return q.take(), nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case outcome == reactor.Idle:
			q.watch(ctx)
			q.loop.Pace(outcome)
		}
	}
}

// Arm is for an owner that sleeps by its own means. If idle, it may sleep until fd is readable or the
// deadline has passed; otherwise there is work now. Either way it then calls Poll. The descriptor is
// always the same.
func (q *Queue) Arm() (fd int, deadline time.Time, idle bool) {
	if q.queues == 0 {
		return -1, time.Now(), false
	}
	fd, deadline, idle = q.loop.Export()
	return fd, deadline, !q.takeWake() && idle && len(q.finished) == 0
}

// Wake ends the owner's present or next sleep.
func (q *Queue) Wake() {
	q.woken.Store(true)
	q.loop.Interrupt()
}

func (d *driver) takeWake() bool { return d.woken.Load() && d.woken.Swap(false) }

// watch has the end of ctx wake the owner. That allocates, but only for a new context.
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

// leave is the last step of closing a queue.
func (d *driver) leave() {
	d.queues--
	if d.queues == 0 {
		d.watch(context.Background())
		d.loop.Close()
	}
}
