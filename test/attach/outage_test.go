package attach

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// The first path falls silent twice. The second time its proxy keeps a write, and delivers it after a newer one.
func TestSilentPath(t *testing.T) {
	const offset = 12 * mib
	m := loopMachine(t)
	s := serveOn(t, "iscsi", rig.FreeAddress(t), rig.File(t, 16*mib))
	first := rig.NewProxy(t, s.address)
	device := m.attach(urlOf("iscsi", first.Address), urlOf("iser+tcp", s.address))
	writes := startLoad(t, device, device)

	first.BlackHole()
	writes.progresses()
	if paths := m.only().Paths; paths[0].State == "active" || paths[1].State != "active" {
		t.Errorf("with the first path silent, the paths are %+v", paths)
	}
	failsBack := func() {
		first.Release()
		before := first.Bytes(rig.ToTarget)
		rig.Eventually(t, "the first path carries the load again", func() bool { return first.Bytes(rig.ToTarget) > before+4*mib })
	}
	failsBack()

	// With the load paused, the next write is sure to be the one that the path keeps.
	writes.fio.Signal(syscall.SIGSTOP)
	rig.Eventually(t, "the load pauses", func() bool { return attribute(t, device, "stat", 8) == 0 })
	first.BlackHole()
	older, newer, before := rig.Random(1, 4096), rig.Random(2, 4096), first.Bytes(rig.ToTarget)
	rig.Check(t, writeAt(device, older, offset))
	if held := first.Bytes(rig.ToTarget) - before; held < len(older) {
		t.Fatalf("the silent path holds only %d bytes", held)
	}
	writes.fio.Signal(syscall.SIGCONT)
	rig.Check(t, writeAt(device, newer, offset))
	failsBack()
	writes.finish()
	rig.Same(t, "the block after the held write's release", stored(t, s.image, len(newer), offset), newer)
}

// Field report: a slow upgrade of the target leaves the filesystem read-only.
func TestOutagePastTheLimit(t *testing.T) {
	hasty, patient := loopMachine(t), newMachine(t, "loop")
	s := serve(t, 8*mib)
	failing := hasty.attach("--fail-after", "1s", "--name", unique("hasty"), s.url)
	waiting := patient.attach("--fail-after", "never", "--name", unique("patient"), s.url)
	s.Kill()
	result := make(chan error, 1)
	go func() { result <- writeAt(waiting, rig.Random(1, 4096), 0) }()
	if err := writeAt(failing, rig.Random(2, 4096), 4096); !errors.Is(err, syscall.EIO) {
		t.Errorf("past the limit a write gave %v", err)
	}
	s.Restart()
	rig.Check(t, <-result)
	rig.Same(t, "the write that waited", stored(t, s.image, 4096, 0), rig.Random(1, 4096))
	rig.Eventually(t, "the other device works again", func() bool { return writeAt(failing, rig.Random(2, 4096), 4096) == nil })
}

func TestAnotherDiskAtTheSameURL(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 8*mib)
	device := m.attach("--fail-after", "3s", s.url)
	s.Kill()
	other := serveOn(t, "iser+tcp", s.address, rig.File(t, 8*mib))
	if err := writeAt(device, rig.Random(1, 4096), 0); err == nil || allocated(t, other.image) != 0 {
		t.Errorf("the write gave %v, and the other disk has %d bytes", err, allocated(t, other.image))
	}
}

// Field report: a stuck target blocks the logout.
func TestForcedDetach(t *testing.T) { forceEndsAStuckDevice(loopMachine(t)) }

func forceEndsAStuckDevice(m *machine) {
	t := m.t
	s := serve(t, 32*mib)
	device := m.attach("--fail-after", "never", s.url)
	dir, unmount := mountNew(t, device)
	file, err := os.Create(filepath.Join(dir, "file"))
	rig.Check(t, err)
	_, err = file.Write(rig.Random(1, mib))
	rig.Check(t, err)
	rig.Freeze(t, s.PID())
	result := make(chan error, 1)
	go func() { result <- errors.Join(file.Sync(), file.Close()) }()

	m.run("detach", "--force", device)
	if err := <-result; err == nil {
		t.Error("a sync succeeded without a target")
	}
	unmount()
	rig.Eventually(t, "the device has gone", func() bool { return len(m.list()) == 0 })
}

func TestForcedDetachWritesWhatItCan(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 32*mib)
	device := m.attach(s.url)
	dir, unmount := mountNew(t, device)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "blob"), rig.Random(1, mib), 0o600))
	m.run("detach", "--force", device)
	unmount()
	rig.Run(t, "e2fsck", "-y", "-E", "journal_only", s.image)
	rig.Same(t, "the file in the image", []byte(rig.Run(t, "debugfs", "-R", "cat blob", s.image)), rig.Random(1, mib))
}

func TestForcedDetachOfAFrozenServer(t *testing.T) {
	m := loopMachine(t)
	device := m.attach(serve(t, 8*mib).url)
	rig.Freeze(t, m.only().PID)
	m.run("detach", "--force", device)
	m.isEmpty()
}
