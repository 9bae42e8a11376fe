package ioq

import (
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/uring"
)

// Uncached reads and direct writes of files run on io_uring, because waking a worker costs more than
// a transfer on fast storage. The kernel finishes a request on the thread that submitted it, so that
// thread must not block on other storage meanwhile. A ring therefore has one failure domain's
// transfers, and is driven by a locked thread that touches no other domain:
//
//   - For direct I/O, a runner drives a ring that it has borrowed (ringloan.go), so no I/O
//     changes thread.
//   - A domain has a ring with a thread of its own (ringthread.go), for the runners that cannot borrow
//     one, and for reads into the page cache. The kernel's work to finish those can block, and would
//     run on a reactor outside the watchdog's view.
const (
	// ringDepth bounds the transfers on one ring.
	ringDepth = 256
	// ringBatch is how many transfers are gathered before the kernel gets them. A longer batch saves system
	// calls, but its transfers then finish together, so the device and the initiator each idle while the other
	// works.
	ringBatch = 2
	// ringIdleTime is how long a ring outlasts its last transfer.
	ringIdleTime = time.Second
	// ringRetryTime is how long workers stand in after a ring could not be made.
	ringRetryTime = time.Minute

	// wakeTag marks a request that is no transfer. Any other tag is an index into a ring's table.
	wakeTag = ringDepth
)

// errRingDeclined sends a transfer to the workers, who report its real outcome.
var errRingDeclined = errors.New("io_uring did not complete the transfer")

// suitsRing reports whether a transfer can run on io_uring. It makes no system call, and leaves the checks that
// need one to push.
func suitsRing(op *Op) bool {
	v := op.volume()
	if v.File() == nil || op.writes() && !v.Properties().Uncached || v.Broken() != nil {
		return false
	}
	_, ok := v.File().ReadDescriptor(op.Data, op.Offset)
	return ok
}

// ring is an io_uring and its transfers. One thread at a time drives it.
type ring struct {
	kernel *uring.Ring
	table  [ringDepth]*Op
	free   []uint64
	woken  bool  // Whether the request with wakeTag has completed.
	err    error // Why it no longer works.
}

// newRing bounds the threads that the kernel adds to the process for requests that would block.
func newRing(mode uring.Mode, kernelWorkers int) (*ring, error) {
	kernel, err := uring.New(2*ringDepth, mode)
	if err != nil {
		return nil, err
	}
	kernel.LimitWorkers(kernelWorkers)
	r := &ring{kernel: kernel}
	for tag := range uint64(ringDepth) {
		r.free = append(r.free, tag)
	}
	return r, nil
}

func (r *ring) pending() int { return ringDepth - len(r.free) }

// push queues a transfer, and reports whether the ring has taken it. It may block.
func (r *ring) push(op *Op) bool {
	file, transfer := op.volume().File(), &op.transfer
	fd, ok := file.ReadDescriptor(transfer.Data, transfer.Offset)
	if transfer.Write {
		fd, ok = file.WriteDescriptor(transfer.Data, transfer.Offset, transfer.Durable)
	}
	if !ok || len(r.free) == 0 || r.err != nil {
		return false
	}
	tag := r.free[len(r.free)-1]
	r.free, r.table[tag] = r.free[:len(r.free)-1], op
	if transfer.Write {
		r.kernel.Write(fd, transfer.Data, transfer.Offset, tag)
	} else {
		r.kernel.Read(fd, transfer.Data, transfer.Offset, tag)
	}
	if r.kernel.Queued() >= ringBatch {
		r.enter(0)
	}
	return true
}

// enter submits the queued requests, which may block, and waits up to timeout for a completion. If the ring
// fails, so do the volumes that have transfers on it.
func (r *ring) enter(timeout time.Duration) {
	if r.err != nil {
		time.Sleep(min(timeout, watchInterval)) // Completions are still posted.
		return
	}
	r.err = r.kernel.Enter(timeout)
	if r.err == nil {
		return
	}
	for _, op := range r.table {
		if op != nil {
			op.volume().Break(fmt.Errorf("its io_uring failed: %w", r.err))
		}
	}
	for _, tag := range r.kernel.Unsubmitted() {
		r.complete(tag, -1)
	}
}

// reap completes the transfers that the kernel has finished. It does not block.
func (r *ring) reap() {
	for c, ok := r.kernel.Pop(); ok; c, ok = r.kernel.Pop() {
		r.complete(c.Tag, int(c.Result))
	}
}

func (r *ring) complete(tag uint64, moved int) {
	if tag == wakeTag {
		r.woken = true
		return
	}
	transfer := &r.table[tag].transfer
	r.free, r.table[tag] = append(r.free, tag), nil
	if moved == len(transfer.Data) {
		transfer.Complete(nil)
	} else {
		transfer.Complete(errRingDeclined)
	}
}

// drain returns when the kernel is done with every transfer, and so with its buffer.
func (r *ring) drain() {
	r.reap()
	for r.pending() > 0 {
		r.enter(ringIdleTime)
		r.reap()
	}
}
