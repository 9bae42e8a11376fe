//go:build rdma && cgo

package ibv

import (
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// readable lets a goroutine wait on Go's netpoller for a descriptor that a C library owns.
type readable struct {
	file *os.File // A duplicate.
	raw  syscall.RawConn
}

// watch makes fd non-blocking.
func watch(fd int) (*readable, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("watch for RDMA events: %w", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("watch for RDMA events: %w", err)
	}
	file := os.NewFile(uintptr(duplicate), "RDMA events")
	raw, _ := file.SyscallConn() // Fails only for a nil file.
	return &readable{file, raw}, nil
}

// until calls done now and whenever the descriptor turns readable, until it returns true. Calls
// never overlap. After close, until returns net.ErrClosed.
func (r *readable) until(done func() bool) error {
	if r.raw.Read(func(uintptr) bool { return done() }) != nil {
		return net.ErrClosed
	}
	return nil
}

// close returns once no call of done is running.
func (r *readable) close() {
	_ = r.file.Close()
}
