package backend

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// File is a Backend on a regular file or a block device, through the page cache.
type File struct {
	file *os.File
	// durable is the same file, opened again with O_DSYNC. Linux reports lost
	// writes once per opening, so a durable write cannot use up Sync's report.
	durable    *os.File
	fd         uintptr
	size       int64
	sectorSize int64 // of a block device; 0 for a regular file
	properties Properties

	tryFlags                  uintptr // RWF_NOWAIT, or nothing where no call ever waits
	refusesRead, refusesWrite atomic.Bool
}

// ReadAt implements Backend. It fails if the file has been cut short.
func (f *File) ReadAt(p []byte, off int64) (int, error) { return f.file.ReadAt(p, off) }

// WriteAt implements Backend.
func (f *File) WriteAt(p []byte, off int64) (int, error) { return f.writeAt(f.file, p, off) }

// WriteDurableAt implements DurableWriter.
func (f *File) WriteDurableAt(p []byte, off int64) (int, error) { return f.writeAt(f.durable, p, off) }

func (f *File) writeAt(file *os.File, p []byte, off int64) (int, error) {
	if err := f.checkChange(off, int64(len(p))); err != nil {
		return 0, err
	}
	return file.WriteAt(p, off)
}

func (f *File) checkChange(off, length int64) error {
	switch {
	case f.properties.ReadOnly:
		return f.wrap("write", unix.EROFS)
	case !within(off, length, f.size):
		return outside(off, length, f.size)
	}
	return nil
}

// TryReadAt implements TryReader. It succeeds for what the page cache holds.
func (f *File) TryReadAt(p []byte, off int64) bool {
	return f.try(unix.SYS_PREADV2, &f.refusesRead, p, off)
}

// TryWriteAt implements TryWriter. It succeeds on tmpfs, and on the few
// filesystems that can promise not to wait.
func (f *File) TryWriteAt(p []byte, off int64) bool {
	return f.try(unix.SYS_PWRITEV2, &f.refusesWrite, p, off)
}

// try makes a call that cannot block, and so need not tell Go's scheduler.
func (f *File) try(call uintptr, refused *atomic.Bool, p []byte, off int64) bool {
	if refused.Load() || !within(off, int64(len(p)), f.size) {
		return false
	}
	vector := unix.Iovec{Base: unsafe.SliceData(p)}
	vector.SetLen(len(p))
	n, _, errno := unix.RawSyscall6(call, f.fd, uintptr(unsafe.Pointer(&vector)), 1, uintptr(off), uintptr(off>>32), f.tryFlags)
	if errno == unix.EOPNOTSUPP || errno == unix.EINVAL || errno == unix.ENOSYS {
		refused.Store(true)
	}
	return errno == 0 && int(n) == len(p)
}

// Discard implements Discarder.
func (f *File) Discard(off, length int64) error {
	return f.zero(unix.FALLOC_FL_PUNCH_HOLE, off, length)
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
	start, end := aligned(off, length, max(f.sectorSize, 1))
	if _, err := f.file.WriteAt(make([]byte, start-off), off); err != nil {
		return err
	}
	if _, err := f.file.WriteAt(make([]byte, off+length-end), end); err != nil || start == end {
		return err
	}
	return f.call("fallocate", func(fd int) error {
		return unix.Fallocate(fd, mode|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
	})
}

// Allocation implements Mapper. A block device is allocated throughout.
func (f *File) Allocation(off int64) (allocated bool, length int64, err error) {
	if !within(off, 1, f.size) {
		return false, 0, outside(off, 1, f.size)
	}
	if f.sectorSize != 0 {
		return true, f.size - off, nil
	}
	// This fails past the end of a file that was cut short, which is no hole.
	end, err := f.file.Seek(off, unix.SEEK_HOLE)
	if err != nil {
		return false, 0, err
	}
	if end > off {
		return true, min(end, f.size) - off, nil
	}
	end, err = f.file.Seek(off, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		end, err = f.file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		return false, 0, err
	}
	if end <= off { // written since the first look
		return true, 1, nil
	}
	return false, min(end, f.size) - off, nil
}

// Properties implements Describer.
func (f *File) Properties() Properties { return f.properties }

// Size implements Backend. It is the size that the file had when it was opened.
func (f *File) Size() int64 { return f.size }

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
	for {
		if err := syscall(int(f.fd)); !errors.Is(err, unix.EINTR) {
			return f.wrap(name, err)
		}
	}
}

func (f *File) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return &os.PathError{Op: op, Path: f.file.Name(), Err: err}
}
