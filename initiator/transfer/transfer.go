// Package transfer copies between remote disks, files, block devices and streams.
//
// A copy keeps [initiator.Options.Depth] commands in flight. It reads no holes, neither those of a
// file nor those of a disk that promises zeros in them, and it makes holes of zeros where it can.
// Between two disks of one target it has the target move the data.
//
// It takes QEMU's locks on files and block devices, so it refuses to write one that iser-target or
// QEMU has open, and logs a warning if it reads one that they may be writing.
package transfer

import (
	"context"
	"errors"
	"os"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/imagelock"
)

// Errors that callers tell apart with [errors.Is], besides those of package initiator.
var (
	// ErrTooLong means that the copy does not fit in the destination.
	ErrTooLong = errors.New("the source is larger than the destination")
	// ErrMismatch means that the destination did not read back as the source.
	ErrMismatch = errors.New("verify failed")
	// ErrInUse means that another program has locked a file or a block device.
	ErrInUse = imagelock.ErrInUse
)

// OptionError is a field of [Options] that does not suit the source or the destination.
type OptionError struct {
	// Option is the field's name.
	Option string
	// Problem is the rest of a sentence that begins with that name.
	Problem string
}

// Error implements error.
func (e *OptionError) Error() string { return e.Option + " " + e.Problem }

// End is the source or the destination of a copy.
type End struct {
	url  string
	name string // The path, unless there is a file.
	file *os.File
}

// Disk is the remote disk at a URL. Its bytes outside the copy keep their content, even within a block.
func Disk(url string) End { return End{url: url} }

// Path is a file, a device or a named pipe. As a destination, a regular file is written under
// another name, and replaces the old one only when the copy has succeeded.
func Path(path string) End { return End{name: path} }

// Stream is a file that is already open, such as standard input. The copy starts at its current
// offset and leaves it open. Errors call it by the given name. If the copy fails, a read or write
// that waits on a pipe may outlast [Copy].
func Stream(file *os.File, name string) End { return End{name: name, file: file} }

// Options configure a copy. The zero value copies the whole source.
type Options struct {
	// Initiator configures the sessions. Between two disks, only the destination gets the ISID.
	Initiator initiator.Options
	// Offset is the byte at which the copy starts on the remote disk, or on both.
	Offset int64
	// Length is how many bytes to copy. If it is nil, the copy runs to the end of the source.
	Length *int64
	// Verify reads the destination back after the flush, and compares it with the source.
	Verify bool
	// WriteZeros writes holes and zeros as data and shares no blocks, so that the destination is
	// fully allocated.
	WriteZeros bool
	// Progress is called on the caller's goroutine a few times a second, and when a phase ends.
	Progress func(Progress)
}

// Phase is a pass over the bytes of a copy.
type Phase string

// The phases, in their order.
const (
	Copying   Phase = "copying"
	Verifying Phase = "verifying"
)

// Progress is how far a phase has come, in bytes. Holes count like data.
type Progress struct {
	Phase Phase
	// Total is negative while the source is a stream of unknown length.
	Done, Total int64
}

// Copy copies from one end to the other. When it succeeds the data is durable, unless it went to a
// pipe or a [Stream]. Whatever can be known to fail is refused before anything is written.
func Copy(ctx context.Context, from, to End, options Options) error {
	c := &copier{Options: options}
	defer c.close()
	if err := c.open(ctx, from, to); err != nil {
		return err
	}
	return c.run(ctx)
}
