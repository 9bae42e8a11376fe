package backend

import (
	"errors"
	"io"
	"math"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

var errNoDirect = errors.New("its filesystem has no direct I/O: serve it through the page cache")

// direct serves the calls that O_DIRECT would refuse as unaligned, through an aligned bounce buffer. Sending
// them through the page cache would be wrong, because the kernel does not keep that coherent with direct writes
// to the same page.
type direct struct {
	file    *os.File
	unit    int64 // The alignment of offsets, lengths and addresses.
	buffers sync.Pool
	// partialWrite serializes the read-modify-write of partial sectors, because two writes may share a sector.
	partialWrite sync.Mutex
}

const bounceSize = 256 << 10

func newDirect(file *os.File, sectorSize int64) (*direct, error) {
	d := &direct{file: file, unit: sectorSize}
	if sectorSize == 0 {
		var stat unix.Statx_t
		if err := unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_DIOALIGN, &stat); err != nil {
			return nil, err
		}
		d.unit = int64(max(stat.Dio_offset_align, stat.Dio_mem_align))
		if stat.Mask&unix.STATX_DIOALIGN == 0 { // before Linux 6.1, and on some filesystems
			d.unit = cacheBlockSize
		}
	}
	if d.unit == 0 || d.unit > bounceSize {
		return nil, errNoDirect
	}
	d.buffers.New = func() any {
		b := make([]byte, bounceSize+d.unit)
		return (*[bounceSize]byte)(b[-address(b)&(d.unit-1):])
	}
	return d, nil
}

func address(p []byte) int64 { return int64(uintptr(unsafe.Pointer(unsafe.SliceData(p)))) }

// accepts reports whether a call is aligned, so that it needs no bounce buffer.
func (d *direct) accepts(p []byte, off int64) bool {
	return (address(p)|int64(len(p))|off)&(d.unit-1) == 0
}

func (d *direct) read(p []byte, off int64) (int, error) {
	return d.bounce(p, off, func(sectors []byte, at int64, part []byte, skip int) error {
		_, err := d.file.ReadAt(sectors, at)
		copy(part, sectors[skip:])
		return err
	})
}

func (d *direct) write(to *os.File, p []byte, off int64) (int, error) {
	return d.bounce(p, off, func(sectors []byte, at int64, part []byte, skip int) error {
		if len(part) < len(sectors) {
			d.partialWrite.Lock()
			defer d.partialWrite.Unlock()
			if _, err := d.file.ReadAt(sectors, at); err != nil {
				return err
			}
		}
		copy(sectors[skip:], part)
		_, err := to.WriteAt(sectors, at)
		return err
	})
}

// bounce cuts p into parts, and calls step for each with an aligned buffer for the sectors that contain it.
// Those sectors start at offset at in the file, and the part starts skip bytes into them.
func (d *direct) bounce(p []byte, off int64, step func(sectors []byte, at int64, part []byte, skip int) error) (n int, err error) {
	if !within(off, int64(len(p)), math.MaxInt64-d.unit) {
		return 0, io.EOF
	}
	buffer := d.buffers.Get().(*[bounceSize]byte)
	defer d.buffers.Put(buffer)
	mask := int(d.unit - 1)
	for n < len(p) {
		skip := int(off+int64(n)) & mask
		part := p[n:min(len(p), n+bounceSize-skip)]
		if err := step(buffer[:(skip+len(part)+mask)&^mask], off+int64(n-skip), part, skip); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}
