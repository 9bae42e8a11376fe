// Package wait lets the goroutine that owns a connection sleep until there is work for it.
package wait

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Interest is a descriptor and what to wake for. A hang-up or an error always wakes.
type Interest struct {
	FD                 int
	Readable, Writable bool
}

// events returns the bits that poll and epoll share.
func (in Interest) events() (bits int16) {
	if in.Readable {
		bits |= unix.POLLIN
	}
	if in.Writable {
		bits |= unix.POLLOUT
	}
	return bits
}

func appendPolled(to []unix.PollFd, interests []Interest) []unix.PollFd {
	for _, in := range interests {
		to = append(to, unix.PollFd{Fd: int32(in.FD), Events: in.events()})
	}
	return to
}

// Waiter is a private epoll set that Go's netpoller watches. Descriptors are armed one shot at a
// time, so a busy connection's traffic wakes no thread. Only Wake is safe for concurrent use.
type Waiter struct {
	epoll    *os.File
	epollFD  int
	raw      syscall.RawConn
	ready    func(uintptr) bool // Bound once: a method value allocates.
	events   [8]unix.EpollEvent
	deadline time.Time
	polled   []unix.PollFd
	limit    unix.Timespec

	woken  atomic.Bool // Set by Wake, cleared by Woken.
	asleep atomic.Bool // Whether Wake must ring the bell.

	bellMu sync.RWMutex // Keeps Wake off a closed descriptor.
	bell   int
	ring   [8]byte // What Wake writes. A local would escape under the race detector.
}

// New returns a Waiter that watches nothing.
func New() (*Waiter, error) {
	epollFD, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll set: %w", err)
	}
	// os.NewFile hands only non-blocking descriptors to the netpoller.
	err = unix.SetNonblock(epollFD, true)
	w := &Waiter{epoll: os.NewFile(uintptr(epollFD), "epoll"), epollFD: epollFD, bell: -1, ring: [8]byte{1}}
	w.ready = func(uintptr) bool { return w.takeEvents() }
	if err == nil {
		w.raw, err = w.epoll.SyscallConn()
	}
	if err == nil {
		w.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	}
	if err == nil {
		// Edge-triggered, so every ring is an event and the counter need never be read.
		err = unix.EpollCtl(epollFD, unix.EPOLL_CTL_ADD, w.bell, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET})
	}
	if err != nil {
		w.Close()
		return nil, fmt.Errorf("set up an epoll set: %w", err)
	}
	return w, nil
}

// Watch arms a descriptor for one wake-up. Closing the descriptor removes it.
func (w *Waiter) Watch(in Interest) error {
	event := unix.EpollEvent{Events: unix.EPOLLONESHOT | uint32(in.events())}
	err := unix.EpollCtl(w.epollFD, unix.EPOLL_CTL_MOD, in.FD, &event)
	if errors.Is(err, unix.ENOENT) {
		err = unix.EpollCtl(w.epollFD, unix.EPOLL_CTL_ADD, in.FD, &event)
	}
	if err != nil {
		return fmt.Errorf("watch a descriptor: %w", err)
	}
	return nil
}

// Forget undoes Watch. It is for a descriptor that passes from waiter to waiter, since the kernel
// lets only a few hundred have the same one.
func (w *Waiter) Forget(in Interest) { _ = unix.EpollCtl(w.epollFD, unix.EPOLL_CTL_DEL, in.FD, nil) }

// Wake makes the next Woken true, and ends the owner's sleep. It is harmless after Close.
func (w *Waiter) Wake() {
	w.woken.Store(true)
	if !w.asleep.CompareAndSwap(true, false) {
		return
	}
	w.bellMu.RLock()
	defer w.bellMu.RUnlock()
	if w.bell >= 0 {
		_, _ = unix.Write(w.bell, w.ring[:]) // Fails only when the counter is full, and so has rung.
	}
}

// Woken reports whether Wake was called since Woken last returned true.
func (w *Waiter) Woken() bool {
	return w.woken.Load() && w.woken.Swap(false)
}

// Park sleeps until a watched descriptor is ready, Wake is called or the deadline passes. The zero
// deadline never does. Park may return early.
func (w *Waiter) Park(deadline time.Time) {
	if !deadline.Equal(w.deadline) {
		w.deadline = deadline
		_ = w.epoll.SetReadDeadline(deadline) // Fails only after Close.
	}
	w.asleep.Store(true)
	if !w.woken.Load() {
		_ = w.raw.Read(w.ready) // The error is the deadline, which the owner checks itself.
	}
	w.asleep.Store(false)
}

// doze is Park in a system call, for descriptors that need not be watched. It reports whether it
// ended before limit.
func (w *Waiter) doze(interests []Interest, limit time.Duration) (woke bool) {
	w.polled = append(w.polled[:0], unix.PollFd{Fd: int32(w.epollFD), Events: unix.POLLIN})
	w.polled = appendPolled(w.polled, interests)
	w.asleep.Store(true)
	defer w.asleep.Store(false)
	if w.woken.Load() {
		return true
	}
	w.limit = unix.NsecToTimespec(max(limit, 0).Nanoseconds())
	n, err := unix.Ppoll(w.polled, &w.limit, nil)
	if w.polled[0].Revents != 0 {
		w.takeEvents()
	}
	return n > 0 || errors.Is(err, unix.EINTR)
}

// Export readies the Waiter for an owner that sleeps by other means, and returns a descriptor that
// turns readable when Park would return, deadlines aside. It returns false if there is work already.
func (w *Waiter) Export() (fd int, idle bool) {
	w.asleep.Store(true)
	return w.epollFD, !w.takeEvents() && !w.woken.Load()
}

func (w *Waiter) takeEvents() bool {
	n, err := unix.EpollWait(w.epollFD, w.events[:], 0)
	return n > 0 || err != nil
}

// Close frees the descriptors.
func (w *Waiter) Close() {
	w.bellMu.Lock()
	defer w.bellMu.Unlock()
	if w.bell >= 0 {
		_ = unix.Close(w.bell)
		w.bell = -1
	}
	_ = w.epoll.Close()
}
