// Package multipath tests Linux's dm-multipath against the target, in the guest, with the entry that
// the package ships.
package multipath

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestInTheGuest(t *testing.T) {
	guest.Run(t, guest.Options{}, "./test/multipath", "^TestRestart")
}

func TestTheDocsShowTheShippedEntry(t *testing.T) {
	settings := func(path string) (lines []string) {
		text, err := os.ReadFile(filepath.Join(guest.Root(t), path))
		rig.Check(t, err)
		for line := range strings.Lines(string(text)) {
			line = strings.TrimSpace(line)
			if line != "" && !strings.HasPrefix(line, "#") {
				lines = append(lines, line)
			}
		}
		return lines
	}
	if shipped := strings.Join(settings("packaging/multipath.conf"), "\n"); !strings.Contains(strings.Join(settings("docs/guides/multipath.md"), "\n"), shipped) {
		t.Errorf("docs/guides/multipath.md lacks:\n%s", shipped)
	}
}

func TestRestartGivesNoError(t *testing.T) {
	addr, _ := guest.Inside(t)
	overISER, overTCP := addr.String()+":3261", addr.String()+":3262"
	server := rig.ServeProcess(t, "--listen", overISER, "--listen", overTCP, "--allow", "any", "--iqn", rig.TargetName, rig.File(t, 16<<20))
	d := newDevice(t, map[string]string{overISER: "iser", overTCP: "tcp"})
	d.awaitPaths("active ready", "active ready")
	load := d.startLoad()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		server.Signal(signal)
		server.Wait()
		d.awaitPaths("failed", "failed") // From here on, only the entry's queueing holds the I/O.
		server.Restart()
		d.awaitPaths("active ready", "active ready")
		load.progresses()
	}
	load.finish()
}

// test/ceph runs this test. It has the cluster and two gateways on the host, and forwards the gateways'
// addresses and then one on which it takes orders.
func TestTakeoverGivesNoError(t *testing.T) {
	guest.Inside(t)
	servers := strings.Fields(os.Getenv("LAB_FORWARD"))
	if len(servers) != 3 {
		t.Skip("needs the gateways of test/ceph")
	}
	host, err := net.Dial("tcp", servers[2])
	rig.Check(t, err)
	defer host.Close()
	answers := bufio.NewReader(host)
	order := func(action string, gateway int) {
		t.Helper()
		fmt.Fprintln(host, action, gateway)
		_, err := answers.ReadString('\n')
		rig.Check(t, err)
	}

	d := newDevice(t, map[string]string{servers[0]: "tcp", servers[1]: "tcp"})
	d.awaitPaths("active ghost", "active ready")
	// With both paths in one group, the gateways would take the disk from each other in turn.
	if priorities := strings.Fields(d.ask("paths", "%p")); len(priorities) != 2 || priorities[0] == priorities[1] {
		t.Fatalf("the paths have the priorities %q", priorities)
	}
	load := d.startLoad()
	for gateway := range 2 { // The first is active at the start.
		order("kill", gateway)
		d.awaitPaths("active ready", "failed")
		load.progresses()
		order("restart", gateway)
		d.awaitPaths("active ghost", "active ready")
		load.progresses()
	}
	load.finish()
}

// device is the guest's one multipath device.
type device struct {
	t    *testing.T
	name string // As in dm-0.
}

// newDevice starts Debian's multipathd with our entry, and logs in to portals, each over its transport.
// It leaves everything running, since the guest ends with the test.
func newDevice(t *testing.T, portals map[string]string) *device {
	guest.Peers(t, `
		tar -C "$LAB_MULTIPATH" -c lib sbin | tar -C / -x --keep-directory-symlink
		install -D "$1/packaging/multipath.conf" /etc/multipath/conf.d/goiser.conf
		# These shorten the test's waits, and have no bearing on whether I/O fails.
		printf 'defaults {\npolling_interval 2\nmax_polling_interval 2\nfast_io_fail_tmo 1\n}\n' >/etc/multipath.conf
		modprobe -a scsi_dh_alua dm_multipath dm_service_time
		start_iscsid
		/lib/systemd/systemd-udevd --daemon`, guest.Root(t))
	for portal, transport := range portals {
		host, port, _ := net.SplitHostPort(portal)
		// Debian's multipathd takes only the disks that it has been told of.
		guest.Peers(t, `disk=$(LAB_IP=$2 kernel_login "$1" "$3" "$4"); udevadm settle; multipath -a "$disk"`, rig.TargetName, host, port, transport)
	}
	rig.Start(t, rig.Command(t, "multipathd", "-d", "-s"))
	d := &device{t: t}
	rig.Eventually(t, "multipathd makes a device", func() bool {
		d.name = strings.TrimSpace(d.ask("maps", "%d"))
		return strings.HasPrefix(d.name, "dm-")
	})
	return d
}

func (d *device) ask(what, format string) string {
	return rig.Try(d.t, rig.Command(d.t, "multipathd", "show", what, "raw", "format", format)).Stdout
}

// awaitPaths waits until the paths' states, in sorted order, start as given. Each state is the kernel's followed
// by the path checker's, which calls a standby path "ghost".
func (d *device) awaitPaths(want ...string) {
	d.t.Helper()
	var last string
	rig.Eventually(d.t, fmt.Sprintf("the paths are %q", want), func() bool {
		states := slices.Sorted(strings.Lines(d.ask("paths", "%t %T")))
		if now := fmt.Sprintf("%q", states); now != last {
			last = now
			d.t.Log("paths:", now)
		}
		return slices.EqualFunc(states, want, strings.HasPrefix)
	})
}

// load is fio, which writes to the device and verifies that, and ends at the first error.
type load struct {
	*device
	fio  *rig.Process
	stop string
}

func (d *device) startLoad() *load {
	dir := d.t.TempDir()
	l := &load{device: d, stop: filepath.Join(dir, "stop")}
	l.fio = rig.Start(d.t, rig.Command(d.t, "fio", "--aux-path="+dir, "--trigger-file="+l.stop, "--name=verify", "--filename=/dev/"+d.name,
		"--thread", "--direct=1", "--ioengine=libaio", "--rw=randwrite", "--bsrange=4k-64k", "--iodepth=8", "--size=8M",
		"--rate_iops=40", "--time_based", "--runtime=600", "--verify=crc32c", "--verify_backlog=16", "--verify_fatal=1"))
	l.progresses()
	return l
}

// progresses waits until more has been both written and verified.
func (l *load) progresses() {
	l.t.Helper()
	const reads, writes, more = 0, 4, 24
	count := func(field int) int {
		text, err := os.ReadFile("/sys/block/" + l.name + "/stat")
		rig.Check(l.t, err)
		n, err := strconv.Atoi(strings.Fields(string(text))[field])
		rig.Check(l.t, err)
		return n
	}
	read, written := count(reads), count(writes)
	rig.Eventually(l.t, "fio makes progress", func() bool {
		if !l.fio.Running() {
			l.t.Fatalf("fio ended early: %s", l.fio.Log())
		}
		return count(reads) > read+more && count(writes) > written+more
	})
}

func (l *load) finish() {
	l.t.Helper()
	rig.Check(l.t, os.WriteFile(l.stop, nil, 0o600))
	if status := l.fio.Wait(); status != 0 || strings.Contains(l.fio.Log(), "verify") {
		l.t.Fatalf("fio: exit status %d\n%s", status, l.fio.Log())
	}
}
