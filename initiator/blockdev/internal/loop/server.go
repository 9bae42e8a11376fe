package loop

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

const outHeaderSize = int(unsafe.Sizeof(fuse.OutHeader{}))

type slot struct {
	request initiator.Request
	unique  uint64 // The kernel's name for the request.
}

// server answers for the FUSE file from one goroutine. The kernel copies straight to and from each
// slot's part of the initiator's registered memory.
type server struct {
	connection int
	disk       *initiator.Queue
	bufferSize int
	holeSize   int // Zero if the disk cannot punch holes.
	size       atomic.Int64
	ended      atomic.Bool
	failures   block.Failures

	slots []slot
	free  []int // This is a stack, so the next slot to be used is the one most likely to be in the CPU's cache.

	in      fuse.WriteIn // The longest request that matters; a write's data follows it.
	out     fuse.OutHeader
	written fuse.WriteOut
}

// serve returns when the loop device has let go of the file, or after abandon.
func (s *server) serve() error {
	for !s.ended.Load() {
		took, err := s.take()
		if errors.Is(err, unix.ENODEV) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read %s: %w", fusePath, err)
		}
		finished := s.disk.Poll()
		for _, r := range finished {
			s.finish(r)
		}
		if took == 0 && len(finished) == 0 {
			s.sleep()
		}
	}
	return nil
}

func (s *server) abandon() {
	s.ended.Store(true)
	s.disk.Wake()
}

// take begins the kernel's requests while there are slots for them.
func (s *server) take() (count int, err error) {
	for ; len(s.free) > 0; count++ {
		tag := s.free[len(s.free)-1]
		switch _, err := unix.Readv(s.connection, [][]byte{bytesOf(&s.in), s.buffer(tag)}); err {
		case nil:
			s.begin(tag)
		case unix.EAGAIN, unix.EINTR, unix.ENOENT:
			return count, nil
		default:
			return count, err
		}
	}
	return count, nil
}

func (s *server) begin(tag int) {
	r := &s.slots[tag].request
	// Reads share the layout of writes.
	*r = initiator.Request{Tag: tag, Offset: int64(s.in.Offset)}
	switch s.in.Opcode {
	case opRead:
		r.Op, r.Data = initiator.OpRead, s.buffer(tag)[:s.in.Size]
	case opWrite:
		r.Op, r.Data = initiator.OpWrite, s.buffer(tag)[:s.in.Size]
	case opFsync:
		r.Op, r.Offset = initiator.OpFlush, 0
	case opFallocate:
		// A hole may be a discard or a write of zeroes, so it must read as zeroes.
		in := (*fuse.FallocateIn)(unsafe.Pointer(&s.in))
		r.Op, r.Length, r.KeepAllocated = initiator.OpWriteZeroes, int64(in.Length), in.Mode&unix.FALLOC_FL_PUNCH_HOLE == 0
	default:
		s.describe(&s.in.InHeader)
		return
	}
	s.slots[tag].unique = s.in.Unique
	s.free = s.free[:len(s.free)-1]
	s.disk.Submit(r)
}

func (s *server) finish(r *initiator.Request) {
	switch unique := s.slots[r.Tag].unique; {
	case r.Err != nil:
		// The loop driver passes on the error of a read or a write, and turns that of anything else into EIO.
		s.reply(unique, s.failures.Record(r.Err), nil)
	case r.Op == initiator.OpWrite:
		s.written.Size = uint32(len(r.Data))
		s.reply(unique, 0, bytesOf(&s.written))
	default:
		s.reply(unique, 0, r.Data)
	}
	s.free = append(s.free, r.Tag)
}

// reply answers a request, and ignores errors. The write fails only if the kernel has given up on the request,
// which is harmless, or on the connection, which the next read reports.
func (s *server) reply(unique uint64, errno unix.Errno, body []byte) {
	s.out = fuse.OutHeader{Length: uint32(outHeaderSize + len(body)), Status: -int32(errno), Unique: unique}
	_, _ = unix.Writev(s.connection, [][]byte{bytesOf(&s.out), body})
}

func (s *server) sleep() {
	fd, deadline, idle := s.disk.Arm()
	if !idle || s.ended.Load() {
		return
	}
	watched := [2]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}, {Fd: int32(s.connection), Events: unix.POLLIN}}
	if len(s.free) == 0 {
		watched[1].Fd = -1
	}
	timeout := unix.NsecToTimespec(max(0, int64(time.Until(deadline))))
	_, _ = unix.Ppoll(watched[:], &timeout, nil) // An early return only costs a turn.
}

func (s *server) buffer(tag int) []byte {
	return s.disk.Memory()[tag*s.bufferSize:][:s.bufferSize]
}
