package attach

import (
	"encoding/binary"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

func TestFilesystem(t *testing.T) { filesystemOutlivesTheTarget(loopMachine(t)) }

func filesystemOutlivesTheTarget(m *machine) {
	t := m.t
	s := serve(t, 64*mib)
	device := m.attach(s.url)
	dir, unmount := mountNew(t, device)
	blob := rig.Random(1, 3*mib)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "blob"), blob, 0o600))
	m.refuses("mounted", "detach", device)

	writes := startLoad(t, device, filepath.Join(dir, "load"))
	s.Kill()
	writes.waits()
	if again := m.attach(s.url); again != device {
		t.Errorf("attaching during the outage gave %s, not %s", again, device)
	}
	s.Restart()
	writes.progresses()
	if m.frontend == "ublk" {
		if orphan := m.kill(); orphan.Device != device {
			t.Errorf("the orphan is %+v", orphan)
		}
		if resumed := m.attach(s.url); resumed != device {
			t.Fatalf("resumed %s, not %s", resumed, device)
		}
	} else if path := m.only().Paths[0]; path.Reconnects == 0 || path.State != "active" || path.Transport != "iser+tcp" {
		t.Errorf("after the outage the path is %+v", path)
	}
	writes.finish()

	rig.Run(t, "sync", "-f", dir)
	before := allocated(t, s.image)
	rig.Check(t, os.Remove(filepath.Join(dir, "load")))
	rig.Run(t, "sync", "-f", dir)
	rig.Run(t, "fstrim", dir)
	if after := allocated(t, s.image); after > before-mib {
		t.Errorf("fstrim took the image from %d bytes to %d", before, after)
	}
	unmount()
	m.run("detach", device)
	m.isEmpty()
	rig.Run(t, "e2fsck", "-fn", s.image)
	rig.Same(t, "the file in the image", []byte(rig.Run(t, "debugfs", "-R", "cat blob", s.image)), blob)
}

func TestGeometry(t *testing.T) { deviceIsLikeItsDisk(loopMachine(t)) }

func deviceIsLikeItsDisk(m *machine) {
	const block, start, length = 4096, mib, 4 * mib
	t := m.t
	s := serve(t, 32*mib, "--block-size", strconv.Itoa(block))
	device := m.attach(s.url)
	if size, blocks := attribute(t, device, "size", 0)*512, attribute(t, device, "queue/logical_block_size", 0); size != 32*mib || blocks != block {
		t.Errorf("the device has %d bytes in blocks of %d", size, blocks)
	}
	roundTrip(t, device, s.image, 3*mib+block, 8*mib+block)
	full := allocated(t, s.image)
	rig.Run(t, "blkdiscard", "--zeroout", "--offset=9M", "--length=1M", device)
	rig.Same(t, "what was zeroed", readAt(t, device, mib, 9*mib), make([]byte, mib))
	if now := allocated(t, s.image); now < full {
		t.Errorf("zeroing freed %d bytes", full-now)
	}
	rig.Run(t, "blkdiscard", "--offset=10M", "--length=1M", device)
	if now := allocated(t, s.image); now > full-mib/2 {
		t.Errorf("a discard took the image from %d bytes to %d", full, now)
	}

	table := make([]byte, block)
	table[446+4], table[510], table[511] = 0x83, 0x55, 0xAA
	binary.LittleEndian.PutUint32(table[446+8:], start/block)
	binary.LittleEndian.PutUint32(table[446+12:], length/block)
	rig.Check(t, writeAt(device, table, 0))
	m.run("detach", device)

	device = m.attach("--read-only", s.url)
	if writeAt(device, table, block) == nil || attribute(t, device, "ro", 0) != 1 {
		t.Error("a read-only device takes writes")
	}
	m.refuses("read-only", "attach", s.url)
	if _, err := os.Stat(device + "p1"); err != nil && m.frontend == "loop" {
		rig.Run(t, "partx", "--add", device) // This kernel reads no partition tables.
	}
	if size := attribute(t, device, filepath.Base(device)+"p1/size", 0) * 512; size != length {
		t.Errorf("the partition has %d bytes", size)
	}
	partition, err := os.Open(device + "p1")
	rig.Check(t, err)
	m.refuses("process "+strconv.Itoa(os.Getpid()), "detach", device)
	partition.Close()
	stacked := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", "--read-only", device+"p1"))
	result := m.try("detach", device)
	rig.Run(t, "losetup", "--detach", stacked)
	refused(t, result, stacked)
	m.run("detach", device)
}

// Field report: a LUN cannot be grown.
func TestGrowth(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 64*mib)
	device := m.attach(s.url)
	grow := func(size int64) {
		rig.Check(t, os.Truncate(s.image, size))
		s.Signal(syscall.SIGHUP)
		rig.Eventually(t, "the device grows", func() bool { return attribute(t, device, "size", 0)*512 == size })
		roundTrip(t, device, s.image, 4096, size-4096)
	}
	writes := startLoad(t, device, device)
	grow(128 * mib)
	writes.finish()
	grow(129 * mib) // While idle.
}

func TestTGT(t *testing.T) {
	m := loopMachine(t)
	image := rig.File(t, 32*mib)
	worksWith(m, rig.ServeTGT(t, image).URL, image)
}

func worksWith(m *machine, url, image string) {
	t := m.t
	device := m.attach(url)
	roundTrip(t, device, image, 2*mib+512, 512)
	rig.Run(t, "blkdiscard", "--zeroout", "--length=1M", device)
	rig.Same(t, "what was zeroed", stored(t, image, mib, 0), make([]byte, mib))
	dir, unmount := mountNew(t, device)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "blob"), rig.Random(2, mib), 0o600))
	unmount()
	m.run("detach", device)
	rig.Run(t, "e2fsck", "-fn", image)
	rig.Same(t, "the file in the image", []byte(rig.Run(t, "debugfs", "-R", "cat blob", image)), rig.Random(2, mib))
}

func TestMetrics(t *testing.T) {
	m := loopMachine(t)
	s, address := serve(t, 8*mib), rig.FreeAddress(t)
	device := m.attach("--metrics", address, "--name", "metrics"+strconv.Itoa(os.Getpid()), s.url)
	rig.Check(t, writeAt(device, make([]byte, 8192), 0))
	has := func(name, label, value string) bool {
		response, err := http.Get("http://" + address + "/metrics")
		rig.Check(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		rig.Check(t, err)
		for line := range strings.Lines(string(text)) {
			if strings.HasPrefix(line, name+"{") && strings.Contains(line, label) {
				return strings.HasSuffix(line, "} "+value+"\n")
			}
		}
		t.Fatalf("no %s in\n%s", name, text)
		return false
	}
	rig.Eventually(t, "the write is counted", func() bool { return has("iser_attach_bytes_total", `operation="write"`, "8192") })
	rig.Eventually(t, "the path is up", func() bool { return has("iser_attach_path_up", `transport="iser+tcp"`, "1") })
	s.Kill()
	rig.Eventually(t, "the path is down", func() bool { return has("iser_attach_path_up", s.url, "0") })
	s.Restart()
	rig.Eventually(t, "the login is counted", func() bool { return has("iser_attach_path_reconnects_total", s.url, "1") })
}
