package backend

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// location is a File's path, and the file or device that the path led to when it was opened.
type location struct {
	path              string
	cPath             *byte // Made once, so that Check allocates nothing.
	found             fileID
	deleted, replaced error
}

// fileID is a device's number, or a regular file's filesystem and inode.
type fileID struct {
	major, minor uint32
	inode        uint64 // Zero for a device.
}

func findLocation(path string) (l location, err error) {
	if l.path, err = filepath.Abs(path); err != nil {
		return l, err
	}
	if l.cPath, err = unix.BytePtrFromString(l.path); err != nil {
		return l, err
	}
	const remedy = "and the former one is still served; copy off any data that you need, then reopen the disk with `iser-target disk reopen`"
	l.deleted, l.replaced = fmt.Errorf("%q was deleted, %s", l.path, remedy), fmt.Errorf("%q was replaced, %s", l.path, remedy)
	l.found, err = l.identify()
	return l, err
}

func (l *location) identify() (fileID, error) {
	var stat unix.Statx_t
	here := unix.AT_FDCWD
	_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(here), uintptr(unsafe.Pointer(l.cPath)), unix.AT_STATX_DONT_SYNC,
		unix.STATX_TYPE|unix.STATX_INO, uintptr(unsafe.Pointer(&stat)), 0)
	switch {
	case errno != 0:
		return fileID{}, errno
	case stat.Mode&unix.S_IFMT == unix.S_IFBLK:
		return fileID{stat.Rdev_major, stat.Rdev_minor, 0}, nil
	}
	return fileID{stat.Dev_major, stat.Dev_minor, stat.Ino}, nil
}

// failureDomain names the filesystem of a regular file, or the whole device that a partition is on.
func (l *location) failureDomain() string {
	number := fmt.Sprintf("%d:%d", l.found.major, l.found.minor)
	if l.found.inode != 0 {
		return "filesystem " + number
	}
	dir := "/sys/dev/block/" + number
	if _, err := os.Stat(dir + "/partition"); err == nil {
		if whole, err := os.ReadFile(dir + "/../dev"); err == nil {
			number = strings.TrimSpace(string(whole))
		}
	}
	return "device " + number
}

// Check implements Checker. It fails if the path no longer leads to the file that is open, since
// what is written to that file would be gone after a restart.
func (f *File) Check() error {
	found, err := f.location.identify()
	switch {
	case err == nil && found != f.location.found:
		return f.location.replaced
	case err == nil, errors.Is(err, unix.EACCES), errors.Is(err, unix.EINTR): // Neither says anything of the file.
		return nil
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
		return f.location.deleted
	}
	return fmt.Errorf("cannot find %q (%w); check its filesystem", f.location.path, err)
}
