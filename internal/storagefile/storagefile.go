// Package storagefile opens files on storage that may stall.
//
// os.OpenFile offers each file to the epoll set that Go uses for all sockets. For a file on FUSE, the
// kernel then asks the filesystem's server whether it can be polled, and keeps the set locked until that
// answers. If the server has stalled, no connection of the process is served meanwhile.
//
// So a running server opens every regular file through this package: disks, state files, its configuration and its
// secrets. It may open a directory with package os, because the kernel never polls one.
package storagefile

import (
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Open is os.OpenFile for a file that stays out of Go's epoll set. O_NONBLOCK applies only to the opening.
func Open(path string, flags int, mode fs.FileMode) (*os.File, error) {
	var fd int
	err := RetryInterrupted(func() (err error) {
		fd, err = unix.Open(path, flags|unix.O_CLOEXEC, uint32(mode.Perm()))
		return err
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	// os.NewFile adds a descriptor to the set only if it is non-blocking.
	if err := unix.SetNonblock(fd, false); err != nil {
		_ = unix.Close(fd)
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// ReadFile is os.ReadFile through [Open].
func ReadFile(path string) ([]byte, error) {
	file, err := Open(path, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}
