// Package async lets a session run reads and writes on storage that has threads of its own, with no
// goroutine waiting for each. Their outcomes come back through a pipe, which the session sleeps on.
package async

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Backend is a backend that can start a transfer without blocking. Its writes end durable.
type Backend interface {
	// Start returns nil if the transfer must go through ReadAt or WriteAt. Otherwise one Outcome
	// will be written to its pipe, and the caller must then call end.
	Start(Transfer) (end End)
}

// End reports whether a transfer of length bytes has succeeded. If not, it may be done again.
type End func(result, length int) bool

// Transfer is a read or a write.
type Transfer struct {
	Write  bool
	Data   []byte // Mapped memory, lent until the outcome.
	Offset int64
	Pipe   int
	Tag    uint32
}

// Outcome is what one write to the pipe holds.
type Outcome struct {
	Tag    uint32
	Result int32
}

// MaxTransfers is how many outcomes fit in the smallest pipe, so that their writers never wait.
const MaxTransfers = 4096 / int(unsafe.Sizeof(Outcome{}))

// Pipe carries outcomes to one owner.
type Pipe struct {
	// Reader is readable while there are outcomes. Writer is for Transfer.
	Reader, Writer int

	outcomes [MaxTransfers]Outcome // All at once: a page that is partly read gains no room.
}

// NewPipe returns an empty pipe.
func NewPipe() (*Pipe, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	return &Pipe{Reader: ends[0], Writer: ends[1]}, nil
}

// Take returns the outcomes that there are, which are valid until the next call.
func (p *Pipe) Take() []Outcome {
	n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(p.Reader), uintptr(unsafe.Pointer(&p.outcomes)), unsafe.Sizeof(p.outcomes))
	if errno != 0 {
		return nil
	}
	return p.outcomes[:n/unsafe.Sizeof(Outcome{})]
}

// Close frees the pipe, once every outcome has been taken.
func (p *Pipe) Close() {
	_ = unix.Close(p.Reader)
	_ = unix.Close(p.Writer)
}
