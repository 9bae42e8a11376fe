package blockdev

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
	"github.com/goiser/goiser/initiator/blockdev/internal/loop"
	"github.com/goiser/goiser/initiator/blockdev/internal/ublk"
	"github.com/goiser/goiser/internal/arena"
)

// Frontend is the kernel's driver that a device uses.
type Frontend string

// The front ends.
const (
	// Ublk has several queues, and its devices outlive their server.
	Ublk Frontend = "ublk"
	// Loop is a FUSE file under a loop device, for kernels and containers without ublk.
	Loop Frontend = "loop"
)

// Check says why this process cannot use the front end, if so, with the remedy. The empty Frontend
// stands for any.
func (f Frontend) Check() error {
	if !privileged() {
		return errors.New("block devices need the privilege CAP_SYS_ADMIN; run as root, and in a container add that capability")
	}
	var err error
	switch f {
	case Ublk:
		err = ublk.Check()
	case Loop:
		err = loop.Check()
	case "":
		if noUblk, noLoop := Ublk.Check(), Loop.Check(); noUblk != nil && noLoop != nil {
			return fmt.Errorf("%w; %w", noUblk, noLoop)
		}
	default:
		return fmt.Errorf("unknown front end %q; use %s or %s", string(f), Ublk, Loop)
	}
	if err != nil {
		return fmt.Errorf("cannot use %s: %w", f, err)
	}
	return nil
}

// privileged reports whether the process has CAP_SYS_ADMIN, or cannot tell.
func privileged() bool {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return err != nil || capabilities[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}

// server is a front end that is serving a device.
type server interface {
	Path() string
	Done() <-chan struct{}
	Grow(size int64) error
	Failures() *block.Failures
	Stop() error
	Close() error
}

// MaxQueues is the most queues that a device may have.
const MaxQueues = 16

const (
	defaultDepth     = 128 // This is for all queues together.
	maxDefaultQueues = 4
	// Each request in flight has a buffer of its own. They share bufferBudget if they can.
	bufferBudget         = 32 << 20
	minBuffer, maxBuffer = 32 << 10, 512 << 10
)

// layoutFor chooses the size of the buffers, and the number of queues and their depth where those are zero.
// The process has cpus processors, and may lock lockable bytes.
func layoutFor(frontend Frontend, queues, depth, cpus, lockable, pageSize int) block.QueueLayout {
	if queues == 0 {
		queues = min(max(cpus/2, 1), maxDefaultQueues)
	}
	queues = min(queues, cpus)
	if frontend == Loop {
		queues = 1
	}
	// ublk rounds a buffer down to whole pages. Where they are large, fewer buffers take the same memory.
	smallest, budget := max(minBuffer, pageSize), min(bufferBudget, lockable/2)
	if depth == 0 {
		depth = max(defaultDepth/queues, 32)
		if queues*depth*smallest > budget {
			depth = depth * minBuffer / smallest
		}
	}
	share := max(min(budget/(queues*depth), maxBuffer), smallest)
	return block.QueueLayout{Queues: queues, Depth: depth, BufferSize: 1 << (bits.Len(uint(share)) - 1)}
}

func (o Options) layout(frontend Frontend) block.QueueLayout {
	return layoutFor(frontend, o.Queues, o.Initiator.Depth, runtime.NumCPU(), arena.LockLimit(), os.Getpagesize())
}
