package ublk

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/io_uring.h.
const (
	setupCoopTaskrun = 1 << 8
	setupSQE128      = 1 << 10

	enterGetEvents = 1 << 0
	enterExtArg    = 1 << 3

	offsetRings   = 0
	offsetEntries = 0x10000000

	opPollAdd  = 6
	opURingCmd = 46
)

type ringParams struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sq                          struct{ head, tail, _, _, _, _, array, _, _, _ uint32 }
	cq                          struct{ head, tail, _, _, _, entries, _, _, _, _ uint32 }
}

// submission is the 128-byte form of io_uring_sqe.
type submission struct {
	opcode     uint8
	_          [3]uint8
	fd         int32
	command    uint32
	_          [4]uint32
	pollEvents uint32
	userData   uint64
	_          uint64
	payload    [10]uint64
}

type completion struct {
	userData uint64
	result   int32
	_        uint32
}

// ring is as much of io_uring as ublk needs. It belongs to one locked thread.
type ring struct {
	fd             int
	rings, entries []byte

	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	submissions                    []submission
	completions                    []completion

	// The kernel follows an address in waitArg to timeout, so neither may be on a stack.
	timeout struct{ seconds, nanoseconds int64 }
	waitArg struct{ _, _, timeout uint64 }
}

// newRing returns a ring with room for size submissions between two calls of enter.
func newRing(size int) (*ring, error) {
	p := ringParams{flags: setupSQE128 | setupCoopTaskrun}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r := &ring{fd: int(fd)}
	const protection, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	var ringsErr, entriesErr error
	length := max(p.sq.array+4*p.sqEntries, p.cq.entries+p.cqEntries*uint32(unsafe.Sizeof(completion{})))
	r.rings, ringsErr = unix.Mmap(r.fd, offsetRings, int(length), protection, flags)
	r.entries, entriesErr = unix.Mmap(r.fd, offsetEntries, int(p.sqEntries)*int(unsafe.Sizeof(submission{})), protection, flags)
	if err := cmp.Or(ringsErr, entriesErr); err != nil {
		r.close()
		return nil, fmt.Errorf("map io_uring: %w", err)
	}
	r.sqHead, r.sqTail = at[atomic.Uint32](r.rings, p.sq.head), at[atomic.Uint32](r.rings, p.sq.tail)
	r.cqHead, r.cqTail = at[atomic.Uint32](r.rings, p.cq.head), at[atomic.Uint32](r.rings, p.cq.tail)
	r.submissions = unsafe.Slice(at[submission](r.entries, 0), p.sqEntries)
	r.completions = unsafe.Slice(at[completion](r.rings, p.cq.entries), p.cqEntries)
	for i := range p.sqEntries {
		*at[uint32](r.rings, p.sq.array+4*i) = i
	}
	r.waitArg.timeout = uint64(uintptr(unsafe.Pointer(&r.timeout)))
	return r, nil
}

func at[T any](memory []byte, offset uint32) *T {
	return (*T)(unsafe.Pointer(&memory[offset]))
}

// push queues an entry, which the caller may go on filling until it calls enter.
func (r *ring) push(opcode uint8, fd int, userData uint64) *submission {
	s := &r.submissions[(r.sqTail.Add(1)-1)&uint32(len(r.submissions)-1)]
	*s = submission{opcode: opcode, fd: int32(fd), userData: userData}
	return s
}

// pushCommand queues a driver's command and returns its payload.
func pushCommand[T any](r *ring, fd int, command uint32, userData uint64) *T {
	s := r.push(opURingCmd, fd, userData)
	s.command = command
	return (*T)(unsafe.Pointer(&s.payload))
}

// enter submits what was pushed and waits up to patience for a completion. It may return early.
func (r *ring) enter(patience time.Duration) error {
	var wanted uintptr
	if patience > 0 {
		wanted = 1
		r.timeout.seconds, r.timeout.nanoseconds = int64(patience/time.Second), int64(patience%time.Second)
	}
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.sqTail.Load()-r.sqHead.Load()), wanted,
		enterGetEvents|enterExtArg, uintptr(unsafe.Pointer(&r.waitArg)), unsafe.Sizeof(r.waitArg))
	switch errno {
	case 0, unix.EINTR, unix.ETIME, unix.EAGAIN, unix.EBUSY, unix.ENOMEM: // What was not submitted stays queued.
		return nil
	}
	return fmt.Errorf("enter io_uring: %w", errno)
}

// pop takes the next completion, if there is one.
func (r *ring) pop() (completion, bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return completion{}, false
	}
	c := r.completions[head&uint32(len(r.completions)-1)]
	r.cqHead.Store(head + 1)
	return c, true
}

func (r *ring) close() {
	_ = unix.Munmap(r.rings)
	_ = unix.Munmap(r.entries)
	_ = unix.Close(r.fd)
}
