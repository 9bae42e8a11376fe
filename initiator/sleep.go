package initiator

import (
	"context"
	"runtime"
	"time"
)

// Wait is Poll that spins briefly and then sleeps until a request has finished. It returns none after
// a Wake, and fails only when ctx ends or the queue has been closed.
func (q *Queue) Wait(ctx context.Context) ([]*Request, error) {
	if q.mapping == nil {
		return nil, ErrClosed
	}
	if q.spinner == nil {
		spinner := crowd().Join()
		q.spinner = &spinner
	}
	for {
		progress := q.turn()
		if progress {
			q.spinner.Worked(q.clock.Time(q.now))
		}
		if q.signalled {
			// Its goroutine is queued on this processor, where spinning would keep it waiting.
			q.signalled = false
			runtime.Gosched()
		}
		switch {
		case len(q.finished) > 0 || q.takeWake():
			return q.take(), nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case progress || q.spinner.Spin(q.clock.Time(q.now)):
		case q.arm():
			q.watch(ctx)
			if !q.doze() && q.enlist() {
				q.spinner.Park(q.waiter, q.clock.Time(q.due))
			}
		}
	}
}

// Arm is for an owner that sleeps by its own means. If idle, it may sleep until fd is readable or the
// deadline has passed; otherwise there is work now. Either way it then calls Poll. The descriptor is
// always the same.
func (q *Queue) Arm() (fd int, deadline time.Time, idle bool) {
	armed := q.arm() && q.enlist()
	fd, idle = q.waiter.Export()
	return fd, q.clock.Time(q.due), !q.takeWake() && armed && idle
}

// Wake ends the owner's present or next sleep.
func (q *Queue) Wake() {
	q.woken.Store(true)
	q.waiter.Wake()
}

func (q *Queue) takeWake() bool { return q.woken.Load() && q.woken.Swap(false) }

// arm asks for wake-ups, looks once more, and reports whether there is still nothing to do.
func (q *Queue) arm() bool {
	dropped := q.eachSession(func(s *session) (bool, error) { return false, s.arm() })
	return !q.turn() && !dropped && len(q.finished) == 0 && !q.woken.Load()
}

// doze follows arm, and reports whether it has done in place of parking. A queue with nothing in
// flight waits for a goroutine and not for the kernel, and parking is quicker for that.
func (q *Queue) doze() bool {
	q.interests = q.interests[:0]
	for _, p := range q.paths {
		if s := p.session; s != nil && s.inFlight > 0 {
			q.interests = append(q.interests, s.interest)
		}
	}
	return len(q.interests) > 0 && q.spinner.Doze(q.waiter, q.interests, q.due-q.now)
}

// enlist follows arm. It has the waiter watch every session, and reports whether all are left.
func (q *Queue) enlist() bool {
	return !q.eachSession(func(s *session) (bool, error) { return false, q.waiter.Watch(s.interest) })
}

// watch has the end of ctx wake the owner. That allocates, but only for a new context.
func (q *Queue) watch(ctx context.Context) {
	if ctx.Done() == q.watched {
		return
	}
	if q.unwatch != nil {
		q.unwatch()
	}
	q.watched, q.unwatch = ctx.Done(), context.AfterFunc(ctx, q.waiter.Wake)
}

// runUntil serves the sessions for an owner that is opening or closing the queue.
func (q *Queue) runUntil(ctx context.Context, done func() bool) error {
	q.watch(ctx)
	for !done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if !q.turn() && q.arm() && q.enlist() {
			q.waiter.Park(q.clock.Time(q.due))
		}
	}
	return nil
}

// pause sleeps, and reports whether ctx has outlasted that.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
