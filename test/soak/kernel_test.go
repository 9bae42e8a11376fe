package soak

import (
	"os"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// longestStall is above the initiators' timeouts, so that some stalls end in aborts and new logins.
const longestStall = 2560 * time.Millisecond

// kernel is where the soak keeps its files. With root on the host, that can stall: an XFS for the
// target in this process, and a FUSE server for the other. Both are backed by memory.
type kernel struct {
	filesystem *rig.Filesystem
	fileServer *rig.FileServer
	dir        string

	frozen, stopped chan struct{} // Each has a token while its stall lasts.
}

func newKernel(t *testing.T, canStall bool, size int64) *kernel {
	k := &kernel{frozen: make(chan struct{}, 1), stopped: make(chan struct{}, 1)}
	if canStall && !guest.Here() && (os.Geteuid() == 0 || *duration > 0) {
		k.filesystem, k.fileServer = rig.NewFilesystem(t, "xfs"), rig.NewFileServer(t, size)
		k.dir = k.filesystem.Dir
	} else {
		k.dir = t.TempDir() // Not every tmpfs allows direct I/O.
	}
	return k
}

// stallFor begins a stall, unless the last is still on. It ends by itself, while later faults strike.
func (w *world) stallFor(token chan struct{}, begin func() (end func())) {
	length := longestStall >> w.random.IntN(8)
	select {
	case token <- struct{}{}:
		end := begin()
		time.AfterFunc(length, func() {
			end()
			<-token
		})
	default:
	}
}

func (w *world) freeze() {
	if k := w.kernel; k.filesystem != nil {
		w.stallFor(k.frozen, k.filesystem.Freeze)
	}
}

func (w *world) stopFileServer() {
	if k := w.kernel; k.fileServer != nil {
		w.stallFor(k.stopped, k.fileServer.Stop)
	}
}

// settle waits for the stalls to end, and allows no more.
func (k *kernel) settle() {
	k.frozen <- struct{}{}
	k.stopped <- struct{}{}
}
