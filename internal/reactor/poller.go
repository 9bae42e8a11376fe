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
	// bellTag stands for the bell among the descriptors of events.
	bellTag = -1
)

// poller is an epoll set, and the ways to sleep until it has an event. Only wake is safe for any goroutine.
type poller struct {
	set    int
	events [maxEvents]unix.EpollEvent

	// Go's netpoller cannot watch the set itself, or every packet would wake a thread while the loop is
	// busy. It watches the gate, a second set that passes on one event of the first for each park.
	gate     *os.File
	gateFD   int
	gateConn syscall.RawConn
	opened   func(uintptr) bool // Bound once, since a closure allocates.
	deadline time.Time

	polled [2]unix.PollFd
	limit  unix.Timespec

	asleep atomic.Bool  // Whether wake must ring the bell.
	bellMu sync.RWMutex // Keeps wake off a closed descriptor.
	bell   int
	ring   [8]byte // What wake writes. A local would escape under the race detector.
}

func newPoller() (*poller, error) {
	p := &poller{set: -1, bell: -1, ring: [8]byte{1}}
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
	if p.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return err
	}
	if p.gateFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	err = unix.SetNonblock(p.gateFD, true) // os.NewFile hands only such descriptors to the netpoller.
	p.gate = os.NewFile(uintptr(p.gateFD), "epoll")
	if err != nil {
		return err
	}
	p.opened = func(uintptr) bool { return len(p.take(p.gateFD)) > 0 }
	p.gateConn, err = p.gate.SyscallConn()
	return errors.Join(err,
		// The bell is edge-triggered, so every ring is an event and its counter need never be read.
		unix.EpollCtl(p.set, unix.EPOLL_CTL_ADD, p.bell, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: bellTag}),
		unix.EpollCtl(p.gateFD, unix.EPOLL_CTL_ADD, p.set, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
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

// forget cannot fail for a descriptor that is open and watched.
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

// park sleeps on Go's netpoller until the set has an event or the deadline passes. The zero deadline
// never does.
func (p *poller) park(deadline time.Time) {
	if !deadline.Equal(p.deadline) {
		p.deadline = deadline
		_ = p.gate.SetReadDeadline(deadline) // It fails only after close.
	}
	// Changing an entry that exists allocates nothing in the kernel, and so cannot fail.
	_ = unix.EpollCtl(p.gateFD, unix.EPOLL_CTL_MOD, p.set, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT})
	_ = p.gateConn.Read(p.opened) // The error is the deadline, which the next round finds.
}

// wake ends a sleep that began after asleep was set. It is harmless after close.
func (p *poller) wake() {
	if !p.asleep.Load() || !p.asleep.Swap(false) {
		return
	}
	p.bellMu.RLock()
	defer p.bellMu.RUnlock()
	if p.bell >= 0 {
		_, _ = unix.Write(p.bell, p.ring[:]) // It fails only when the counter is full, and so has rung.
	}
}

func (p *poller) close() {
	p.bellMu.Lock()
	defer p.bellMu.Unlock()
	_, _, _ = p.gate.Close(), unix.Close(p.set), unix.Close(p.bell) // What was never opened fails harmlessly.
	p.bell = -1
}
