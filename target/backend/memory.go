package backend

import (
	"fmt"
	"io"
	"math"
	"math/bits"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// Memory is a Backend that lasts until it is closed. It takes memory as it is
// written, outside the Go heap, and Discard gives memory back.
type Memory struct {
	bytes     []byte
	written   []atomic.Uint64 // a bit per page
	pageShift int
}

// NewMemory returns a Memory of size bytes, all zero.
func NewMemory(size int64) (*Memory, error) {
	if size <= 0 || size > math.MaxInt {
		return nil, fmt.Errorf("a memory disk cannot have %d bytes: give a size above zero that fits in memory", size)
	}
	bytes, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("cannot map %d bytes for a memory disk (%w): give a smaller size", size, err)
	}
	shift := bits.TrailingZeros(uint(os.Getpagesize()))
	return &Memory{bytes: bytes, written: make([]atomic.Uint64, size>>shift/64+1), pageShift: shift}, nil
}

// ReadAt implements Backend.
func (m *Memory) ReadAt(p []byte, off int64) (int, error) {
	if !m.TryReadAt(p, off) {
		return 0, io.EOF
	}
	return len(p), nil
}

// WriteAt implements Backend.
func (m *Memory) WriteAt(p []byte, off int64) (int, error) {
	if !m.TryWriteAt(p, off) {
		return 0, outside(off, int64(len(p)), m.Size())
	}
	return len(p), nil
}

// TryReadAt implements TryReader.
func (m *Memory) TryReadAt(p []byte, off int64) bool {
	if !within(off, int64(len(p)), m.Size()) {
		return false
	}
	copy(p, m.bytes[off:])
	return true
}

// View returns the disk's own bytes, or nil if the range is not all within it. They change with each
// write, and last until Close.
func (m *Memory) View(off int64, length int) []byte {
	if !within(off, int64(length), m.Size()) {
		return nil
	}
	return m.bytes[off:][:length:length]
}

// TryWriteAt implements TryWriter.
func (m *Memory) TryWriteAt(p []byte, off int64) bool {
	if !within(off, int64(len(p)), m.Size()) {
		return false
	}
	copy(m.bytes[off:], p)
	for page, end := off>>m.pageShift, off+int64(len(p)); page<<m.pageShift < end; page++ {
		if !m.isWritten(page) {
			m.markWritten(page)
		}
	}
	return true
}

// markWritten also asks for a huge page once all of one has been written. That takes no more memory,
// and spares a copy most of its TLB misses.
func (m *Memory) markWritten(page int64) {
	bit := uint64(1) << (page % 64)
	if m.written[page/64].Or(bit)|bit != math.MaxUint64 {
		return
	}
	start := page << m.pageShift &^ (hugePage - 1)
	if start+hugePage > m.Size() {
		return
	}
	for word := start >> m.pageShift / 64; word*64 < (start+hugePage)>>m.pageShift; word++ {
		if m.written[word].Load() != math.MaxUint64 {
			return
		}
	}
	_ = unix.Madvise(m.bytes[start:][:hugePage], unix.MADV_COLLAPSE) // The small pages stay if it fails, as before Linux 6.1.
}

func (m *Memory) isWritten(page int64) bool {
	return m.written[page/64].Load()&(1<<(page%64)) != 0
}

// Discard implements Discarder.
func (m *Memory) Discard(off, length int64) error {
	if !within(off, length, m.Size()) {
		return outside(off, length, m.Size())
	}
	start, end := aligned(off, length, 1<<m.pageShift)
	clear(m.bytes[off:start])
	clear(m.bytes[end : off+length])
	if start == end {
		return nil
	}
	if err := unix.Madvise(m.bytes[start:end], unix.MADV_DONTNEED); err != nil {
		clear(m.bytes[start:end]) // locked memory cannot be given back
	}
	for page := start >> m.pageShift; page < end>>m.pageShift; page++ {
		m.written[page/64].And(^(1 << (page % 64)))
	}
	return nil
}

// Allocation implements Mapper.
func (m *Memory) Allocation(off int64) (allocated bool, length int64, err error) {
	if !within(off, 1, m.Size()) {
		return false, 0, outside(off, 1, m.Size())
	}
	page := off >> m.pageShift
	allocated = m.isWritten(page)
	for page<<m.pageShift < m.Size() && m.isWritten(page) == allocated {
		page++
	}
	return allocated, min(page<<m.pageShift, m.Size()) - off, nil
}

// Properties implements Describer.
func (m *Memory) Properties() Properties {
	return Properties{SolidState: true, AllocationUnit: 1 << m.pageShift}
}

// Size implements Backend.
func (m *Memory) Size() int64 { return int64(len(m.bytes)) }

// Sync implements Backend. Memory is as durable as it will ever be.
func (*Memory) Sync() error { return nil }

// Close implements Backend.
func (m *Memory) Close() error {
	bytes := m.bytes
	if bytes == nil {
		return os.ErrClosed
	}
	m.bytes = nil
	return unix.Munmap(bytes)
}
