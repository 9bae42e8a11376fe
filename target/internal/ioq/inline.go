package ioq

import (
	"errors"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// outcome is what became of an operation that was tried inline. After startedAsync or handedOver another
// goroutine may have completed it already.
type outcome uint8

const (
	finished     outcome = iota
	needsWorker          // It holds no lock.
	startedAsync         // A Starter has it, or the runner's ring.
	handedOver           // Its domain's ring thread has it.
)

// mayRunInline reports whether a Read or a Write has any way to run but on a worker.
func (q *Queue) mayRunInline(op *Op) bool {
	v := q.volume
	return len(op.Data) > 0 && !q.inlineDisabled() &&
		(v.CanTry(op.writes()) || v.CanStart() || op.writes() && q.cachesWritesQuickly())
}

// runInline locks an operation's range and tries the quick ways in turn: a view of memory, a call that does not
// wait, an asynchronous transfer, and a buffered write. If none applies, a worker must run it.
func (op *Op) runInline(run *inlineRun) outcome {
	v := op.volume()
	if op.Err = v.TryLock(op.rangeLock()); op.Err != nil {
		if errors.Is(op.Err, volume.ErrWouldBlock) {
			return needsWorker
		}
		return finished
	}
	if op.MayView && !op.writes() {
		op.View = v.View(op.Offset, len(op.Data))
		if op.View != nil {
			return finished
		}
	}
	var err error
	if durable := op.mustBeDurable(); durable || !v.CanTry(op.writes()) || !v.Try(op.writes(), op.Data, op.Offset) {
		if result := op.startAsync(run, durable); result != needsWorker {
			return result
		}
		if durable || !op.writes() || !op.Queue.cachesWritesQuickly() {
			v.Unlock(&op.lock)
			return needsWorker
		}
		err = op.callBackend(false)
	}
	if op.finishTransfer(err, false) {
		return finished
	}
	return needsWorker
}

// startAsync starts an asynchronous transfer, if it can. Either way the operation keeps its lock.
func (op *Op) startAsync(run *inlineRun, durable bool) outcome {
	v, ringed := op.volume(), suitsRing(op)
	if !ringed && !v.CanStart() {
		return needsWorker
	}
	op.transfer = backend.Transfer{Write: op.writes(), Durable: durable, Data: op.Data, Offset: op.Offset, Completer: (*completion)(op)}
	op.ticket = v.Begin()
	op.started.Store(true)
	switch {
	case ringed && run.push(op), !ringed && v.Start(&op.transfer):
		return startedAsync
	case ringed && op.Queue.domain.thread.start(op):
		return handedOver
	case !op.started.CompareAndSwap(true, false):
		return startedAsync // The backend completed the transfer, and then panicked.
	}
	v.End(op.ticket)
	return needsWorker
}

// push reports whether the runner's own ring has taken the transfer.
func (run *inlineRun) push(op *Op) bool {
	if !op.volume().Properties().Uncached {
		return false
	}
	if run.loan == nil && run.mayBorrow {
		run.loan = op.Queue.scheduler.rings.borrow(op.Queue.domain)
	}
	if run.loan == nil {
		return false
	}
	run.loan.queue = op.Queue
	return run.loan.push(op)
}
