package backend

import (
	"errors"
	"io"
	"math"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/storagefile"
)

// File is a Backend on a regular file or a block device.
type File struct {
	file *os.File
	// durable is the same file, opened again with O_DSYNC. Linux reports lost
	// writes once per opening, so a durable write cannot use up Sync's report.
	durable    *os.File
	fd         uintptr
	sectorSize int64 // of a block device; 0 for a regular file
	properties Properties
	location   location
	direct     *direct // nil if I/O goes through the page cache

	inMemory                  bool // on tmpfs, where no call waits for a device and RWF_NOWAIT is refused
	refusesRead, refusesWrite atomic.Bool
}

// ReadAt implements Backend. It fails if the file has been cut short.
func (f *File) ReadAt(p []byte, off int64) (int, error) {
	if f.direct != nil && !f.direct.accepts(p, off) {
		return f.direct.read(p, off)
	}
	return f.file.ReadAt(p, off)
}

// WriteAt implements Backend.
func (f *File) WriteAt(p []byte, off int64) (int, error) { return f.writeAt(f.file, p, off) }

// WriteDurableAt implements DurableWriter.
func (f *File) WriteDurableAt(p []byte, off int64) (int, error) { return f.writeAt(f.durable, p, off) }

func (f *File) writeAt(file *os.File, p []byte, off int64) (int, error) {
	if err := f.checkChange(off, int64(len(p))); err != nil {
		return 0, err
	}
	if f.direct != nil && !f.direct.accepts(p, off) {
		return f.direct.write(file, p, off)
	}
	return file.WriteAt(p, off)
}

// checkChange asks for the size every time. A write past the end of a file that
// was cut short would extend it, and all that was lost would then read as zeros.
func (f *File) checkChange(off, length int64) error {
	if f.properties.ReadOnly {
		return f.wrap("write", unix.EROFS)
	}
	if size := f.knownSize(); !within(off, length, size) {
		return outside(off, length, size)
	}
	return nil
}

// TryReadAt implements TryReader. It succeeds for what the page cache holds.
func (f *File) TryReadAt(p []byte, off int64) bool {
	switch {
	case f.refusesRead.Load() || !within(off, int64(len(p)), math.MaxInt64):
		return false
	case f.inMemory:
		n, _ := unix.Pread(int(f.fd), p, off)
		return n == len(p)
	}
	return f.try(unix.SYS_PREADV2, &f.refusesRead, p, off)
}

// TryWriteAt implements TryWriter. It succeeds on tmpfs, and on the few
// filesystems that can promise not to wait.
func (f *File) TryWriteAt(p []byte, off int64) bool {
	switch {
	case f.refusesWrite.Load() || !within(off, int64(len(p)), f.knownSize()):
		return false
	case f.inMemory:
		n, _ := unix.Pwrite(int(f.fd), p, off)
		return n == len(p)
	}
	return f.try(unix.SYS_PWRITEV2, &f.refusesWrite, p, off)
}

// try reads or writes with RWF_NOWAIT. The call may still block: a write does on a frozen XFS, and a read does
// on a device whose queue is full. So it must not be a raw system call, which would hide that from Go's
// scheduler.
func (f *File) try(call uintptr, refused *atomic.Bool, p []byte, off int64) bool {
	vector := unix.Iovec{Base: unsafe.SliceData(p)}
	vector.SetLen(len(p))
	n, _, errno := unix.Syscall6(call, f.fd, uintptr(unsafe.Pointer(&vector)), 1, uintptr(off), uintptr(off>>32), unix.RWF_NOWAIT)
	if errno == unix.EOPNOTSUPP || errno == unix.EINVAL || errno == unix.ENOSYS {
		refused.Store(true)
	}
	return errno == 0 && int(n) == len(p)
}

// ReadDescriptor returns a descriptor on which the kernel can do this ReadAt
// asynchronously, if there is one. It lasts until Close.
func (f *File) ReadDescriptor(p []byte, off int64) (fd int, ok bool) {
	return int(f.fd), !f.inMemory && (f.direct == nil || f.direct.accepts(p, off))
}

// WriteDescriptor is ReadDescriptor for WriteAt or WriteDurableAt. Only a direct
// file has one: the kernel would run asynchronous writes to the cache one by one.
func (f *File) WriteDescriptor(p []byte, off int64, durable bool) (fd int, ok bool) {
	switch {
	case f.direct == nil || !f.direct.accepts(p, off) || f.checkChange(off, int64(len(p))) != nil:
		return 0, false
	case durable:
		return int(f.durable.Fd()), true
	}
	return int(f.fd), true
}

// Discard implements Discarder.
func (f *File) Discard(off, length int64) error {
	if f.properties.DiscardKeepsData {
		return f.discardSectors(off, length)
	}
	return f.zero(unix.FALLOC_FL_PUNCH_HOLE, off, length)
}

// discardSectors frees what it can of a device that cannot zero. It leaves partial pages alone: the
// kernel would zero them in its cache only, and their old data would come back later.
func (f *File) discardSectors(off, length int64) error {
	if err := f.checkChange(off, length); err != nil {
		return err
	}
	start, end := aligned(off, length, max(f.sectorSize, int64(os.Getpagesize())))
	if start == end {
		return nil
	}
	span := [2]uint64{uint64(start), uint64(end - start)}
	return f.call("discard", func(fd int) error {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span)))
		// If the device has stopped taking discards, zeros in their place would only use up more space.
		if errno == 0 || errno == unix.EOPNOTSUPP {
			return nil
		}
		return errno
	})
}

// WriteZeroes implements Zeroer.
func (f *File) WriteZeroes(off, length int64) error {
	return f.zero(unix.FALLOC_FL_ZERO_RANGE, off, length)
}

func (f *File) zero(mode uint32, off, length int64) error {
	if err := f.checkChange(off, length); err != nil {
		return err
	}
	// Filesystems zero partial blocks themselves; devices take whole sectors only.
	start, end := aligned(off, length, max(f.sectorSize, f.unit()))
	if err := errors.Join(f.writeZeros(off, start), f.writeZeros(end, off+length)); err != nil || start == end {
		return err
	}
	return f.call("fallocate", func(fd int) error {
		return unix.Fallocate(fd, mode|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
	})
}

func (f *File) writeZeros(start, end int64) (err error) {
	if start < end {
		_, err = f.WriteAt(make([]byte, end-start), start)
	}
	return err
}

// Allocation implements Mapper. A block device is allocated throughout.
func (f *File) Allocation(off int64) (allocated bool, length int64, err error) {
	size := f.knownSize()
	if !within(off, 1, size) {
		return false, 0, outside(off, 1, size)
	}
	if f.sectorSize != 0 {
		return true, size - off, nil
	}
	end, err := f.file.Seek(off, unix.SEEK_HOLE)
	if err != nil {
		return false, 0, err
	}
	if end > off {
		return true, min(end, size) - off, nil
	}
	end, err = f.file.Seek(off, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		end, err = f.file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		return false, 0, err
	}
	if end <= off { // The hole has been written since the first seek.
		return true, 1, nil
	}
	return false, min(end, size) - off, nil
}

// Properties implements Describer.
func (f *File) Properties() Properties { return f.properties }

// Sync implements Backend.
func (f *File) Sync() error { return f.call("fdatasync", unix.Fdatasync) }

// Close implements Backend, and lets another server have the file.
func (f *File) Close() error {
	f.refusesRead.Store(true)
	f.refusesWrite.Store(true)
	if f.durable == nil {
		return f.file.Close()
	}
	return errors.Join(f.durable.Close(), f.file.Close())
}

// call makes a system call that package os lacks, the way that os would.
func (f *File) call(name string, syscall func(fd int) error) error {
	return f.wrap(name, storagefile.RetryInterrupted(func() error { return syscall(int(f.fd)) }))
}

func (f *File) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return &os.PathError{Op: op, Path: f.file.Name(), Err: err}
}
