package ioq

import (
	"time"

	"github.com/goiser/goiser/internal/reactor"
)

const (
	// runBytes bounds what one call of Run moves, so that one session's large writes do not hold up the reactor's
	// other sessions.
	runBytes = 256 << 10
	// sameDomainCalls is how many inline calls in a row must go to one domain, after a call to another, before a
	// runner borrows a ring again. Changing domain while it has a ring costs a new goroutine.
	sameDomainCalls = 1024
)

// Runner makes the inline calls of all the channels that one reactor serves, and drives the ring that
// they share. It belongs to the reactor's goroutine, and is its [reactor.Companion].
type Runner struct {
	scheduler *Scheduler
	takeOver  func()
	watch     inlineWatch

	loan             *loan  // The ring, while that has transfers.
	lastDomain       uint64 // The domain of the latest inline call.
	callsUntilBorrow int    // How many more calls it must keep to that domain before it borrows a ring.
}

// NewRunner returns a runner. The function takeOver starts a new goroutine for the reactor, in place of
// one that has blocked in storage or must stay with its ring. Any goroutine may call it, and it must not block.
func (s *Scheduler) NewRunner(takeOver func()) *Runner {
	return &Runner{scheduler: s, takeOver: takeOver}
}

// inlineRun is the state of the goroutine in Run, which keeps it if another takes over the reactor.
type inlineRun struct {
	loan      *loan
	mayBorrow bool
}

// Run runs some of a channel's reads and writes that are not expected to block, and reports whether there were
// any. Call it only where another goroutine could take over the reactor. If takenOver is true, one has done so,
// and the caller must not touch the runner or its channels again.
func (r *Runner) Run(c *Channel) (ran, takenOver bool) {
	if c.inline.empty() {
		return false, false
	}
	run := r.beginRun()
	owner := true
	for room := runBytes; owner && room > 0 && !c.inline.empty(); {
		room, owner = r.runOnVolume(c, &run, room)
	}
	r.endRun(&run, owner)
	return true, !owner
}

func (r *Runner) beginRun() inlineRun {
	run := inlineRun{loan: r.loan}
	r.loan = nil
	r.watch.runs.Add(1)
	return run
}

func (r *Runner) endRun(run *inlineRun, owner bool) {
	if owner {
		r.loan = run.loan
	} else {
		r.scheduler.rings.drainAndReturn(run.loan)
	}
}

// runOnVolume runs the channel's next operations for as long as they are on one volume and there is
// room. It returns the room that is left, and whether the caller still owns the runner.
func (r *Runner) runOnVolume(c *Channel, run *inlineRun, room int) (_ int, owner bool) {
	q := c.inline.head.Queue
	// Each call may turn into a blocked thread, so a domain that has one gets no more.
	usable := !q.inlineDisabled() && q.domain.blocked.Load() == 0
	if usable && run.loan != nil && run.loan.domain != q.domain {
		r.takeOver() // This thread must stay with its ring.
		return room, false
	}
	began, calls := time.Since(r.scheduler.epoch), 0
	for room > 0 && !c.inline.empty() && c.inline.head.Queue == q {
		op := c.inline.pop()
		if op.Kind == Read {
			c.inlineReads -= len(op.Data)
		}
		if !usable {
			c.batch.push(op)
			continue
		}
		room -= len(op.Data)
		calls++
		if !r.runOne(c, op, run) {
			return room, false
		}
	}
	if calls > 0 {
		q.noteRun(time.Since(r.scheduler.epoch)-began, calls)
	}
	return room, true
}

// runOne reports whether the caller still owns the runner.
func (r *Runner) runOne(c *Channel, op *Op, run *inlineRun) (owner bool) {
	q := op.Queue
	run.mayBorrow = r.noteDomain(q.domain)
	call := r.beginCall(q)
	result := op.runInline(run)
	if !r.endCall(call, q) {
		switch result {
		case finished:
			c.deliver(op)
		case needsWorker:
			q.submit(op)
		case startedAsync, handedOver:
		}
		return false
	}
	switch result {
	case finished:
		c.done.push(op)
	case needsWorker:
		c.batch.push(op)
	case startedAsync:
		op.async = true
		c.async++
	case handedOver:
	}
	return true
}

// noteDomain records the domain of an inline call, and reports whether the runner may borrow a ring.
func (r *Runner) noteDomain(d *domain) (mayBorrow bool) {
	switch {
	case r.lastDomain != d.id && r.lastDomain != 0:
		r.callsUntilBorrow = sameDomainCalls
	case r.callsUntilBorrow > 0:
		r.callsUntilBorrow--
	}
	r.lastDomain = d.id
	return r.callsUntilBorrow == 0
}

// Turn gives the kernel what is left of the ring's batch, and completes the transfers that have ended.
func (r *Runner) Turn() reactor.Outcome {
	l := r.loan
	if l == nil {
		return reactor.Idle
	}
	if l.kernel.Queued() > 0 || l.err != nil {
		run := r.beginRun()
		owner := r.submit(l)
		r.endRun(&run, owner)
		if !owner {
			return reactor.TakenOver
		}
	}
	pending := l.pending()
	l.reap()
	if l.pending() == 0 {
		r.loan = nil
		r.scheduler.rings.giveBack(l)
	} else if l.pending() == pending {
		return reactor.Idle
	}
	return reactor.Worked
}

// submit reports whether the caller still owns the runner.
func (r *Runner) submit(l *loan) (owner bool) {
	q := l.queue
	call := r.beginCall(q)
	l.enter(0)
	if !r.endCall(call, q) {
		return false
	}
	if l.err != nil {
		r.takeOver() // A ring that has failed can no longer wake a reactor.
	}
	return l.err == nil
}

// Interest returns the ring's descriptor while it has transfers.
func (r *Runner) Interest() (_ reactor.Interest, exists bool) {
	if r.loan == nil {
		return reactor.Interest{}, false
	}
	// With requests still queued the kernel is short of memory, and needs another Turn.
	return reactor.Interest{FD: r.loan.kernel.Descriptor(), Readable: true, Writable: r.loan.kernel.Queued() > 0}, true
}

// Close waits for the transfers on the ring.
func (r *Runner) Close() { r.scheduler.rings.drainAndReturn(r.loan) }
