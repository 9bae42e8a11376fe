// Package uring is the part of io_uring that ublk and the file backend need. Queue requests on a [Ring], submit
// them with [Ring.Enter], and collect completions with [Ring.Pop]. It needs Linux 5.19 or later.
package uring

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
	setupCoopTaskrun  = 1 << 8
	setupSQE128       = 1 << 10
	setupSingleIssuer = 1 << 12
	setupDeferTaskrun = 1 << 13

	enterGetEvents = 1 << 0
	enterExtArg    = 1 << 3

	offsetRings   = 0
	offsetEntries = 0x10000000

	opPollAdd  = 6
	opRead     = 22
	opWrite    = 23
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
	opcode          uint8
	_               [3]uint8
	fd              int32
	offset, address uint64 // A driver's command has its number in the first half of offset.
	length          uint32
	pollEvents      uint32
	tag             uint64
	_               uint64
	payload         [10]uint64
}

// Completion is the end of a request.
type Completion struct {
	Tag uint64
	// Result is a count, or a negative errno.
	Result int32
	_      uint32
}

// Mode says where a Ring is used.
type Mode uint32

// The modes.
const (
	// LockedThread is for one locked thread that waits in Enter. Completions do not interrupt it.
	LockedThread Mode = setupCoopTaskrun
	// Deferred is LockedThread, but the kernel works on requests only inside Enter. It needs Linux 6.1.
	Deferred Mode = setupSingleIssuer | setupDeferTaskrun
	// AnyThread is for one goroutine at a time. Completions appear without a call.
	AnyThread Mode = 0
)

// Ring is a queue of requests and one of their completions.
type Ring struct {
	fd             int
	rings, entries []byte

	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	submissions                    []submission
	completions                    []Completion

	// The kernel follows an address in waitArg to timeout, so neither may be on a stack.
	timeout struct{ seconds, nanoseconds int64 }
	waitArg struct{ _, _, timeout uint64 }
}

// New returns a ring with room for size submissions between two calls of Enter.
func New(size int, mode Mode) (*Ring, error) {
	p := ringParams{flags: setupSQE128 | uint32(mode)}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r := &Ring{fd: int(fd)}
	const protection, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	var ringsErr, entriesErr error
	length := max(p.sq.array+4*p.sqEntries, p.cq.entries+p.cqEntries*uint32(unsafe.Sizeof(Completion{})))
	r.rings, ringsErr = unix.Mmap(r.fd, offsetRings, int(length), protection, flags)
	r.entries, entriesErr = unix.Mmap(r.fd, offsetEntries, int(p.sqEntries)*int(unsafe.Sizeof(submission{})), protection, flags)
	if err := cmp.Or(ringsErr, entriesErr); err != nil {
		r.Close()
		return nil, fmt.Errorf("map io_uring: %w", err)
	}
	r.sqHead, r.sqTail = at[atomic.Uint32](r.rings, p.sq.head), at[atomic.Uint32](r.rings, p.sq.tail)
	r.cqHead, r.cqTail = at[atomic.Uint32](r.rings, p.cq.head), at[atomic.Uint32](r.rings, p.cq.tail)
	r.submissions = unsafe.Slice(at[submission](r.entries, 0), p.sqEntries)
	r.completions = unsafe.Slice(at[Completion](r.rings, p.cq.entries), p.cqEntries)
	for i := range p.sqEntries {
		*at[uint32](r.rings, p.sq.array+4*i) = i
	}
	r.waitArg.timeout = uint64(uintptr(unsafe.Pointer(&r.timeout)))
	return r, nil
}

func at[T any](memory []byte, offset uint32) *T {
	return (*T)(unsafe.Pointer(&memory[offset]))
}

// push queues an entry, which the caller may go on filling until it calls Enter.
func (r *Ring) push(opcode uint8, fd int, tag uint64) *submission {
	s := &r.submissions[(r.sqTail.Add(1)-1)&uint32(len(r.submissions)-1)]
	*s = submission{opcode: opcode, fd: int32(fd), tag: tag}
	return s
}

// Command queues a driver's command and returns its payload, to fill before Enter.
func Command[T any](r *Ring, fd int, command uint32, tag uint64) *T {
	s := r.push(opURingCmd, fd, tag)
	*(*uint32)(unsafe.Pointer(&s.offset)) = command
	return (*T)(unsafe.Pointer(&s.payload))
}

// Poll queues a wait for a descriptor to be readable.
func (r *Ring) Poll(fd int, tag uint64) { r.push(opPollAdd, fd, tag).pollEvents = unix.POLLIN }

// Read queues a pread. p must not be on a stack, and the caller must keep it alive until the request completes.
func (r *Ring) Read(fd int, p []byte, offset int64, tag uint64) {
	r.push(opRead, fd, tag).transfer(p, offset)
}

// Write queues a pwrite. The rules for p are those of Read.
func (r *Ring) Write(fd int, p []byte, offset int64, tag uint64) {
	r.push(opWrite, fd, tag).transfer(p, offset)
}

func (s *submission) transfer(p []byte, offset int64) {
	s.offset, s.address, s.length = uint64(offset), uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p)))), uint32(len(p))
}

// Queued returns how many requests the kernel has yet to take.
func (r *Ring) Queued() int { return int(r.sqTail.Load() - r.sqHead.Load()) }

// Descriptor is readable while there are completions.
func (r *Ring) Descriptor() int { return r.fd }

// Unsubmitted returns the tags of the requests that the kernel has yet to take.
func (r *Ring) Unsubmitted() (tags []uint64) {
	for i := r.sqHead.Load(); i != r.sqTail.Load(); i++ {
		tags = append(tags, r.submissions[i&uint32(len(r.submissions)-1)].tag)
	}
	return tags
}

// LimitWorkers bounds the threads that the kernel starts, for each thread that submits, to run
// requests on files that would block. Kernels before 5.15 keep their own bound of four for each core.
func (r *Ring) LimitWorkers(n int) {
	const registerMaxWorkers = 19
	limits := [2]uint32{uint32(n)} // The second is for sockets and pipes, and zero leaves it alone.
	_, _, _ = unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), registerMaxWorkers, uintptr(unsafe.Pointer(&limits)), uintptr(len(limits)), 0, 0)
}

// Enter submits what was pushed and waits up to timeout for a completion. It may return early.
func (r *Ring) Enter(timeout time.Duration) error {
	var wanted uintptr
	if timeout > 0 {
		wanted = 1
		r.timeout.seconds, r.timeout.nanoseconds = int64(timeout/time.Second), int64(timeout%time.Second)
	}
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.Queued()), wanted,
		enterGetEvents|enterExtArg, uintptr(unsafe.Pointer(&r.waitArg)), unsafe.Sizeof(r.waitArg))
	switch errno {
	case 0, unix.EINTR, unix.ETIME, unix.EAGAIN, unix.EBUSY, unix.ENOMEM: // What was not submitted stays queued.
		return nil
	}
	return fmt.Errorf("enter io_uring: %w", errno)
}

// Pop takes the next completion, if there is one.
func (r *Ring) Pop() (Completion, bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return Completion{}, false
	}
	c := r.completions[head&uint32(len(r.completions)-1)]
	r.cqHead.Store(head + 1)
	return c, true
}

// Close frees the ring. The kernel may go on using the buffers of requests that have not ended.
func (r *Ring) Close() {
	_ = unix.Munmap(r.rings)
	_ = unix.Munmap(r.entries)
	_ = unix.Close(r.fd)
}
