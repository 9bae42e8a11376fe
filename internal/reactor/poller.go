package reactor

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxEvents bounds a round. The kernel reports the other ready descriptors in the next.
	maxEvents = 128
	// eventFDTag takes the place of a descriptor in the events of the eventfd.
	eventFDTag = -1
)

// poller is an epoll set, and the ways to sleep until it has an event. Only wake is safe for any goroutine.
type poller struct {
	set    int
	events [maxEvents]unix.EpollEvent

	// Go's netpoller must not watch the set itself, or every packet would wake a thread while the loop is busy. It
	// watches outer instead: a second epoll set, which contains the first and which park arms for one event.
	outer     *os.File
	outerFD   int
	outerConn syscall.RawConn
	hasEvent  func(uintptr) bool // Bound once, since a closure allocates.
	deadline  time.Time

	polled [2]unix.PollFd
	limit  unix.Timespec

	asleep    atomic.Bool  // Whether wake must write to the eventfd.
	eventFDMu sync.RWMutex // It keeps wake from writing to a closed descriptor.
	eventFD   int
	increment [8]byte // What wake writes. A local would escape under the race detector.
}

func newPoller() (*poller, error) {
	p := &poller{set: -1, eventFD: -1, increment: [8]byte{1}}
	if err := p.open(); err != nil {
		p.close()
		return nil, fmt.Errorf("set up an epoll set: %w", err)
	}
	return p, nil
}

func (p *poller) open() (err error) {
	if p.set, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	if p.eventFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return err
	}
	if p.outerFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	err = unix.SetNonblock(p.outerFD, true) // os.NewFile hands only such descriptors to the netpoller.
	p.outer = os.NewFile(uintptr(p.outerFD), "epoll")
	if err != nil {
		return err
	}
	p.hasEvent = func(uintptr) bool { return len(p.take(p.outerFD)) > 0 }
	p.outerConn, err = p.outer.SyscallConn()
	return errors.Join(err,
		// The eventfd is edge-triggered, so every write is an event and its counter need never be read.
		unix.EpollCtl(p.set, unix.EPOLL_CTL_ADD, p.eventFD, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: eventFDTag}),
		unix.EpollCtl(p.outerFD, unix.EPOLL_CTL_ADD, p.set, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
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

func (p *poller) watch(in Interest, known bool) error {
	operation := unix.EPOLL_CTL_ADD
	if known {
		operation = unix.EPOLL_CTL_MOD
	}
	if err := unix.EpollCtl(p.set, operation, in.FD, &unix.EpollEvent{Events: uint32(in.events()), Fd: int32(in.FD)}); err != nil {
		return fmt.Errorf("watch a connection with epoll: %w", err)
	}
	return nil
}

// forget removes a descriptor from the set. That cannot fail for one that is open and watched.
func (p *poller) forget(fd int) { _ = unix.EpollCtl(p.set, unix.EPOLL_CTL_DEL, fd, nil) }

// ready returns the set's events without waiting, in a slice that is valid until the next call.
func (p *poller) ready() []unix.EpollEvent { return p.take(p.set) }

func (p *poller) take(set int) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(set), uintptr(unsafe.Pointer(&p.events)), maxEvents, 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return p.events[:n]
}

// block sleeps on the calling thread until the set has an event, the other descriptor is ready or the
// limit has passed. A negative descriptor is ignored. It reports whether it ended before the limit.
func (p *poller) block(other Interest, limit time.Duration) (woke bool) {
	p.polled = [2]unix.PollFd{{Fd: int32(p.set), Events: unix.POLLIN}, {Fd: int32(other.FD), Events: other.events()}}
	p.limit = unix.NsecToTimespec(max(limit, 0).Nanoseconds())
	n, err := unix.Ppoll(p.polled[:], &p.limit, nil)
	return n > 0 || errors.Is(err, unix.EINTR)
}

// park sleeps on Go's netpoller until the set has an event or the deadline passes. A zero deadline means none.
func (p *poller) park(deadline time.Time) {
	if !deadline.Equal(p.deadline) {
		p.deadline = deadline
		_ = p.outer.SetReadDeadline(deadline) // It fails only after close.
	}
	// Changing an entry that exists allocates nothing in the kernel, and so cannot fail.
	_ = unix.EpollCtl(p.outerFD, unix.EPOLL_CTL_MOD, p.set, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT})
	_ = p.outerConn.Read(p.hasEvent) // The error is the deadline, which the next round finds.
}

// wake ends a sleep that began after asleep was set. It is harmless after close.
func (p *poller) wake() {
	if !p.asleep.Load() || !p.asleep.Swap(false) {
		return
	}
	p.eventFDMu.RLock()
	defer p.eventFDMu.RUnlock()
	if p.eventFD >= 0 {
		_, _ = unix.Write(p.eventFD, p.increment[:]) // It fails only if the counter is full, and then it is readable.
	}
}

func (p *poller) close() {
	p.eventFDMu.Lock()
	defer p.eventFDMu.Unlock()
	_, _, _ = p.outer.Close(), unix.Close(p.set), unix.Close(p.eventFD) // What was never opened fails harmlessly.
	p.eventFD = -1
}
