package attach

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestInSmallGuest(t *testing.T) {
	guest.Run(t, guest.Options{MemoryMiB: 256, Timeout: 10 * time.Minute}, "./test/attach", "^TestSmallGuest")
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
	for _, frontend := range []string{"ublk", "loop"} {
		t.Run(frontend, func(t *testing.T) { takesThriceTheMemory(guestMachine(t, frontend)) })
	}
}

func takesThriceTheMemory(m *machine) {
	t := m.t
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
			_, _ = fmt.Sscan(strings.Fields(string(text))[8], &flags)
			if flags&memallocNoIO == 0 {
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
