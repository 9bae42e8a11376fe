//go:build rdma && cgo

package ibv

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// fault carries the end of a connection from the goroutines that take events to its owner.
type fault struct {
	first  atomic.Pointer[error]
	device atomic.Pointer[device] // Nil until the address is resolved.

	mu     sync.Mutex // Keeps raise off a closed descriptor.
	bell   int        // An eventfd, rung once and never read.
	belled bool
}

// cause returns the first error that was raised, or nil.
func (f *fault) cause() error {
	if first := f.first.Load(); first != nil {
		return *first
	}
	return nil
}

func (f *fault) raise(err error) {
	if f.first.CompareAndSwap(nil, &err) {
		f.ring()
	}
}

// raiseLast raises an error that may be a mere consequence. The device's events, which another
// goroutine may not have taken yet, go first.
func (f *fault) raiseLast(err error) {
	if d := f.device.Load(); d != nil {
		d.takeEvents()
	}
	f.raise(err)
}

func (f *fault) ring() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.belled && f.cause() != nil {
		one := [8]byte{1}
		_, _ = unix.Write(f.bell, one[:]) // Fails only when the counter is full, and so has rung.
	}
}

// openBell returns a descriptor that is readable once there is a cause.
func (f *fault) openBell() (int, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, err
	}
	f.mu.Lock()
	f.bell, f.belled = bell, true
	f.mu.Unlock()
	f.ring()
	return bell, nil
}

func (f *fault) closeBell() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.belled {
		_ = unix.Close(f.bell)
		f.belled = false
	}
}
