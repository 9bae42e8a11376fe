package pool

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/storagefile"
)

var errNoReflinks = fmt.Errorf("%w, because its filesystem has no reflinks; "+
	"put the pool on XFS (mkfs.xfs -m reflink=1) or Btrfs, or use a Ceph pool", ErrNoSnapshots)

const (
	// snapshotTimeout is half of the 30 seconds after which hosts commonly give up on a command.
	snapshotTimeout = 15 * time.Second
	// reflinkStep is how many bytes one reflink covers. That is at most 65,536 extents, which take a second or
	// two.
	reflinkStep = 256 << 20
)

var errTooSlow = fmt.Errorf("it would hold the disk's I/O for over %v, because the file has too many extents or its storage is slow; "+
	"take the snapshot while the disk has no exports, and defragment the file then", snapshotTimeout)

// reflink makes an empty file share all the blocks of another.
func reflink(file, source *os.File) error {
	return tryReflink(func() error { return unix.IoctlFileClone(int(file.Fd()), int(source.Fd())) })
}

// reflinkBy is reflink for a disk whose I/O is held. A reflink takes time for each extent, and the kernel
// keeps the file locked until it is done. So this goes in steps, and gives up between them at a deadline.
func reflinkBy(deadline time.Time, file, source *os.File) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	size := info.Size()
	for offset := int64(0); ; {
		if time.Now().After(deadline) {
			return errTooSlow
		}
		length := min(reflinkStep, size-offset)
		step := unix.FileCloneRange{Src_fd: int64(source.Fd()), Src_offset: uint64(offset), Src_length: uint64(length), Dest_offset: uint64(offset)}
		if err := tryReflink(func() error { return unix.IoctlFileCloneRange(int(file.Fd()), &step) }); err != nil {
			return err
		}
		data, err := source.Seek(offset+length, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // Only a hole is left, or nothing.
			return file.Truncate(size)
		} else if err != nil {
			return err
		}
		offset = data - data%reflinkStep
	}
}

func tryReflink(ioctl func() error) error {
	err := storagefile.RetryInterrupted(ioctl)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.ENOTTY) || errors.Is(err, unix.EXDEV) {
		return errNoReflinks
	}
	return err
}

// cloneOf returns a function that makes an empty file a durable clone, of at least the given size.
func cloneOf(source *os.File, size int64) func(*os.File) error {
	return func(file *os.File) error {
		if err := reflink(file, source); err != nil {
			return err
		}
		return extend(file, size)
	}
}

// reflinkProbe records whether one filesystem has reflinks.
type reflinkProbe struct {
	filesystem filesystemID
	supported  bool
}

// filesystemID includes the type, because a device's number passes from one mount to the next.
type filesystemID struct {
	id   unix.Fsid
	kind uint32
}

// hasReflinks tries a reflink once for each filesystem that it finds in the folder. Where it cannot
// tell, as on a full one, it answers true: a snapshot then fails with the real cause.
func (f *folder) hasReflinks() bool {
	var stat unix.Statfs_t
	if unix.Statfs(f.path, &stat) != nil {
		return true
	}
	filesystem := filesystemID{stat.Fsid, uint32(stat.Type)}
	if known := f.probed.Load(); known != nil && known.filesystem == filesystem {
		return known.supported
	}
	file, err := f.openUnnamed()
	if err != nil {
		return true
	}
	defer file.Close()
	err = reflink(file, file) // The file is empty, so this tests only whether the filesystem supports reflinks.
	supported := !errors.Is(err, ErrNoSnapshots)
	if err == nil || !supported {
		f.probed.Store(&reflinkProbe{filesystem, supported})
	}
	return supported
}

// openUnnamed returns an empty file that goes when it is closed.
func (f *folder) openUnnamed() (*os.File, error) {
	file, err := storagefile.Open(f.path, os.O_RDWR|unix.O_TMPFILE, diskMode)
	if !errors.Is(err, errors.ErrUnsupported) {
		return file, err
	}
	// The name is always the same, so the next probe removes one that a crash has left.
	path := f.path + "/.reflink-probe"
	_ = unlink(path)
	file, err = storagefile.Open(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, diskMode)
	_ = unlink(path)
	return file, err
}
