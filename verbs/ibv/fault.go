//go:build rdma && cgo

package ibv

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// fault passes the error that ends a connection from the goroutines that take events to the connection's owner.
type fault struct {
	first  atomic.Pointer[error]
	device atomic.Pointer[device] // Nil until the address is resolved.

	mu         sync.Mutex // It keeps raise from writing to a closed descriptor.
	eventFD    int        // It becomes readable when there is a cause, and is never read.
	hasEventFD bool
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
		f.notify()
	}
}

// raiseLast raises an error that may only be the consequence of another. It first takes the device's pending
// events, which may have the real cause.
func (f *fault) raiseLast(err error) {
	if d := f.device.Load(); d != nil {
		d.takeEvents()
	}
	f.raise(err)
}

func (f *fault) notify() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.hasEventFD && f.cause() != nil {
		one := [8]byte{1}
		_, _ = unix.Write(f.eventFD, one[:]) // It fails only if the counter is full, and then it is readable.
	}
}

// openEventFD returns a descriptor that is readable once there is a cause.
func (f *fault) openEventFD() (int, error) {
	eventFD, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, err
	}
	f.mu.Lock()
	f.eventFD, f.hasEventFD = eventFD, true
	f.mu.Unlock()
	f.notify()
	return eventFD, nil
}

func (f *fault) closeEventFD() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.hasEventFD {
		_ = unix.Close(f.eventFD)
		f.hasEventFD = false
	}
}
