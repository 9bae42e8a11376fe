package ioq

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/uring"
)

const (
	// ringDepth bounds the transfers that one domain has on io_uring. Workers take the rest.
	ringDepth = 256
	// ringIdleTime is how long a ring and its thread outlast their last transfer.
	ringIdleTime = time.Second
	// ringRetryTime is how long workers stand in after a ring could not be made.
	ringRetryTime = time.Minute

	// wakeTag marks the read of the eventfd. Any other tag is an index into the table of transfers.
	wakeTag = ringDepth
)

// errRingDeclined sends a transfer to the workers, who report its real outcome.
var errRingDeclined = errors.New("io_uring did not complete the transfer")

// ring runs one domain's uncached reads and direct writes on io_uring. Workers cannot keep fast
// storage busy, because waking one costs more than the transfer.
//
// The ring has a thread to itself. The kernel finishes a request on the thread that submitted it, so
// a thread that could block on another domain's storage would hold these completions up. Submitting
// can block too, and here that delays only the domain that has stalled.
type ring struct {
	log *zap.Logger

	mu       sync.Mutex
	waiting  list
	count    int       // Transfers that wait, or that the thread has.
	running  bool      // Whether there is a thread.
	asleep   bool      // Whether it must be woken to see a new transfer.
	wakeup   int       // Its eventfd.
	retryAt  time.Time // Zero unless the last ring could not be made.
	stopping bool
	exited   sync.WaitGroup

	wakeWritten, wakeRead [8]byte // The kernel uses these, so they cannot be on a stack.
}

// suitsRing makes no system call. The ring's thread makes the checks that need one.
func suitsRing(op *Op) bool {
	v := op.volume()
	if v.File() == nil || op.writes() && !v.Properties().Uncached || v.Broken() != nil {
		return false
	}
	_, ok := v.File().ReadDescriptor(op.Data, op.Offset)
	return ok
}

// start reports whether the ring has taken the transfer. It does not block.
func (r *ring) start(op *Op) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.count == ringDepth || !r.running && time.Now().Before(r.retryAt) {
		return false
	}
	r.count++
	r.waiting.push(op)
	if !r.running {
		r.running = true
		r.exited.Go(r.serve)
	}
	r.wake()
	return true
}

func (r *ring) wake() {
	if r.asleep {
		r.asleep, r.wakeWritten[0] = false, 1
		_, _ = unix.Write(r.wakeup, r.wakeWritten[:]) // It fails only when the counter is full.
	}
}

func (r *ring) stop() {
	r.mu.Lock()
	r.stopping = true
	r.wake()
	r.mu.Unlock()
	r.exited.Wait()
}

// ringThread is the state that only the ring's thread uses.
type ringThread struct {
	*ring
	kernel *uring.Ring
	table  [ringDepth]*Op
	free   []uint64
	ended  int // Transfers that are not yet subtracted from count.
}

func (r *ring) serve() {
	runtime.LockOSThread() // The thread ends with the goroutine, and its kernel workers with it.
	kernel, err := uring.New(2 * ringDepth)
	wakeup := -1
	if err == nil {
		defer kernel.Close()
		wakeup, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		r.log.Debug("no io_uring, so workers do the uncached I/O", zap.Error(err))
		r.giveUp()
		return
	}
	defer unix.Close(wakeup)
	r.mu.Lock()
	r.wakeup = wakeup
	r.mu.Unlock()
	t := &ringThread{ring: r, kernel: kernel}
	for tag := range uint64(ringDepth) {
		t.free = append(t.free, tag)
	}
	if err := t.run(wakeup); err != nil {
		t.fail(err)
	}
}

// giveUp ends the thread's part, and sends the transfers that it has not taken to the workers.
func (r *ring) giveUp() {
	r.mu.Lock()
	waiting := r.waiting.take()
	r.count, r.running, r.asleep, r.retryAt = 0, false, false, time.Now().Add(ringRetryTime)
	r.mu.Unlock()
	for op := waiting.pop(); op != nil; op = waiting.pop() {
		op.transfer.Complete(errRingDeclined)
	}
}

// run returns nil when the ring has been idle for long enough.
func (t *ringThread) run(wakeup int) error {
	t.kernel.Read(wakeup, t.wakeRead[:], 0, wakeTag)
	for lastUsed := time.Now(); ; {
		t.mu.Lock()
		waiting := t.waiting.take()
		t.count -= t.ended
		t.ended = 0
		if t.count > 0 {
			lastUsed = time.Now()
		} else if t.stopping || time.Since(lastUsed) >= ringIdleTime {
			t.running, t.asleep = false, false
			t.mu.Unlock()
			return nil
		}
		t.asleep = true
		t.mu.Unlock()

		for op := waiting.pop(); op != nil; op = waiting.pop() {
			t.push(op)
		}
		if err := t.kernel.Enter(ringIdleTime); err != nil {
			return err
		}
		if t.reap() {
			t.kernel.Read(wakeup, t.wakeRead[:], 0, wakeTag)
		}
	}
}

func (t *ringThread) push(op *Op) {
	file, transfer := op.volume().File(), &op.transfer
	fd, ok := file.ReadDescriptor(transfer.Data, transfer.Offset)
	if transfer.Write {
		fd, ok = file.WriteDescriptor(transfer.Data, transfer.Offset, transfer.Durable)
	}
	if !ok {
		t.ended++
		transfer.Complete(errRingDeclined)
		return
	}
	tag := t.free[len(t.free)-1]
	t.free, t.table[tag] = t.free[:len(t.free)-1], op
	if transfer.Write {
		t.kernel.Write(fd, transfer.Data, transfer.Offset, tag)
	} else {
		t.kernel.Read(fd, transfer.Data, transfer.Offset, tag)
	}
}

// reap completes the transfers that the kernel has finished, and reports whether the eventfd was read.
func (t *ringThread) reap() (woken bool) {
	for c, ok := t.kernel.Pop(); ok; c, ok = t.kernel.Pop() {
		if c.Tag == wakeTag {
			woken = true
		} else {
			t.complete(c.Tag, int(c.Result))
		}
	}
	return woken
}

func (t *ringThread) complete(tag uint64, moved int) {
	transfer := &t.table[tag].transfer
	t.free, t.table[tag] = append(t.free, tag), nil
	t.ended++
	if moved == len(transfer.Data) {
		transfer.Complete(nil)
	} else {
		transfer.Complete(errRingDeclined)
	}
}

// fail breaks the volumes that have transfers on a ring that no longer works. A transfer that the
// kernel has taken keeps its buffer and its lock until the kernel is done with it.
func (t *ringThread) fail(cause error) {
	for _, op := range t.table {
		if op != nil {
			op.volume().Break(fmt.Errorf("its io_uring failed: %w", cause))
		}
	}
	t.giveUp()
	for _, tag := range t.kernel.Unsubmitted() {
		if tag != wakeTag {
			t.complete(tag, -1)
		}
	}
	for t.reap(); len(t.free) < ringDepth; t.reap() {
		time.Sleep(watchInterval) // Completions are posted whenever this thread leaves the kernel.
	}
}
