// Package ioq runs operations on volumes. It knows no SCSI.
//
// A read or a write takes the quickest of three ways that is open to it:
//
//   - Inline (inline.go), on the reactor that serves the connection, under a watchdog.
//   - Asynchronously, on io_uring (ring.go) or on a backend.Starter.
//   - On a worker (workers.go), which blocks in the backend. Everything else runs there too.
//
// All three ways share the steps in this file. An operation takes its range lock, which also checks that it has
// not been aborted. It calls the backend, unlocks, and then decides whether a flush must follow. The first two
// ways may give up at any step, and a worker then starts the operation afresh.
//
// A server has one Scheduler, each volume has a Queue, each reactor a Runner, and each session a Channel.
package ioq

import (
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// Kind is what an operation does.
type Kind uint8

const (
	// Read fills Data.
	Read Kind = iota
	// Write stores Data.
	Write
	// Call runs the client's function, which works on the volume.
	Call
	// Bulk is a Call that may cover far more bytes than it carries, such as a discard. It waits in a queue of its
	// own, so that many of them do not hold up a flush.
	Bulk
	// Control runs a function that changes the disk's state. It has workers of its own, so that a
	// host can fence another whose writes fill the queue.
	Control
	// Copy runs a function that works on other volumes too. It has workers of its own, so that a
	// stall of one of those does not use up this volume's.
	Copy
	// flush is the second step of a durable Write whose data has so far reached only a cache.
	flush
)

// Client is whoever an operation is done for. Any goroutine may call its methods, and only Run may block.
type Client interface {
	volume.Owner
	// Aborted reports whether the operation has been aborted. Check then fails too.
	Aborted() bool
	// WriteThrough reports whether every write must be durable now.
	WriteThrough() bool
	// Run does the work of any kind but a Read or a Write.
	Run() error
}

// Op is an operation. Its client sets all exported fields except Err and View. From Start until Collect returns
// the operation, the client must not touch them or the bytes of Data. It can then use the Op again.
type Op struct {
	Kind   Kind
	Queue  *Queue
	Client Client

	// These describe a Read or a Write. Durable is FUA.
	Offset  int64
	Data    []byte
	Durable bool

	// MayView lets a Read that runs inline set View, in place of filling Data.
	MayView bool

	// Err is the outcome.
	Err error
	// View is the backend's own bytes. The operation keeps its range lock until EndView, which its
	// client must call in the same turn as it collects the operation, so that no writer waits for a peer.
	View []byte

	channel  *Channel // Nil for the scheduler's own operations.
	next     *Op      // In whichever list has it.
	lock     volume.Lock
	ticket   volume.Ticket    // Counts it as pending while it is queued or asynchronous.
	transfer backend.Transfer // What io_uring or a Starter is given.
	async    bool             // Whether its channel counts it as asynchronous. Only the channel's owner uses this.
	started  atomic.Bool      // Whether io_uring or a Starter has it.
}

func (op *Op) volume() *volume.Volume { return op.Queue.volume }

func (op *Op) writes() bool { return op.Kind != Read }

func (op *Op) mustBeDurable() bool { return op.writes() && (op.Durable || op.Client.WriteThrough()) }

// rangeLock returns the lock that a Read or a Write needs.
func (op *Op) rangeLock() *volume.Lock {
	op.lock = volume.Lock{Range: volume.Range{Offset: op.Offset, Length: int64(len(op.Data))}, Exclusive: op.writes(), Owner: op.Client}
	return &op.lock
}

// EndView gives up the View, if there is one.
func (op *Op) EndView() {
	if op.View != nil {
		op.View = nil
		op.volume().Unlock(&op.lock)
	}
}

// finishTransfer unlocks a transfer that has called the backend, and reports whether the operation is done. If
// it is not, a flush must follow. It asks the client about write-through only after the write, so a write that
// races with the cache being turned off is flushed either here or by whoever turned it off.
func (op *Op) finishTransfer(err error, wasDurable bool) (done bool) {
	op.volume().Unlock(&op.lock)
	switch {
	case err != nil || !op.mustBeDurable():
		op.Err = err
	case wasDurable:
		op.Err = op.volume().LostFlush()
	default:
		op.Kind = flush
		return false
	}
	return true
}

// Transfer does a read or a write on a worker. A client's Run may call it too, after setting Kind
// and the fields that describe the transfer. If there is a precondition, it runs under the same lock.
func (op *Op) Transfer(precondition func() error) error {
	v := op.volume()
	err := v.Lock(op.rangeLock())
	if err != nil {
		return err
	}
	if precondition != nil {
		err = precondition()
	}
	durably := op.mustBeDurable() && v.CanWriteDurably()
	if err == nil {
		err = op.callBackend(durably)
	}
	if !op.finishTransfer(err, durably) {
		return v.Flush()
	}
	return op.Err
}

// callBackend makes the blocking call of a Read or a Write, and notes how long it took.
func (op *Op) callBackend(durably bool) (err error) {
	v, began := op.volume(), time.Now()
	switch {
	case !op.writes():
		err = v.Read(op.Data, op.Offset)
	case durably:
		err = v.WriteDurably(op.Data, op.Offset)
	default:
		err = v.Write(op.Data, op.Offset)
	}
	op.Queue.noteSpeed(time.Since(began), len(op.Data), op.writes() && !durably)
	return err
}

// run is all that a worker does for an operation.
func (op *Op) run() error {
	switch op.Kind {
	case Read, Write:
		return op.Transfer(nil)
	case flush:
		return op.volume().Flush()
	}
	if err := op.Client.Check(); err != nil {
		return err
	}
	return op.Client.Run()
}

// completion is an Op as io_uring or a Starter sees it.
type completion Op

// Complete implements backend.Completer. After a failure a worker repeats the transfer, so that
// errors are reported in one way.
func (c *completion) Complete(err error) {
	op := (*Op)(c)
	if !op.started.CompareAndSwap(true, false) {
		return // The backend has panicked in Start, or completes the transfer twice.
	}
	v, ticket := op.volume(), op.ticket
	defer v.End(ticket)
	if op.finishTransfer(err, op.transfer.Durable) && err == nil {
		op.channel.deliver(op)
	} else {
		op.Queue.submit(op)
	}
}
