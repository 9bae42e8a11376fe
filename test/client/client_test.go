// Package client tests what iser-init does that needs an RDMA device, a block device or a tracer.
// The rest is in the scripts of cmd/iser-init.
package client

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestInGuest(t *testing.T) {
	for _, device := range []guest.Device{guest.RXE, guest.SIW} {
		t.Run(string(device), func(t *testing.T) { guest.Run(t, guest.Options{Device: device}, "./test/client", "^TestGuest") })
	}
}

// expect runs a line of Bash, whose output must match the pattern.
func expect(t *testing.T, status int, pattern, line string, args ...any) {
	t.Helper()
	line = fmt.Sprintf(line, args...)
	result := rig.Try(t, rig.Command(t, "bash", "-c", line))
	if output := result.Stdout + result.Stderr; result.Status != status || !regexp.MustCompile("(?s)"+pattern).MatchString(output) {
		t.Errorf("%s ended with %d; want %d and %q in:\n%s", line, result.Status, status, pattern, output)
	}
}

func TestCopyMakesTheNewNameDurable(t *testing.T) {
	guest.Need(t, "strace")
	dir := t.TempDir()
	expect(t, 0, `rename.*fsync\(\d+<`+regexp.QuoteMeta(dir)+`>`, "strace -fy -e trace=fsync,/rename %s/iser-init copy %s %s/copy",
		rig.Programs(t), rig.File(t, 4096), dir)
}

// serve returns the URL of a file, on the guest's RDMA device.
func serve(t *testing.T, file string) string {
	address, _ := guest.Inside(t)
	return rig.ServeProcess(t, "--listen", address.String()+":0", "--allow", "any", "--transport", "iser", file).URL("iser")
}

func TestGuestDoctor(t *testing.T) {
	address, device := guest.Inside(t)
	url := serve(t, rig.File(t, 1<<20))
	strategy := map[guest.Device]string{guest.RXE: "window", guest.SIW: "per-command"}[device]

	expect(t, 0, `ok +GID +lab_rdma/1 has .*ok +plan +lab_rdma: 32 commands .* `+strategy, "iser-init doctor")
	expect(t, 0, `note +registration +per-command .*two system calls.*static.*all of the session's buffers`,
		"iser-init doctor %s", map[guest.Device]string{guest.RXE: "--registration per-command"}[device])
	expect(t, 0, `ok +MTU .*ok +plan .*ok +read`, "iser-init doctor %s", url)
	expect(t, 1, `FAIL +route.*on no active RDMA port`, "iser-init doctor iser://127.0.0.1")
	expect(t, 1, `FAIL +listener`, "iser-init doctor iser://%v:3299", address)
	tcp := rig.ServeProcess(t, "--listen", address.String()+":0", "--allow", "any", "--transport", "iscsi", rig.File(t, 1<<20))
	expect(t, 1, `FAIL +listener.*takes TCP but not iSER`, "iser-init doctor --login-timeout 1m iser%s", strings.TrimPrefix(tcp.URL("iscsi"), "iscsi"))

	expect(t, 1, `ok +route +to fe80::1%lab0.*FAIL +listener`,
		"ip address add fe80::1/64 dev lab0 nodad && iser-init doctor 'iscsi://[fe80::1%%lab0]:3299'")

	if device == guest.RXE {
		defer rig.Run(t, "ip", "link", "set", "lab0", "mtu", "9000")
		expect(t, 0, `note +MTU +1500 on lab0, so RoCE packets carry 1024 bytes`, "ip link set lab0 mtu 1500 && iser-init doctor")
	}
}

func TestGuestLockedMemory(t *testing.T) {
	const limited = "ulimit -l %d && setpriv --bounding-set -ipc_lock iser-init "
	guest.Inside(t)
	data := rig.Random(1, 4<<20)
	copied := rig.File(t, 4<<20)
	from, to := serve(t, rig.File(t, 4<<20, data...)), serve(t, copied)

	expect(t, 1, `FAIL +locked memory.*ulimit -l`, limited+"doctor %s", 256, from)
	expect(t, 1, `^iser-init: [^\n]*too little locked memory[^\n]*ulimit -l[^\n]*\n$`, limited+"copy %s %s", 256, from, to)
	expect(t, 0, `^$`, limited+"copy --verify %s %s", 8192, from, to)
	got, err := os.ReadFile(copied)
	rig.Check(t, err)
	rig.Same(t, "the copy", got, data)
}

func TestGuestBlockDevice(t *testing.T) {
	guest.Only(t, guest.RXE)
	data, old := rig.Random(2, 2<<20), rig.Random(3, 1<<20)
	url, backing := serve(t, rig.File(t, 2<<20, data...)), rig.File(t, 1<<20, old...)
	rig.Run(t, "modprobe", "loop")
	device := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", backing))
	defer rig.Run(t, "losetup", "--detach", device)

	expect(t, 1, "larger than the destination", "iser-init copy %s %s", url, device)
	expect(t, 0, "^$", "iser-init copy --verify --length 300001 %s %s", url, device)
	got, err := os.ReadFile(backing)
	rig.Check(t, err)
	rig.Same(t, "the device", got, append(data[:300001:300001], old[300001:]...))
	expect(t, 0, "^$", "iser-init copy --offset 1M %[2]s %[1]s && iser-init copy --offset 1M %[1]s - | cmp - %[2]s", url, device)

	expect(t, 1, "is mounted", "mkfs.ext4 -qF %[2]s && mount %[2]s %[3]s && trap 'umount %[2]s' EXIT && iser-init copy --length 1M %[1]s %[2]s", url, device, t.TempDir())
	expect(t, 1, "no device /dev/sdzz", "iser-init copy %s /dev/sdzz", url)
}
