// Package descriptors keeps a server's disks from using up its open files.
package descriptors

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// spare is how many descriptors the disks must leave for the portals, the state files and the first sessions.
const spare = 128

// CheckSpare returns an error if the process should open no further disk.
func CheckSpare() error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return nil
	}
	// A new descriptor gets the lowest number that is free.
	next, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = unix.Close(next)
	}
	if errors.Is(err, unix.EMFILE) || err == nil && uint64(next) >= limit.Cur-min(spare, limit.Cur/2) {
		return fmt.Errorf("the server is at its limit of %d open files: raise that with LimitNOFILE or ulimit -n", limit.Cur)
	}
	return nil
}
