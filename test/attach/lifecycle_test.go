package attach

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/rig"
)

// unique returns a name whose link no other run of the tests has.
func unique(name string) string { return fmt.Sprint(name, "-", os.Getpid()) }

func TestAttachIsIdempotent(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 8*mib)
	var devices [4]rig.Result
	var racing sync.WaitGroup
	for i := range devices {
		racing.Go(func() { devices[i] = m.try("attach", "--frontend", "LOOP", s.url) })
	}
	racing.Wait()
	e := m.only()
	for _, result := range devices {
		if result.Stdout != e.Device+"\n" || !strings.Contains(result.Stderr, "with loop") {
			t.Errorf("got %+v for %s", result, e.Device)
		}
	}
	if target, err := filepath.EvalSymlinks(e.Link); target != e.Device || filepath.Dir(e.Link) != "/dev/disk/by-id" {
		t.Errorf("%s leads to %s (%v)", e.Link, target, err)
	}
	if table := m.run("list"); !strings.Contains(table, e.Device) || !strings.Contains(table, s.url) {
		t.Errorf("list says\n%s", table)
	}
	m.refuses("already attached as "+e.Device, "attach", urlOf("iscsi", s.address))

	m.run("detach", e.Link)
	m.run("detach", e.Link)
	if _, err := os.Lstat(e.Link); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the link is left: %v", err)
	}
	m.attach(urlOf("iscsi", s.address))
	if again := m.only(); again.Link != e.Link || again.Paths[0].ISID != e.Paths[0].ISID {
		t.Errorf("first %+v, then %+v", e, again)
	}
}

// Field report: a dead client leaves a device that cannot be removed.
func TestOrphan(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 32*mib)
	device := m.attach(s.url)
	_, unmount := mountNew(t, device)
	m.kill()
	m.refuses("in use", "attach", s.url)
	m.refuses("in use", "detach", device)
	unmount()
	roundTrip(t, m.attach(s.url), s.image, 4096, 0)

	orphan := m.kill()
	m.run("detach", orphan.Device)
	m.isEmpty()
	if _, err := os.Lstat(orphan.Link); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the link is left: %v", err)
	}
}

// Field report: udev holds a new device open.
func TestNineAtOnce(t *testing.T) {
	const count, rounds = 9, 3
	m := loopMachine(t)
	s := serve(t, 8*mib)
	var racing sync.WaitGroup
	for i := range count {
		racing.Go(func() {
			name := unique(fmt.Sprint("racer", i))
			for range rounds {
				attached := m.try("attach", "--frontend", m.frontend, "--name", name, s.url)
				if err := writeAt(strings.TrimSpace(attached.Stdout), make([]byte, 4096), 0); err != nil {
					t.Errorf("%v after %+v", err, attached)
				}
				if detached := m.try("detach", name); detached.Status != 0 {
					t.Errorf("%+v", detached)
				}
			}
		})
	}
	racing.Wait()
	m.isEmpty()
}

func TestForeground(t *testing.T) {
	m := loopMachine(t)
	socket := "@" + unique("goiser-notify")
	systemd, err := net.ListenPacket("unixgram", socket)
	rig.Check(t, err)
	defer systemd.Close()
	cmd := m.command("attach", "--foreground", "--frontend", "loop", serve(t, 32*mib).url)
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+socket)
	process := rig.Start(t, cmd)
	message := make([]byte, 100)
	rig.Check(t, systemd.SetDeadline(time.Now().Add(rig.Timeout)))
	if n, _, err := systemd.ReadFrom(message); string(message[:n]) != "READY=1" {
		t.Fatalf("systemd heard %q (%v)", message[:n], err)
	}

	dir, unmount := mountNew(t, process.Line("/dev/"))
	process.Signal(syscall.SIGTERM)
	rig.Eventually(t, "the signal is put off", func() bool { return strings.Contains(process.Log(), "until the device is free") })
	rig.Run(t, "sync", "-f", dir)
	unmount()
	if status := process.Wait(); status != 0 {
		t.Errorf("exit status %d", status)
	}
	m.isEmpty()
}

func TestSecretsStayInMemory(t *testing.T) {
	const secret = "a-secret-of-some-length"
	m := loopMachine(t)
	dir, address := t.TempDir(), rig.FreeAddress(t)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "chap"), []byte("alice\n"+secret+"\n"), 0o600))
	image := rig.File(t, 8*mib)
	s := rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, "--chap-file", filepath.Join(dir, "chap"), image)
	m.refuses("CHAP", "attach", urlOf("iscsi", address))
	device := m.attach(urlOf("iscsi", "alice%"+secret+"@"+address))
	s.Restart()
	roundTrip(t, device, image, 4096, 0)

	e := m.only()
	seen, folder := m.run("list", "--json"), filepath.Join(m.state, "attach", e.Name)
	for _, path := range []string{folder + "/record.json", folder + "/log", fmt.Sprintf("/proc/%d/cmdline", e.PID), fmt.Sprintf("/proc/%d/environ", e.PID)} {
		text, err := os.ReadFile(path)
		rig.Check(t, err)
		seen += string(text)
	}
	if strings.Contains(seen, secret) {
		t.Errorf("the secret is in\n%s", seen)
	}
}

func TestRecordOfALaterVersion(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 8*mib)
	m.attach(s.url)
	name := m.only().Name
	m.run("detach", name)
	path := filepath.Join(m.state, "attach", name, "record.json")
	rig.Check(t, os.WriteFile(path, []byte(`{"version": 2, "state": {}}`), 0o600))
	m.refuses("version 2", "attach", s.url)
	rig.Check(t, os.Remove(path))
}

func TestRefusalsLeaveNothing(t *testing.T) {
	m := loopMachine(t)
	s, other := serve(t, 8*mib), serve(t, 8*mib)
	m.refuses("not the same disk", "attach", s.url, other.url)
	m.refuses("refused", "attach", urlOf("iscsi", rig.FreeAddress(t)))
	m.refuses("names no disk", "attach", "iscsi://"+s.address)
	m.refuses("ublk or loop", "attach", "--frontend", "nbd", s.url)
	m.refuses("--name", "attach", "--name", "../x", s.url)
	m.refuses("host:port", "attach", "--metrics", "9261", s.url)
	m.refuses("address already in use", "attach", "--metrics", s.address, s.url)
	m.refuses("not a disk that iser-init has attached", "detach", s.image)

	within := func(wrapper ...string) rig.Result {
		cmd := rig.Command(t, wrapper[0], append(wrapper[1:], m.command("attach", s.url).Args...)...)
		cmd.Env = append(cmd.Env, "STATE_DIRECTORY="+m.state)
		return rig.Try(t, cmd)
	}
	refused(t, within("setpriv", "--bounding-set=-sys_admin"), "run as root")
	bare := within("unshare", "--mount", "sh", "-c", `mount -t tmpfs none /dev && exec "$@"`, "sh")
	refused(t, bare, "modprobe ublk_drv")
	refused(t, bare, "modprobe fuse")

	if left, _ := filepath.Glob(filepath.Join(m.state, "attach/*")); len(left) != 0 {
		t.Errorf("left behind: %q", left)
	}
}
