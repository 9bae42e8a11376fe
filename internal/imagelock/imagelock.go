// Package imagelock keeps a program from writing a disk image or a device that another one uses.
//
// It speaks QEMU's protocol, so QEMU, qemu-img, qemu-io and qemu-nbd see our locks, and we see theirs.
// A program takes a shared lock on byte 100+N of the file for each permission N that it uses, and on
// byte 200+N for each that it denies to others. It then looks for other programs' locks on the
// opposite bytes. The locks are advisory, and belong to the open file, so closing that releases them.
//
// Every function here calls into storage, and so can block.
package imagelock

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Access is what a program does with a file. Any number of readers may share one, but not with a writer.
type Access int

// The kinds of access.
const (
	Read Access = iota
	Write
)

// ErrInUse says that another program, or another opening by this one, has a lock that conflicts.
var ErrInUse = errors.New("it is in use")

// ErrNoLocks says that the file's filesystem cannot lock it.
var ErrNoLocks = errors.New("cannot lock it")

// permission is QEMU's number for one thing that can be done to an image.
type permission int64

const (
	consistentRead permission = 0
	write          permission = 1
	resize         permission = 3
)

// The offsets of the lock bytes of permission 0.
const (
	usedOffset   = 100
	deniedOffset = 200
)

// lockBytes returns the bytes that an access locks, and those that nobody else may have locked.
func (a Access) lockBytes() (own, opposite []int64) {
	used := []permission{consistentRead}
	if a == Write {
		used = append(used, write, resize)
	}
	for _, p := range used {
		own, opposite = append(own, usedOffset+int64(p)), append(opposite, deniedOffset+int64(p))
	}
	for _, p := range []permission{write, resize} {
		own, opposite = append(own, deniedOffset+int64(p)), append(opposite, usedOffset+int64(p))
	}
	return own, opposite
}

// Lock locks a regular file or a block device until it is closed, and does nothing to any other kind
// of file. It does not wait for another program's lock. The file must be open for reading, even to
// lock it for Write, and must not have been truncated on opening. Close it after ErrInUse, since it
// may have some of the locks. The error does not name the file.
func Lock(file *os.File, access Access) error {
	info, err := file.Stat()
	if err != nil || !lockable(info) {
		return err
	}
	// Earlier versions of iser-target take only this lock. A device gets none, because udev ignores a
	// device that has one, and takes one itself for a moment.
	if info.Mode().IsRegular() {
		how := unix.LOCK_SH
		if access == Write {
			how = unix.LOCK_EX
		}
		if err := unix.Flock(int(file.Fd()), how|unix.LOCK_NB); err != nil {
			return classify(err)
		}
	}
	own, _ := access.lockBytes()
	for _, offset := range own {
		lock := unix.Flock_t{Type: unix.F_RDLCK, Whence: io.SeekStart, Start: offset, Len: 1}
		if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &lock); err != nil {
			return classify(err)
		}
	}
	// Check after locking, so that if two programs start together, at least one sees the other's locks.
	return Check(file, access)
}

// Check returns ErrInUse if the locks of QEMU's protocol forbid an access now. It takes no lock.
func Check(file *os.File, access Access) error {
	_, opposite := access.lockBytes()
	for _, offset := range opposite {
		lock := unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart, Start: offset, Len: 1}
		if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &lock); err != nil {
			return classify(err)
		}
		// NFS turns another reader's flock into a shared lock on the whole file.
		anotherReader := lock.Type == unix.F_RDLCK && lock.Start == 0 && lock.Len == 0
		if lock.Type != unix.F_UNLCK && (access == Write || !anotherReader) {
			return ErrInUse
		}
	}
	return nil
}

func lockable(info fs.FileInfo) bool {
	return info.Mode().IsRegular() || info.Mode().Type() == fs.ModeDevice
}

func classify(err error) error {
	switch {
	case errors.Is(err, unix.EWOULDBLOCK), errors.Is(err, unix.EACCES):
		return ErrInUse
	case errors.Is(err, unix.EBADF):
		return fmt.Errorf("it must be open for reading to be locked: %w", err)
	}
	return fmt.Errorf("%w (%w)", ErrNoLocks, err)
}
