package faults

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

var (
	readError  = scsi.Sense{Key: scsi.KeyMediumError, Code: scsi.CodeUnrecoveredReadError}
	writeError = scsi.Sense{Key: scsi.KeyMediumError, Code: scsi.CodeWriteError}
	noSpace    = scsi.Sense{Key: scsi.KeyDataProtect, Code: scsi.CodeSpaceAllocationFailed}
	protected  = scsi.Sense{Key: scsi.KeyDataProtect, Code: scsi.CodeWriteProtected}
)

func wantSense(t *testing.T, what string, err error, want scsi.Sense) {
	t.Helper()
	if got, ok := errors.AsType[*initiator.SCSIError](err); !ok || got.Key != want.Key || got.Code != want.Code {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

// fault is how one kind of call fails. Without an error, it moves half of its bytes.
type fault struct {
	call string
	err  error
}

type faulty struct {
	backend.Backend
	fault atomic.Pointer[fault]
}

func (f *faulty) transfer(call string, move func([]byte, int64) (int, error), p []byte, off int64) (int, error) {
	if now := f.fault.Load(); now != nil && now.call == call {
		n, _ := move(p[:len(p)/2], off)
		return n, now.err
	}
	return move(p, off)
}

func (f *faulty) ReadAt(p []byte, off int64) (int, error) {
	return f.transfer("read", f.Backend.ReadAt, p, off)
}

func (f *faulty) WriteAt(p []byte, off int64) (int, error) {
	return f.transfer("write", f.Backend.WriteAt, p, off)
}

func (f *faulty) Sync() error {
	if now := f.fault.Load(); now != nil && now.call == "sync" {
		return now.err
	}
	return nil
}

// besideHealthy serves a disk as LUN 0. While the test runs, LUN 1 carries a verified load, and
// neither session may be lost.
func besideHealthy(t *testing.T, scheme string, b backend.Backend, test func(q *initiator.Queue, data []byte)) {
	s := rig.Serve(t, rig.Disks(b, rig.Memory(t, loadSize)))
	patient := initiator.Options{PingInterval: rig.Timeout}
	q, other := open(t, s.URL(scheme, 0), patient), open(t, s.URL(scheme, 1), patient)
	load := start(t, other, verified.New(1, 0, depth))
	test(q, q.Memory()[:256<<10])
	load.progress()
	load.stop()
	if n := q.Stats().Reconnects + other.Stats().Reconnects; n != 0 {
		t.Errorf("%d sessions were lost", n)
	}
	if !strings.Contains(s.Log.String(), "storage failed") {
		t.Error("the target logged no failure")
	}
	rig.Check(t, errors.Join(q.Close(), other.Close()))
	awaitIdle(t, s)
	s.Close()
}

func TestFailedIOGivesItsSense(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		disk := &faulty{Backend: rig.Memory(t, loadSize)}
		besideHealthy(t, scheme, disk, func(q *initiator.Queue, data []byte) {
			read, write := initiator.Request{Op: initiator.OpRead, Data: data}, initiator.Request{Op: initiator.OpWrite, Data: data}
			zero := initiator.Request{Op: initiator.OpWriteZeroes, Length: 4096}
			for name, c := range map[string]struct {
				fault
				request initiator.Request
				want    scsi.Sense
			}{
				"read, EIO":       {fault{"read", syscall.EIO}, read, readError},
				"read, EOF":       {fault{"read", io.EOF}, read, readError},
				"read, short":     {fault{"read", nil}, read, readError},
				"write, EIO":      {fault{"write", syscall.EIO}, write, writeError},
				"write, short":    {fault{"write", nil}, write, writeError},
				"write, ENOSPC":   {fault{"write", syscall.ENOSPC}, write, noSpace},
				"write, EDQUOT":   {fault{"write", syscall.EDQUOT}, write, noSpace},
				"write, EROFS":    {fault{"write", syscall.EROFS}, write, protected},
				"zeroing, EIO":    {fault{"write", syscall.EIO}, zero, writeError},
				"zeroing, ENOSPC": {fault{"write", syscall.ENOSPC}, zero, noSpace},
			} {
				disk.fault.Store(&c.fault)
				wantSense(t, name, do(t, q, c.request), c.want)
				disk.fault.Store(nil)
				rig.Check(t, do(t, q, c.request))
			}
		})
	})
}

func TestFailedFlushIsNeverForgotten(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		disk := &faulty{Backend: rig.Memory(t, loadSize)}
		besideHealthy(t, scheme, disk, func(q *initiator.Queue, data []byte) {
			flush := initiator.Request{Op: initiator.OpFlush}
			rig.Check(t, do(t, q, flush))
			disk.fault.Store(&fault{"sync", syscall.EIO})
			wantSense(t, "the flush", do(t, q, flush), writeError)
			disk.fault.Store(nil)
			wantSense(t, "the next flush", do(t, q, flush), writeError)
			wantSense(t, "a write with FUA", do(t, q, initiator.Request{Op: initiator.OpWrite, Data: data, FUA: true}), writeError)
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpRead, Data: data}))
		})
	})
}

func openFile(t *testing.T, path string, options backend.FileOptions) *backend.File {
	file, err := backend.OpenFile(path, options)
	rig.Check(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

// What was cut off must not come back as zeros, as it would after a write past the new end.
func TestFileTruncatedUnderneath(t *testing.T) {
	t.Run("cached", func(t *testing.T) { truncate(t, backend.FileOptions{}) })
	t.Run("direct", func(t *testing.T) { truncate(t, backend.FileOptions{Direct: true}) })
}

func truncate(t *testing.T, options backend.FileOptions) {
	eachTransport(t, func(t *testing.T, scheme string) {
		content := rig.Random(1, loadSize)
		path := rig.File(t, loadSize, content...)
		besideHealthy(t, scheme, openFile(t, path, options), func(q *initiator.Queue, data []byte) {
			const end = 1<<20 + 100
			rig.Check(t, os.Truncate(path, end))
			for _, offset := range []int64{2 << 20, 1<<20 - 4096} {
				wantSense(t, "a write", do(t, q, initiator.Request{Op: initiator.OpWrite, Offset: offset, Data: data}), writeError)
				wantSense(t, "a discard", do(t, q, initiator.Request{Op: initiator.OpDiscard, Offset: offset, Length: 8192}), writeError)
				wantSense(t, "a read", do(t, q, initiator.Request{Op: initiator.OpRead, Offset: offset, Data: data}), readError)
			}
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpRead, Data: data}))
			rig.Same(t, "what is left", data, content[:len(data)])
		})
	})
}

func TestFullFilesystem(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		dir := t.TempDir()
		if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"); err != nil {
			guest.Missing(t, "cannot mount a small tmpfs: "+err.Error())
		}
		t.Cleanup(func() { rig.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
		file := openFile(t, filepath.Join(dir, "disk"), backend.FileOptions{CreateSize: loadSize})
		besideHealthy(t, scheme, file, func(q *initiator.Queue, data []byte) {
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpWrite, Data: q.Memory()[:900<<10]}))
			write := initiator.Request{Op: initiator.OpWrite, Offset: 1 << 20, Data: data}
			wantSense(t, "a write that does not fit", do(t, q, write), noSpace)
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpDiscard, Length: 512 << 10}))
			rig.Check(t, do(t, q, write))
		})
	})
}
