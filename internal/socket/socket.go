// Package socket drives a TCP connection without blocking, for an owner that polls. Get a [Conn] from [Adopt].
// Read headers in batches with Fill and Peek, and payloads straight into their buffers with ReadInto. Queue output
// with Append and Lend, and send it in one system call with Flush.
package socket

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// MaxPeek is the most input that can be held for parsing at once.
	MaxPeek = 320 << 10
	// lookahead is how much to read past a long payload. It is enough for the next header, and small enough that
	// most of the next payload can also be read straight into its buffer.
	lookahead = 512
	// readsAfterLong is how many reads stay limited to lookahead after a long payload.
	readsAfterLong = 3
	// unpacedControl is the congestion control that every kernel has and lets any user choose.
	unpacedControl = "reno"
)

// Conn is a connected socket that Go's netpoller does not watch. It has one owner.
type Conn struct {
	fd            int
	local, remote netip.AddrPort

	input      []byte // Mapped, so that pages an idle connection never touched cost nothing.
	start, end int    // The unread part of input.
	touched    int    // How much of input may be resident.
	shortReads int    // How many more reads are limited to lookahead.

	output
}

// Adopt takes over a connection, and closes conn even when it fails.
func Adopt(conn *net.TCPConn) (*Conn, error) {
	defer conn.Close()
	c := &Conn{local: AddrPort(conn.LocalAddr()), remote: AddrPort(conn.RemoteAddr())}
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, fmt.Errorf("take over a socket: %w", err)
	}
	var dupErr error
	err = raw.Control(func(fd uintptr) { c.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, fmt.Errorf("take over a socket: %w", err)
	}
	c.input, err = unix.Mmap(-1, 0, MaxPeek, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		_ = unix.Close(c.fd)
		return nil, fmt.Errorf("map a socket's input buffer: %w", err)
	}
	// Neighbouring buffers merge into one mapping, where a huge page would make them all resident.
	_ = unix.Madvise(c.input, unix.MADV_NOHUGEPAGE)
	if peer := c.remote.Addr(); peer.IsLoopback() || peer == c.local.Addr() {
		// No network lies between the ends, so pacing, as BBR does it, only costs timers and wake-ups.
		_ = unix.SetsockoptString(c.fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, unpacedControl)
	}
	return c, nil
}

// AddrPort converts a TCP address, and gives one of IPv4 its short form.
func AddrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	full := tcp.AddrPort()
	return netip.AddrPortFrom(full.Addr().Unmap(), full.Port())
}

// FD returns the descriptor to wait on.
func (c *Conn) FD() int { return c.fd }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// Peek returns the input that has been read and not consumed. It is valid until the next Fill,
// ReadInto or Trim.
func (c *Conn) Peek() []byte { return c.input[c.start:c.end] }

// Consume drops the first n bytes of what Peek returns.
func (c *Conn) Consume(n int) { c.start += n }

// Expect announces a payload that the owner will take with ReadInto. After a long payload, the next few reads stop
// early, because more long ones are likely and should not be copied through the input buffer.
func (c *Conn) Expect(length int) {
	if length >= LongPayload {
		c.shortReads = readsAfterLong
	}
}

// Fill reads once, and reports whether any bytes came. At the end of input it returns io.EOF.
func (c *Conn) Fill() (bool, error) {
	c.compact()
	room := c.input[c.end:]
	if c.shortReads > 0 {
		room = room[:min(len(room), lookahead)]
	}
	if len(room) == 0 {
		return false, nil
	}
	// recvfrom skips the file layer that read goes through.
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(c.fd),
		uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), 0, 0, 0)
	got, err := received(n, errno)
	if got > 0 {
		c.end += got
		c.touched = max(c.touched, c.end)
		c.shortReads = max(c.shortReads-1, 0)
	}
	return got > 0, err
}

// ReadInto moves the next bytes of input into place and returns how many. It takes what Peek
// holds if there is any; otherwise it reads once, straight into place.
func (c *Conn) ReadInto(place []byte) (int, error) {
	if c.start < c.end || len(place) == 0 {
		n := copy(place, c.Peek())
		c.Consume(n)
		return n, nil
	}
	c.start, c.end = 0, 0
	vectors := [2]unix.Iovec{{Base: &place[0]}, {Base: &c.input[0]}}
	vectors[0].SetLen(len(place))
	vectors[1].SetLen(len(c.input))
	if c.shortReads > 0 {
		vectors[1].SetLen(lookahead)
	}
	n, _, errno := unix.RawSyscall(unix.SYS_READV, uintptr(c.fd), uintptr(unsafe.Pointer(&vectors)), uintptr(len(vectors)))
	got, err := received(n, errno)
	c.end = max(got-len(place), 0)
	c.touched = max(c.touched, c.end)
	return got - c.end, err
}

// LongPayload is the size from which a system call per payload is cheaper than a copy.
const LongPayload = 16 << 10

func received(n uintptr, errno unix.Errno) (int, error) {
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, nil
	case errno != 0:
		return 0, fmt.Errorf("read from the peer: %w", errno)
	case n == 0:
		return 0, io.EOF
	}
	return int(n), nil
}

func (c *Conn) compact() {
	if c.start > 0 {
		c.end = copy(c.input, c.Peek())
		c.start = 0
	}
}

// Trim gives back the memory that a burst of traffic left behind. Call it when idle.
func (c *Conn) Trim() {
	if c.start == c.end && c.touched > unix.Getpagesize() {
		c.start, c.end, c.touched = 0, 0, 0
		_ = unix.Madvise(c.input, unix.MADV_DONTNEED) // At worst the pages stay.
	}
	c.trim()
}

// Close ends the connection. Output that was not flushed is dropped.
func (c *Conn) Close() error {
	if c.input == nil {
		return nil
	}
	err := errors.Join(unix.Close(c.fd), unix.Munmap(c.input))
	*c = Conn{fd: -1, local: c.local, remote: c.remote}
	return err
}
