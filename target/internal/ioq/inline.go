package ioq

import (
	"errors"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// outcome is what became of an operation that was tried inline. After the last two it may already
// have been completed.
type outcome uint8

const (
	finished    outcome = iota
	needsWorker         // It holds no lock.
	launched            // A Starter has it, or the runner's ring.
	handedOver          // Its domain's ring thread has it.
)

// mayRunInline reports whether a Read or a Write has any way to run but on a worker.
func (q *Queue) mayRunInline(op *Op) bool {
	v := q.volume
	return len(op.Data) > 0 && !q.tripped() &&
		(v.CanTry(op.writes()) || v.CanStart() || op.writes() && q.cachesWritesQuickly())
}

func (op *Op) runInline(run *inlineRun) outcome {
	v := op.volume()
	if op.Err = v.TryLock(op.rangeLock()); op.Err != nil {
		if errors.Is(op.Err, volume.ErrWouldBlock) {
			return needsWorker
		}
		return finished
	}
	if op.MayView && !op.writes() {
		if op.View = v.View(op.Offset, len(op.Data)); op.View != nil {
			return finished
		}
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

// push reports whether the runner's own ring has taken the transfer.
func (run *inlineRun) push(op *Op) bool {
	if !op.volume().Properties().Uncached {
		return false
	}
	if run.loan == nil && run.mayBorrow {
		run.loan = op.Queue.scheduler.lender.borrow(op.Queue.domain)
	}
	if run.loan == nil {
		return false
	}
	run.loan.queue = op.Queue
	return run.loan.push(op)
}
