package ioq

import (
	"errors"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// outcome is what became of an operation that was tried inline.
type outcome uint8

const (
	finished    outcome = iota
	needsWorker         // It holds no lock.
	launched            // Another goroutine will complete it, and may have done so already.
)

// mayRunInline reports whether a Read or a Write has any way to run but on a worker.
func (q *Queue) mayRunInline(op *Op) bool {
	v := q.volume
	return len(op.Data) > 0 && !q.tripped() &&
		(v.CanTry(op.writes()) || v.CanStart() || op.writes() && q.cachesWritesQuickly())
}

// RunInline runs the reads and writes that are not expected to block, and reports whether there were
// any. The owner calls it at a point where another goroutine could carry on in its place. If the
// owner has been relieved, another goroutine has done so, and the caller must leave the channel alone.
func (c *Channel) RunInline() (ran, relieved bool) {
	if c.inline.empty() {
		return false, false
	}
	c.inlineReads = 0
	var entered *domain
	defer func() { entered.leaveInline() }()
	for op := c.inline.pop(); op != nil; op = c.inline.pop() {
		q := op.Queue
		if q.domain != entered {
			entered.leaveInline()
			entered = q.domain.enterInline()
		}
		if entered == nil || q.tripped() {
			c.batch.push(op)
			continue
		}
		call := c.beginCall(q)
		result := op.runInline()
		if !c.endCall(call, q) {
			switch result {
			case finished:
				c.deliver(op)
			case needsWorker:
				q.submit(op)
			case launched:
			}
			return true, true
		}
		switch result {
		case finished:
			c.done.push(op)
		case needsWorker:
			c.batch.push(op)
		case launched:
			op.launched = true
			c.launched++
		}
	}
	return true, false
}

func (op *Op) runInline() outcome {
	v := op.volume()
	if op.Err = v.TryLock(op.rangeLock()); op.Err != nil {
		if errors.Is(op.Err, volume.ErrWouldBlock) {
			return needsWorker
		}
		return finished
	}
	var err error
	switch durable := op.mustBeDurable(); {
	case !durable && v.CanTry(op.writes()) && v.Try(op.writes(), op.Data, op.Offset):
	case op.launch(durable):
		return launched
	case !durable && op.writes() && op.Queue.cachesWritesQuickly():
		err = op.move(false)
	default:
		v.Unlock(&op.lock)
		return needsWorker
	}
	if op.settle(err, false) {
		return finished
	}
	return needsWorker
}

// launch starts an asynchronous transfer, if it can. The operation keeps its lock until that ends.
func (op *Op) launch(durable bool) bool {
	v, ring := op.volume(), &op.Queue.domain.ring
	ringed := suitsRing(op)
	if !ringed && !v.CanStart() {
		return false
	}
	op.transfer = backend.Transfer{Write: op.writes(), Durable: durable, Data: op.Data, Offset: op.Offset, Completer: (*completion)(op)}
	op.ticket = v.Begin()
	op.started.Store(true)
	if ringed && ring.start(op) || !ringed && v.Start(&op.transfer) {
		return true
	}
	if !op.started.CompareAndSwap(true, false) {
		return true // The backend completed the transfer, and then panicked.
	}
	v.End(op.ticket)
	return false
}
