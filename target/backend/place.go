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

// place is where a File was found: its path, and what that led to.
type place struct {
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

func findPlace(path string) (p place, err error) {
	if p.path, err = filepath.Abs(path); err != nil {
		return p, err
	}
	if p.cPath, err = unix.BytePtrFromString(p.path); err != nil {
		return p, err
	}
	const remedy = "and the former one is still served; copy its data off, or remove the disk and add it again"
	p.deleted, p.replaced = fmt.Errorf("%q was deleted, %s", p.path, remedy), fmt.Errorf("%q was replaced, %s", p.path, remedy)
	p.found, err = p.identify()
	return p, err
}

func (p *place) identify() (fileID, error) {
	var stat unix.Statx_t
	here := unix.AT_FDCWD
	_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(here), uintptr(unsafe.Pointer(p.cPath)), unix.AT_STATX_DONT_SYNC,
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
func (p *place) failureDomain() string {
	number := fmt.Sprintf("%d:%d", p.found.major, p.found.minor)
	if p.found.inode != 0 {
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
	found, err := f.place.identify()
	switch {
	case err == nil && found != f.place.found:
		return f.place.replaced
	case err == nil, errors.Is(err, unix.EACCES), errors.Is(err, unix.EINTR): // Neither says anything of the file.
		return nil
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
		return f.place.deleted
	}
	return fmt.Errorf("cannot find %q (%w); check its filesystem", f.place.path, err)
}
