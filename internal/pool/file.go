package pool

import (
	"cmp"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/storagefile"
)

// Anyone who can write to a pool's folder could put a symbolic link or a device under an image's name. The
// functions here neither follow links nor open devices.
var errNotRegular = errors.New("it is not a regular file; put the image's own file back under that name")

func statRegular(path string) (stat unix.Stat_t, err error) {
	err = storagefile.RetryInterrupted(func() error { return unix.Lstat(path, &stat) })
	if err == nil && stat.Mode&unix.S_IFMT != unix.S_IFREG {
		err = errNotRegular
	}
	return stat, err
}

func openRegular(path string, access imagelock.Access) (*os.File, error) {
	if _, err := statRegular(path); err != nil {
		return nil, err
	}
	flags := os.O_RDONLY
	if access == imagelock.Write {
		flags = os.O_RDWR
	}
	return storagefile.Open(path, flags|unix.O_NOFOLLOW, 0)
}

// openLocked keeps QEMU and other servers from writing to a file until it is closed.
func openLocked(path string, access imagelock.Access) (*os.File, error) {
	file, err := openRegular(path, access)
	if err != nil {
		return nil, err
	}
	if err := imagelock.Lock(file, access); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// lockForRemoval fails if another program uses a file. What cannot be opened or locked may be removed.
func lockForRemoval(path string) (unlock func(), err error) {
	file, err := openRegular(path, imagelock.Read)
	if err != nil {
		return func() {}, nil // The removal itself says whether anything is wrong.
	}
	if err := imagelock.Lock(file, imagelock.Write); errors.Is(err, imagelock.ErrInUse) {
		file.Close()
		return nil, err
	}
	return func() { file.Close() }, nil
}

// createFile makes a file where nothing is, and removes it again if fill fails.
func createFile(path string, mode fs.FileMode, fill func(*os.File) error) error {
	file, err := storagefile.Open(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	if err := cmp.Or(fill(file), file.Close()); err != nil {
		return cmp.Or(err, unlink(path))
	}
	return nil
}

// extend makes a file at least as long as size, and flushes it.
func extend(file *os.File, size int64) error {
	info, err := file.Stat()
	if err == nil && info.Size() < size {
		err = file.Truncate(size)
		if errors.Is(err, unix.EINVAL) { // POSIX allows either error for a length past the filesystem's limit.
			err = unix.EFBIG
		}
	}
	if err != nil {
		return err
	}
	return file.Sync()
}

// unlink removes a file or a link, if there is one. Unlike os.Remove, it leaves a folder alone.
func unlink(path string) error {
	if err := storagefile.RetryInterrupted(func() error { return unix.Unlink(path) }); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// syncPath flushes a file or a folder.
func syncPath(path string) error {
	file, err := storagefile.Open(path, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}
