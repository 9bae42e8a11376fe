package attach

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestInGuest(t *testing.T) {
	t.Setenv("LAB_CPUS", "2") // For two queues.
	guest.Run(t, guest.Options{MemoryMiB: 384, Timeout: 10 * time.Minute}, "./test/attach", "^TestGuest")
}

func TestInSmallGuest(t *testing.T) {
	guest.Run(t, guest.Options{MemoryMiB: 256, Timeout: 10 * time.Minute}, "./test/attach", "^TestSmallGuest")
}

func ublkMachine(t *testing.T) *machine {
	guest.Inside(t)
	rig.Run(t, "modprobe", "-a", "ublk_drv", "ext4")
	return newMachine(t, "ublk")
}

func TestGuestFilesystem(t *testing.T)   { filesystemOutlivesTheTarget(ublkMachine(t)) }
func TestGuestGeometry(t *testing.T)     { deviceIsLikeItsDisk(ublkMachine(t)) }
func TestGuestForcedDetach(t *testing.T) { forceEndsAStuckDevice(ublkMachine(t)) }

func TestGuestLIO(t *testing.T) {
	const name = "iqn.2026-01.test.lab:lio"
	m := ublkMachine(t)
	image := rig.File(t, 16*mib)
	guest.Peers(t, `lio_target "$1" "$2" 3262`, name, image)
	worksWith(m, fmt.Sprintf("iser://%s:3262/%s/0", os.Getenv("LAB_IP"), name), image)
}

func TestGuestOrphan(t *testing.T) {
	m := ublkMachine(t)
	s := serve(t, 8*mib)
	device := m.run("attach", "--queues", "2", "--depth", "2", "--name", "disk", s.url)
	rig.Check(t, os.Truncate(s.image, 9*mib))
	s.Signal(syscall.SIGHUP)
	var e entry
	rig.Eventually(t, "the device grows, or list says how", func() bool {
		e = m.only()
		return e.Size == 9*mib || strings.Contains(e.Advice, "attach again")
	})
	if e.Frontend != "ublk" || e.Queues != 2 || e.Paths[0].ISID == e.Paths[1].ISID {
		t.Errorf("got %+v", e)
	}

	m.run("reservation", "register", "--key", "a1", device)
	m.refuses("--queues 1", "reservation", "reserve", "--key", "a1", "--type", "write-exclusive", device)
	if status := m.run("reservation", "status", device); strings.Count(status, "0xa1") != 2 {
		t.Errorf("two queues have registered as\n%s", status)
	}

	// The server dies holding every tag of a queue.
	s.Signal(syscall.SIGSTOP)
	data, result := rig.Random(1, 4*mib), make(chan error, 1)
	go func() { result <- writeAt(device, data, 0) }()
	rig.Eventually(t, "I/O waits", func() bool { return attribute(t, device, "inflight", 1) >= 2 })
	m.kill()
	s.Signal(syscall.SIGCONT)
	m.refuses("another disk", "attach", "--name", "disk", serveOn(t, "iscsi", rig.FreeAddress(t), rig.File(t, 9*mib)).url)
	m.attach(s.url)
	rig.Check(t, <-result)
	rig.Same(t, "the image", stored(t, s.image, len(data), 0), data)

	m.kill()
	m.run("detach", device)
	if left, _ := filepath.Glob("/dev/ublk[bc]*"); len(left) != 0 {
		t.Errorf("left behind: %q", left)
	}
}

const pressureBlock = mib

// checker is a disk larger than the guest's memory. It keeps nothing, and counts the pages that
// arrive as fio wrote them: filled with the offset of their block.
type checker struct {
	backend.Backend
	arrived []atomic.Bool
}

func (c checker) WriteAt(p []byte, off int64) (int, error) {
	for i := 0; i < len(p); i += 4096 {
		page := uint64(off) + uint64(i)
		c.arrived[page/4096].Store(binary.LittleEndian.Uint64(p[i:]) == page&^(pressureBlock-1))
	}
	return len(p), nil
}

func TestSmallGuestMemoryPressure(t *testing.T) {
	m := ublkMachine(t)
	size := 3 * int64(field(t, "/proc/meminfo", "MemTotal:")>>10) * mib
	disk := checker{backend.NewNull(size), make([]atomic.Bool, size/4096)}
	s := rig.Serve(t, target.Config{Targets: []target.Target{{Name: rig.TargetName, Disks: []target.Disk{{Backend: disk}}}}})
	device := m.attach(s.URL("iscsi", 0))
	pid := m.only().PID
	isGuarded(t, pid)
	fio := rig.Command(t, "fio", "--name=pressure", "--thread", "--filename="+device, "--rw=write", fmt.Sprint("--bs=", pressureBlock),
		"--end_fsync=1", "--verify=pattern", "--verify_pattern=%o", "--do_verify=0", "--verify_state_save=0")
	if output, err := fio.CombinedOutput(); err != nil {
		t.Fatalf("fio: %v\n%s", err, output)
	}
	for page := range disk.arrived {
		if !disk.arrived[page].Load() {
			t.Fatalf("page %d is missing or wrong", page)
		}
	}
	if kib := field(t, fmt.Sprintf("/proc/%d/status", pid), "VmHWM:"); kib > 64<<10 {
		t.Errorf("the server had %d KiB resident", kib)
	}
	m.run("detach", device)
}

func isGuarded(t *testing.T, pid int) {
	const memallocNoIO = 0x80000 // A flag of a task, in the ninth field of its stat.
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid))
	for _, path := range threads {
		var flags int
		if text, err := os.ReadFile(path); err == nil {
			if _, _ = fmt.Sscan(strings.Fields(string(text))[8], &flags); flags&memallocNoIO == 0 {
				t.Errorf("a thread may wait for write-back: %s", text)
			}
		}
	}
	if len(threads) == 0 || field(t, fmt.Sprintf("/proc/%d/status", pid), "VmLck:") == 0 {
		t.Error("the server's memory is not locked")
	}
}

func field(t *testing.T, path, name string) (value int) {
	text, err := os.ReadFile(path)
	rig.Check(t, err)
	_, after, _ := strings.Cut(string(text), name)
	_, err = fmt.Sscan(after, &value)
	rig.Check(t, err)
	return value
}
