package ioq

import (
	"errors"
	"runtime"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/uring"
)

// threadKernelWorkers is how many threads the kernel may add to a ringThread.
const threadKernelWorkers = 32

// ringThread drives one domain's ring for any number of channels. It runs only while there are
// transfers. If it blocks, that delays only the domain that has stalled.
type ringThread struct {
	log *zap.Logger

	mu       sync.Mutex
	waiting  list
	count    int       // Transfers that wait, or that the thread has taken.
	running  bool      // Whether there is a thread.
	asleep   bool      // Whether it must be woken to see a new transfer.
	wakeup   int       // Its eventfd.
	retryAt  time.Time // Zero unless the last ring has failed.
	stopping bool
	exited   sync.WaitGroup

	wakeWritten, wakeRead [8]byte // The kernel uses these, so they cannot be on a stack.
}

// start reports whether the thread has taken the transfer. It does not block.
func (t *ringThread) start(op *Op) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count == ringDepth || !t.running && time.Now().Before(t.retryAt) {
		return false
	}
	t.count++
	t.waiting.push(op)
	if !t.running {
		t.running = true
		t.exited.Go(t.serve)
	}
	t.wake()
	return true
}

func (t *ringThread) wake() {
	if t.asleep {
		t.asleep, t.wakeWritten[0] = false, 1
		_, _ = unix.Write(t.wakeup, t.wakeWritten[:]) // It fails only when the counter is full.
	}
}

func (t *ringThread) stop() {
	t.mu.Lock()
	t.stopping = true
	t.wake()
	t.mu.Unlock()
	t.exited.Wait()
}

func (t *ringThread) serve() {
	runtime.LockOSThread() // The thread ends with the goroutine, and its kernel workers with it.
	r, err := newRing(uring.Deferred, threadKernelWorkers)
	if errors.Is(err, unix.EINVAL) {
		r, err = newRing(uring.AnyThread, threadKernelWorkers)
	}
	wakeup := -1
	if err == nil {
		defer r.kernel.Close()
		wakeup, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		t.log.Debug("no io_uring, so workers do the uncached I/O", zap.Error(err))
		t.giveUp()
		return
	}
	defer unix.Close(wakeup)
	t.mu.Lock()
	t.wakeup = wakeup
	t.mu.Unlock()
	if !t.drive(r, wakeup) {
		t.giveUp()
		r.drain()
	}
}

// markEnded makes the next transfer start a new thread. The caller holds mu.
func (t *ringThread) markEnded() {
	t.count, t.running, t.asleep = 0, false, false
}

// giveUp ends the thread's part, and sends the transfers that it has not taken to the workers.
func (t *ringThread) giveUp() {
	t.mu.Lock()
	waiting := t.waiting.take()
	t.markEnded()
	t.retryAt = time.Now().Add(ringRetryTime)
	t.mu.Unlock()
	for op := waiting.pop(); op != nil; op = waiting.pop() {
		op.transfer.Complete(errRingDeclined)
	}
}

// drive returns true when the ring has been idle for long enough, and false if it fails.
func (t *ringThread) drive(r *ring, wakeup int) bool {
	r.woken = true
	for taken, lastUsed := 0, time.Now(); r.err == nil; {
		t.mu.Lock()
		waiting := t.waiting.take()
		t.count -= taken - r.pending()
		taken = t.count
		if t.count > 0 {
			lastUsed = time.Now()
		} else if t.stopping || time.Since(lastUsed) >= ringIdleTime {
			t.markEnded()
			t.mu.Unlock()
			return true
		}
		t.asleep = true
		t.mu.Unlock()

		if r.woken {
			r.woken = false
			r.kernel.Read(wakeup, t.wakeRead[:], 0, wakeTag)
		}
		for op := waiting.pop(); op != nil; op = waiting.pop() {
			if !r.push(op) {
				op.transfer.Complete(errRingDeclined)
			}
		}
		r.enter(ringIdleTime)
		r.reap()
	}
	return false
}
