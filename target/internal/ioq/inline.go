package ioq

import (
	"errors"

	"github.com/goiser/goiser/internal/wait"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// settledCalls is how many inline calls on one domain follow a call on another before the owner
// borrows a ring again. Each change of domain under a loan costs a new goroutine.
const settledCalls = 1024

// outcome is what became of an operation that was tried inline. After the last two it may already
// have been completed.
type outcome uint8

const (
	finished    outcome = iota
	needsWorker         // It holds no lock.
	launched            // A Starter has it, or the owner's ring.
	handedOver          // Its domain's ring thread has it.
)

// mayRunInline reports whether a Read or a Write has any way to run but on a worker.
func (q *Queue) mayRunInline(op *Op) bool {
	v := q.volume
	return len(op.Data) > 0 && !q.tripped() &&
		(v.CanTry(op.writes()) || v.CanStart() || op.writes() && q.cachesWritesQuickly())
}

// inlineRun is what belongs to the goroutine in RunInline, and stays with it if it is relieved.
type inlineRun struct {
	lender    *lender
	entered   *domain
	loan      *loan
	mayBorrow bool
}

// RunInline runs the reads and writes that are not expected to block, and reports whether there were
// any. The owner calls it at a point where another goroutine could carry on in its place. If the
// owner has been relieved, another goroutine has done so, and the caller must leave the channel alone.
func (c *Channel) RunInline() (ran, relieved bool) {
	if c.inline.empty() && (c.loan == nil || c.loan.kernel.Queued() == 0) {
		return false, false
	}
	run := inlineRun{lender: &c.scheduler.lender, loan: c.loan}
	c.inlineReads, c.loan = 0, nil
	c.watch.runs.Add(1)
	owner := c.runEach(&run) && c.submitLoan(&run)
	run.entered.leaveInline()
	if owner {
		c.loan = run.loan
	} else {
		run.lender.settle(run.loan)
	}
	return true, !owner
}

// Detach is for an owner that will take no more turns. If it drives a ring, it is relieved, as in
// RunInline, and the next owner needs only Collect to get every operation back.
func (c *Channel) Detach() (relieved bool) {
	borrowed, lender := c.loan, &c.scheduler.lender
	if borrowed == nil {
		return false
	}
	c.loan = nil
	c.relieve()
	lender.settle(borrowed)
	return true
}

// runEach reports whether the caller still owns the channel.
func (c *Channel) runEach(run *inlineRun) (owner bool) {
	for !c.inline.empty() {
		q := c.inline.head.Queue
		if run.loan != nil && run.loan.domain != q.domain {
			c.relieve() // This thread must stay with its ring.
			return false
		}
		op := c.inline.pop()
		if q.domain != run.entered {
			run.entered.leaveInline()
			run.entered = q.domain.enterInline()
		}
		if run.entered == nil || q.tripped() {
			c.batch.push(op)
			continue
		}
		run.mayBorrow = c.noteDomain(q.domain)
		call := c.beginCall(q)
		result := op.runInline(run)
		if !c.endCall(call, q) {
			switch result {
			case finished:
				c.deliver(op)
			case needsWorker:
				q.submit(op)
			case launched, handedOver:
			}
			return false
		}
		switch result {
		case finished:
			c.done.push(op)
		case needsWorker:
			c.batch.push(op)
		case launched:
			op.launched = true
			c.launched++
		case handedOver:
		}
	}
	return true
}

// noteDomain reports whether the channel's inline calls have kept to one domain of late.
func (c *Channel) noteDomain(d *domain) (settled bool) {
	switch {
	case c.lastDomain != d.id && c.lastDomain != 0:
		c.unsettled = settledCalls
	case c.unsettled > 0:
		c.unsettled--
	}
	c.lastDomain = d.id
	return c.unsettled == 0
}

// submitLoan gives the kernel the rest of a batch, and reports whether the caller still owns the channel.
func (c *Channel) submitLoan(run *inlineRun) (owner bool) {
	l := run.loan
	if l == nil {
		return true
	}
	if l.kernel.Queued() > 0 {
		q := l.queue
		call := c.beginCall(q)
		l.enter(0)
		if !c.endCall(call, q) {
			return false
		}
	}
	if l.err != nil {
		c.relieve() // A ring that has failed can no longer wake an owner.
	}
	return l.err == nil
}

// Interest returns what the owner must watch while it sleeps, if there is anything. Transfers on its
// own ring do not call wake until Collect has found them.
func (c *Channel) Interest() (_ wait.Interest, exists bool) {
	if c.loan == nil {
		return wait.Interest{}, false
	}
	// With requests still queued the kernel is short of memory, and needs another RunInline.
	return wait.Interest{FD: c.loan.kernel.Descriptor(), Readable: true, Writable: c.loan.kernel.Queued() > 0}, true
}

// reapLoan completes the transfers on the owner's ring that have ended.
func (c *Channel) reapLoan() {
	if c.loan == nil {
		return
	}
	c.loan.reap()
	if c.loan.pending() == 0 {
		c.scheduler.lender.giveBack(c.loan)
		c.loan = nil
	}
}

func (op *Op) runInline(run *inlineRun) outcome {
	v := op.volume()
	if op.Err = v.TryLock(op.rangeLock()); op.Err != nil {
		if errors.Is(op.Err, volume.ErrWouldBlock) {
			return needsWorker
		}
		return finished
	}
	var err error
	if durable := op.mustBeDurable(); durable || !v.CanTry(op.writes()) || !v.Try(op.writes(), op.Data, op.Offset) {
		if result := op.launch(run, durable); result != needsWorker {
			return result
		}
		if durable || !op.writes() || !op.Queue.cachesWritesQuickly() {
			v.Unlock(&op.lock)
			return needsWorker
		}
		err = op.move(false)
	}
	if op.settle(err, false) {
		return finished
	}
	return needsWorker
}

// launch starts an asynchronous transfer, if it can. Either way the operation keeps its lock.
func (op *Op) launch(run *inlineRun, durable bool) outcome {
	v, ringed := op.volume(), suitsRing(op)
	if !ringed && !v.CanStart() {
		return needsWorker
	}
	op.transfer = backend.Transfer{Write: op.writes(), Durable: durable, Data: op.Data, Offset: op.Offset, Completer: (*completion)(op)}
	op.ticket = v.Begin()
	op.started.Store(true)
	switch {
	case ringed && run.push(op), !ringed && v.Start(&op.transfer):
		return launched
	case ringed && op.Queue.domain.thread.start(op):
		return handedOver
	case !op.started.CompareAndSwap(true, false):
		return launched // The backend completed the transfer, and then panicked.
	}
	v.End(op.ticket)
	return needsWorker
}

// push reports whether the owner's own ring has taken the transfer.
func (run *inlineRun) push(op *Op) bool {
	if !op.volume().Properties().Uncached {
		return false
	}
	if run.loan == nil && run.mayBorrow {
		run.loan = run.lender.borrow(op.Queue.domain)
	}
	if run.loan == nil {
		return false
	}
	run.loan.queue = op.Queue
	return run.loan.push(op)
}
