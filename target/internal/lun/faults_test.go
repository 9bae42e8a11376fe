package lun

import (
	"fmt"
	"io"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

func TestBackendErrors(t *testing.T) {
	for cause, want := range map[error][2]string{
		syscall.EIO:    {"3/1100", "3/0c00"},
		io.EOF:         {"3/1100", "3/0c00"},
		syscall.ENOSPC: {"7/2707", "7/2707"},
		syscall.EDQUOT: {"7/2707", "7/2707"},
		syscall.EROFS:  {"7/2700", "7/2700"},
	} {
		h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, hookedBackend{newMemory(t), func(string, int64) error {
			return fmt.Errorf("wrapped: %w", cause)
		}})}))
		if c := h.want(want[0], scsi.Read(0, 1), nil); c.Length != 0 {
			t.Errorf("a failed read produced %d bytes", c.Length)
		}
		h.want(want[0], scsi.CompareAndWrite(0, 1), filled(0, 1))
		h.writes(want[1])
		h.want(want[1], scsi.WriteSame16(0, 1, false), filled(0))
		h.want("4/3e03", cdb("1d 04"), nil)
	}
}

// short moves too little, and breaks its contract by giving no error.
type short struct{ backend.Backend }

func (short) ReadAt(p []byte, _ int64) (int, error)  { return len(p) - 1, nil }
func (short) WriteAt(p []byte, _ int64) (int, error) { return len(p) - 1, nil }

func TestShortTransfersFail(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, short{newMemory(t)})}))
	h.want("3/1100", scsi.Read(0, 1), nil)
	h.writes("3/0c00")
}

func TestFailedFlushIsRemembered(t *testing.T) {
	var syncs atomic.Int32
	d := newDisk(t, Config{Queue: queueOf(t, hookedBackend{newMemory(t), func(call string, _ int64) error {
		if call == "sync" && syncs.Add(1) == 1 {
			return syscall.EIO
		}
		return nil
	}})})
	h := connect(t, "a", d)
	h.want("3/0c00", scsi.SynchronizeCache(), nil)
	h.want("3/0c00", scsi.SynchronizeCache(), nil)
	h.want("3/0c00", scsi.Write(0, 1, true), filled(1))
	h.holds(1, 0)
	if d.queue.Flush() == nil {
		t.Error("Close hides the failure")
	}
}

func TestDurableCommandsSync(t *testing.T) {
	var dirty atomic.Bool
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, hookedBackend{newMemory(t), func(call string, _ int64) error {
		if call != "read" {
			dirty.Store(call == "write")
		}
		return nil
	}})}))
	expect := func(wantDirty bool, cdb scsi.CDB, out []byte) {
		t.Helper()
		h.want(good, cdb, out)
		if dirty.Load() != wantDirty {
			t.Errorf("% x leaves the cache dirty: %v", cdb, dirty.Load())
		}
	}
	expect(true, scsi.Write(0, 1, false), filled(1))
	expect(false, scsi.SynchronizeCache(), nil)
	expect(false, scsi.Write(0, 1, true), filled(1))
	expect(false, cdb("2e 00 00000000 00 0001"), filled(1))
	expect(false, cdb("89 08 %016x 00000001", 0), filled(1, 2))
	expect(true, scsi.WriteSame16(0, 1, false), filled(1))
	h.flip(good, scsi.ModeCaching, 2, 0x04)
	expect(false, scsi.TestUnitReady(), nil)
	expect(false, scsi.Write(0, 1, false), filled(1))
	expect(false, scsi.WriteSame16(0, 1, false), filled(1))
}

// A flush cannot use the sync that is running, which may have missed its writes,
// but all that arrive meanwhile share the next.
func TestConcurrentFlushesShareASync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, s := stalledDisk(t, "sync")
		defer s.end()
		h := connect(t, "a", d)
		flushes := []*Command{h.send(scsi.SynchronizeCache(), nil)}
		s.await(1)
		for range 20 {
			flushes = append(flushes, h.send(scsi.SynchronizeCache(), nil))
		}
		synctest.Wait()
		s.end()
		for _, c := range flushes {
			h.ends(c, good)
		}
		if more := len(s.arrivals); more != 1 {
			t.Errorf("20 flushes took %d syncs", more)
		}
	})
}

func newFile(t testing.TB) *backend.File {
	f, err := backend.OpenFile(filepath.Join(t.TempDir(), "disk"), backend.FileOptions{CreateSize: diskSize})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

func TestFileDisk(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, newFile(t))}))
	h.replies(scsi.ReadCapacity16(14), "000000000001ffff 00000200 00 03")
	h.want(good, scsi.Write(0, 3, true), filled(1, 2, 3))
	h.want(good, scsi.WriteSame16(1, 1, false), filled(0))
	h.holds(0, 1, 0, 3)
}
