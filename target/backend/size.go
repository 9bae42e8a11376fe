package backend

import (
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/storagefile"
)

// Size implements Backend. It is the size that the file or device has now, or 0
// if that cannot be learnt.
func (f *File) Size() int64 { return f.size(unix.AT_STATX_SYNC_AS_STAT) }

// knownSize is Size without waiting for a file server.
func (f *File) knownSize() int64 { return f.size(unix.AT_STATX_DONT_SYNC) }

func (f *File) size(syncFlag uintptr) int64 {
	var size int64
	switch {
	case f.sectorSize != 0:
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, f.fd, unix.BLKGETSIZE64, uintptr(unsafe.Pointer(&size)))
	case f.inMemory: // lseek takes half the time of statx.
		size, _ = unix.Seek(int(f.fd), 0, io.SeekEnd)
	default:
		// Unlike fstat, this does not ask for the times, which would make the kernel
		// journal a new one at the next write.
		var stat unix.Statx_t
		var noPath byte
		_, _, _ = unix.Syscall6(unix.SYS_STATX, f.fd, uintptr(unsafe.Pointer(&noPath)), unix.AT_EMPTY_PATH|syncFlag,
			unix.STATX_SIZE, uintptr(unsafe.Pointer(&stat)), 0)
		size = int64(stat.Size)
	}
	return max(size, 0) &^ (f.unit() - 1)
}

// unit returns the power of two that the size is a multiple of.
func (f *File) unit() int64 {
	if f.direct != nil {
		return f.direct.unit
	}
	return 1
}

// Resize durably sets the length of a regular file, and destroys what lies past
// the new end. A server learns of it at its next reload: grow a file before that
// reload, and shrink it only when nothing uses the part that goes.
func (f *File) Resize(bytes int64) error {
	var err error
	switch {
	case bytes == f.Size():
		return nil
	case bytes <= 0:
		err = fmt.Errorf("%w: give a size above zero", unix.EINVAL)
	case f.sectorSize != 0:
		err = fmt.Errorf("%w on a block device: resize it with the tool that made it", unix.EOPNOTSUPP)
	case f.properties.ReadOnly:
		err = unix.EROFS
	default:
		if err = f.durable.Truncate(bytes); err == nil {
			err = f.durable.Sync()
		}
	}
	if err != nil {
		return fmt.Errorf("cannot resize %q to %d bytes: %w%s", f.file.Name(), bytes, storagefile.WithoutPath(err), remedy(err))
	}
	return nil
}
