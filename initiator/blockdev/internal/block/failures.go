package block

import (
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
)

// Failures counts a device's failed requests, and keeps the latest error. It is safe for concurrent use.
type Failures struct {
	count atomic.Int64
	last  atomic.Pointer[error]
}

// Record notes a failure, and returns the error that a SCSI disk would give the kernel for it.
func (f *Failures) Record(err error) unix.Errno {
	f.last.Store(&err)
	f.count.Add(1)
	switch {
	case errors.Is(err, initiator.ErrReservationConflict):
		return unix.EBADE
	case errors.Is(err, initiator.ErrNoSpace):
		return unix.ENOSPC
	}
	return unix.EIO
}

// Count returns how many requests have failed.
func (f *Failures) Count() int64 { return f.count.Load() }

// Last returns the cause of the latest failure, or nil.
func (f *Failures) Last() error {
	if last := f.last.Load(); last != nil {
		return *last
	}
	return nil
}
