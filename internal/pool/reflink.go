package pool

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

var errNoReflinks = fmt.Errorf("%w, because its filesystem has no reflinks; "+
	"put the pool on XFS (mkfs.xfs -m reflink=1) or Btrfs, or use a Ceph pool", ErrNoSnapshots)

// reflink makes an empty file share all the blocks of another.
func reflink(file, source *os.File) error {
	err := retryInterrupted(func() error { return unix.IoctlFileClone(int(file.Fd()), int(source.Fd())) })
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

// reflinkProbe is what has been learnt of one filesystem.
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
	err = reflink(file, file) // The file is empty, so all that is tested is whether the filesystem knows how.
	supported := !errors.Is(err, ErrNoSnapshots)
	if err == nil || !supported {
		f.probed.Store(&reflinkProbe{filesystem, supported})
	}
	return supported
}

// openUnnamed returns an empty file that goes when it is closed.
func (f *folder) openUnnamed() (*os.File, error) {
	file, err := os.OpenFile(f.path, os.O_RDWR|unix.O_TMPFILE, diskMode)
	if !errors.Is(err, errors.ErrUnsupported) {
		return file, err
	}
	// The name is always the same, so the next probe removes one that a crash has left.
	path := f.path + "/.reflink-probe"
	_ = unlink(path)
	file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, diskMode)
	_ = unlink(path)
	return file, err
}
