package attach

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const mib = 1 << 20

// machine is a client with a state directory of its own. Its devices end with the test.
type machine struct {
	t        *testing.T
	frontend string
	state    string
}

// entry is one of `list --json`.
type entry struct {
	Name, Device, Link, Frontend, State, Advice string
	PID, Queues                                 int
	Size                                        int64
	Paths                                       []struct {
		URL, Transport, ISID, State string
		Reconnects                  int
	}
}

func newMachine(t *testing.T, frontend string) *machine {
	t.Helper()
	if err := blockdev.Frontend(frontend).Check(); err != nil {
		guest.Missing(t, err.Error())
	}
	m := &machine{t: t, frontend: frontend, state: filepath.Join(t.TempDir(), "état à part")}
	t.Cleanup(func() {
		for _, e := range m.list() {
			m.run("detach", "--force", e.Name)
		}
		logs, _ := filepath.Glob(filepath.Join(m.state, "attach/*/log*"))
		for _, path := range logs {
			if log, _ := os.ReadFile(path); t.Failed() {
				t.Logf("%s:\n%s", path, log)
			}
		}
	})
	return m
}

// loopMachine is for a test on this machine, which runs beside the others.
func loopMachine(t *testing.T) *machine {
	t.Parallel()
	return newMachine(t, "loop")
}

func (m *machine) command(args ...string) *exec.Cmd {
	cmd := rig.Command(m.t, "iser-init", args...)
	cmd.Env = append(cmd.Env, "STATE_DIRECTORY="+m.state)
	return cmd
}

func (m *machine) try(args ...string) rig.Result { return rig.Try(m.t, m.command(args...)) }

func (m *machine) run(args ...string) string {
	m.t.Helper()
	result := m.try(args...)
	if result.Status != 0 {
		m.t.Fatalf("iser-init %q: %+v", args, result)
	}
	return strings.TrimSpace(result.Stdout)
}

func (m *machine) refuses(because string, args ...string) {
	m.t.Helper()
	refused(m.t, m.try(args...), because)
}

func refused(t *testing.T, result rig.Result, because string) {
	t.Helper()
	if result.Status == 0 || result.Stdout != "" || !strings.Contains(result.Stderr, because) || strings.Count(result.Stderr, "\n") != 1 {
		t.Fatalf("got %+v, want a refusal in one line with %q", result, because)
	}
}

func (m *machine) attach(args ...string) (device string) {
	m.t.Helper()
	return m.run(append([]string{"attach", "--frontend", m.frontend}, args...)...)
}

func (m *machine) list() (entries []entry) {
	m.t.Helper()
	rig.Check(m.t, json.Unmarshal([]byte(m.run("list", "--json")), &entries))
	return entries
}

// only returns the machine's one attachment.
func (m *machine) only() entry {
	m.t.Helper()
	entries := m.list()
	if len(entries) != 1 {
		m.t.Fatalf("want one attachment, got %+v", entries)
	}
	return entries[0]
}

func (m *machine) isEmpty() {
	m.t.Helper()
	if entries := m.list(); len(entries) != 0 {
		m.t.Fatalf("want no attachment, got %+v", entries)
	}
}

// kill kills the server of the one attachment, and returns the orphan.
func (m *machine) kill() (orphan entry) {
	m.t.Helper()
	pid := m.only().PID
	if pid <= 0 {
		m.t.Fatal("the attachment has no server")
	}
	rig.Check(m.t, syscall.Kill(pid, syscall.SIGKILL))
	rig.Eventually(m.t, "list shows the orphan", func() bool {
		orphan = m.only()
		return orphan.State == "orphan"
	})
	return orphan
}

// server is our target with one disk: iSER on the guest's RDMA device, or else on TCP.
type server struct {
	*rig.Process
	address, image, url string
}

func serve(t *testing.T, size int64, args ...string) *server {
	t.Helper()
	if os.Getenv("LAB_IP") == "" {
		return serveOn(t, "iser+tcp", rig.FreeAddress(t), rig.File(t, size), args...)
	}
	return serveOn(t, "iser", os.Getenv("LAB_IP")+":3261", rig.File(t, size), args...)
}

func serveOn(t *testing.T, scheme, address, image string, args ...string) *server {
	t.Helper()
	args = append([]string{"--listen", address, "--iqn", rig.TargetName, "--allow", "any", image}, args...)
	return &server{rig.ServeProcess(t, args...), address, image, urlOf(scheme, address)}
}

func urlOf(scheme, address string) string {
	return scheme + "://" + address + "/" + rig.TargetName + "/0"
}

// mountNew makes a filesystem and mounts it until the function is called, or the test ends.
func mountNew(t *testing.T, device string) (dir string, unmount func()) {
	t.Helper()
	dir = t.TempDir()
	rig.Run(t, "mkfs.ext4", "-qF", device)
	rig.Check(t, unix.Mount(device, dir, "ext4", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir, func() {
		t.Helper()
		// A child of another test holds our open files between its fork and its exec.
		rig.Eventually(t, "unmounted", func() bool { return unix.Unmount(dir, 0) == nil })
		// A mount namespace that another test made meanwhile has a copy of the mount until it ends.
		rig.Eventually(t, "unmounted everywhere", func() bool {
			claim, err := os.OpenFile(device, os.O_RDONLY|unix.O_EXCL, 0)
			if err == nil {
				claim.Close()
			}
			return !errors.Is(err, unix.EBUSY)
		})
	}
}

// attribute returns a field of one of the device's files in sysfs.
func attribute(t *testing.T, device, name string, field int) int64 {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), name))
	rig.Check(t, err)
	value, err := strconv.ParseInt(strings.Fields(string(text))[field], 10, 64)
	rig.Check(t, err)
	return value
}

// direct reads or writes past the page cache.
func direct(path string, write bool, data []byte, offset int64) error {
	aligned, err := unix.Mmap(-1, 0, len(data), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(aligned) }()
	mode, transfer := os.O_RDONLY, (*os.File).ReadAt
	if write {
		mode, transfer = os.O_WRONLY, (*os.File).WriteAt
	}
	file, err := os.OpenFile(path, mode|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	copy(aligned, data)
	_, err = transfer(file, aligned, offset)
	copy(data, aligned)
	return err
}

func writeAt(device string, data []byte, offset int64) error {
	return direct(device, true, data, offset)
}

func readAt(t *testing.T, device string, length int, offset int64) []byte {
	t.Helper()
	data := make([]byte, length)
	rig.Check(t, direct(device, false, data, offset))
	return data
}

func stored(t *testing.T, image string, length int, offset int64) []byte {
	t.Helper()
	file, err := os.Open(image)
	rig.Check(t, err)
	defer file.Close()
	data := make([]byte, length)
	_, err = file.ReadAt(data, offset)
	rig.Check(t, err)
	return data
}

// roundTrip writes through the device, and checks both the image and what reads back.
func roundTrip(t *testing.T, device, image string, length int, offset int64) {
	t.Helper()
	data := rig.Random(uint64(offset), length)
	rig.Check(t, writeAt(device, data, offset))
	rig.Same(t, "the image", stored(t, image, length, offset), data)
	rig.Same(t, "the device", readAt(t, device, length, offset), data)
}

func allocated(t *testing.T, image string) int64 {
	t.Helper()
	var stat unix.Stat_t
	rig.Check(t, unix.Stat(image, &stat))
	return stat.Blocks * 512
}

// load is fio, writing and verifying the first 8 MiB of a file or device until it is told to stop.
type load struct {
	t            *testing.T
	fio          *rig.Process
	device, stop string
}

func startLoad(t *testing.T, device, file string) *load {
	t.Helper()
	dir := t.TempDir()
	l := &load{t: t, device: device, stop: filepath.Join(dir, "stop")}
	l.fio = rig.Start(t, rig.Command(t, "fio", "--aux-path="+dir, "--trigger-file="+l.stop, "--name=verify", "--filename="+file,
		"--thread", "--direct=1", "--ioengine=libaio", "--rw=randwrite", "--bsrange=4k-128k", "--iodepth=16", "--size=8M",
		"--rate_iops=500", "--time_based", "--runtime=600", "--verify=crc32c", "--verify_backlog=32", "--verify_fatal=1"))
	l.progresses()
	return l
}

// progresses waits until more has been both written and verified.
func (l *load) progresses() {
	l.t.Helper()
	const reads, writes, more = 0, 4, 48
	for _, kind := range []int{writes, reads} {
		before := attribute(l.t, l.device, "stat", kind)
		rig.Eventually(l.t, "fio makes progress", func() bool {
			if !l.fio.Running() {
				l.t.Fatalf("fio ended early: %s", l.fio.Log())
			}
			return attribute(l.t, l.device, "stat", kind) > before+more
		})
	}
}

// waits returns once I/O is stuck in the device.
func (l *load) waits() {
	l.t.Helper()
	rig.Eventually(l.t, "I/O waits", func() bool { return attribute(l.t, l.device, "stat", 8) > 0 })
}

func (l *load) finish() {
	l.t.Helper()
	l.progresses()
	rig.Check(l.t, os.WriteFile(l.stop, nil, 0o600))
	if status := l.fio.Wait(); status != 0 || strings.Contains(l.fio.Log(), "verify") {
		l.t.Fatalf("fio: exit status %d\n%s", status, l.fio.Log())
	}
}
