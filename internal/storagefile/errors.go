package storagefile

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// RetryInterrupted repeats a system call until it is not interrupted, as package os would. FUSE and network
// filesystems let Go's own signals interrupt a call.
func RetryInterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// WithoutPath removes the operation and the path from an error of package os, for a message that gives the path
// itself. It leaves an error that has been wrapped as it is, since that may be about another path.
func WithoutPath(err error) error {
	switch err := err.(type) { //nolint:errorlint // Only the outermost error counts.
	case *fs.PathError:
		return err.Err
	case *os.LinkError:
		return err.Err
	}
	return err
}
