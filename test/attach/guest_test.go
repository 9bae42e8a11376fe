package attach

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestInGuest(t *testing.T) {
	t.Setenv("LAB_CPUS", "2") // For two queues.
	guest.Run(t, guest.Options{MemoryMiB: 384, Timeout: 10 * time.Minute}, "./test/attach", "^TestGuest")
}

func guestMachine(t *testing.T, frontend string) *machine {
	guest.Inside(t)
	rig.Run(t, "modprobe", "-a", "ublk_drv", "loop", "fuse", "ext4")
	return newMachine(t, frontend)
}

func ublkMachine(t *testing.T) *machine { return guestMachine(t, "ublk") }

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

func TestGuestBondFailover(t *testing.T) {
	m := ublkMachine(t)
	bond := guest.NewBond(t, guest.BondOptions{})
	s := serveOn(t, "iser", bond.Addr.String()+":3261", rig.File(t, 16*mib))
	device := m.attach("--queues", "1", s.url)
	writes := startLoad(t, device, device)
	for range 2 {
		before := m.only().Paths[0].Reconnects
		bond.FailOver()
		rig.Eventually(t, "the session is made again", func() bool { return m.only().Paths[0].Reconnects > before })
		writes.progresses()
	}
	writes.finish()
	roundTrip(t, device, s.image, 64<<10, 12*mib)
}

func TestGuestOrphan(t *testing.T) {
	m := ublkMachine(t)
	s := serve(t, 8*mib)
	device := m.run("attach", "--queues", "2", "--depth", "2", "--name", "disk", s.url)
	rig.Check(t, os.Truncate(s.image, 9*mib))
	s.Signal(syscall.SIGHUP)
	var e entry
	rig.Eventually(t, "list says how to follow the disk, which this kernel cannot", func() bool {
		e = m.only()
		return strings.Contains(e.Advice, "attach again")
	})
	if table := m.run("list"); !strings.Contains(table, e.Advice) || attribute(t, device, "size", 0)*512 != 8*mib {
		t.Errorf("list says\n%s", table)
	}
	if e.Frontend != "ublk" || e.Queues != 2 || e.Paths[0].ISID == e.Paths[1].ISID {
		t.Errorf("got %+v", e)
	}

	m.run("reservation", "register", "--key", "a1", device)
	m.refuses("--queues 1", "reservation", "reserve", "--key", "a1", "--type", "write-exclusive", device)
	if status := m.run("reservation", "status", device); strings.Count(status, "0xa1") != 2 {
		t.Errorf("two queues have registered as\n%s", status)
	}

	// The server dies holding every tag of a queue.
	rig.Freeze(t, s.PID())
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
	noUblkIsLeft(t)
}

func noUblkIsLeft(t *testing.T) {
	t.Helper()
	if left, _ := filepath.Glob("/dev/ublk[bc]*"); len(left) != 0 {
		t.Errorf("left behind: %q", left)
	}
}

// The second path is down and nothing can fence it, so the kernel's first read waits for ever.
func TestGuestInterruptedAttach(t *testing.T) {
	m := ublkMachine(t)
	dead := "iscsi://" + rig.FreeAddress(t) + "/iqn.2026-01.test.lab:other/0"
	attach := rig.Start(t, m.command("attach", "--fence-after", "never", "--fail-after", "never", serve(t, 8*mib).url, dead))
	rig.Eventually(t, "the partition table is being read", func() bool {
		inflight, _ := os.ReadFile("/sys/block/ublkb0/inflight")
		return strings.Trim(string(inflight), " 0\n") != ""
	})
	attach.Signal(syscall.SIGINT)
	if status := attach.Wait(); status != 1 || !strings.Contains(attach.Log(), "interrupted") {
		t.Errorf("exit status %d: %s", status, attach.Log())
	}
	m.isEmpty()
	noUblkIsLeft(t)
}

func TestGuestVectoredIOOnLoop(t *testing.T) { scatteredBuffersWork(guestMachine(t, "loop")) }
func TestGuestErrors(t *testing.T)           { errorsKeepTheirCause(ublkMachine(t)) }

// Each resume gets one more descriptor than the last, and so fails one step later.
func TestGuestFailedResumeCanBeRetried(t *testing.T) {
	m := ublkMachine(t)
	s := serveOn(t, "iscsi", rig.FreeAddress(t), rig.File(t, 8*mib))
	device := m.attach("--queues", "2", s.url)
	needed, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", m.only().PID))
	rig.Check(t, err)
	m.kill()
	var failures []string
	for limit := len(needed) - 1; ; limit++ {
		cmd := m.command("attach", s.url)
		limited := rig.Command(t, "prlimit", append([]string{fmt.Sprint("--nofile=", limit)}, cmd.Args...)...)
		limited.Env = cmd.Env
		result := rig.Try(t, limited)
		if result.Status == 0 {
			break
		}
		if !strings.Contains(result.Stderr, "too many open files") {
			t.Fatalf("got %+v after %q", result, failures)
		}
		failures = append(failures, result.Stderr)
	}
	if !strings.Contains(strings.Join(failures, ""), "set up io_uring") {
		t.Errorf("no resume failed for want of a ring: %q", failures)
	}
	roundTrip(t, device, s.image, 4096, 0)
}

// A node on a filesystem that allows no devices is refused with EACCES, as by a security module.
func TestGuestDeniedUblkGivesWayToLoop(t *testing.T) {
	other, m := ublkMachine(t), ublkMachine(t)
	s, dir := serveOn(t, "iscsi", rig.FreeAddress(t), rig.File(t, 8*mib)), t.TempDir()
	rig.Check(t, unix.Mount("none", dir, "tmpfs", unix.MS_NODEV, ""))
	defer func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }()
	forbidden := filepath.Join(dir, "node")
	rig.Check(t, unix.Mknod(forbidden, unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	usesLoop := func() {
		t.Helper()
		m.refuses("permission denied", "attach", "--frontend", "ublk", s.url)
		device := m.run("attach", s.url)
		if e := m.only(); e.Frontend != "loop" {
			t.Errorf("got %+v", e)
		}
		roundTrip(t, device, s.image, 4096, 0)
		m.run("detach", device)
	}

	rig.Check(t, os.Symlink(forbidden, "/dev/ublkc0"))
	defer os.Remove("/dev/ublkc0")
	usesLoop()
	rig.Check(t, os.Remove("/dev/ublkc0"))
	noUblkIsLeft(t)

	other.attach("--name", "other", s.url)
	rig.Check(t, unix.Mount(forbidden, "/dev/ublk-control", "", unix.MS_BIND, ""))
	defer func() { _ = unix.Unmount("/dev/ublk-control", 0) }()
	usesLoop()
}
