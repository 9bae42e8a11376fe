// Package guest runs Go tests in the throw-away Linux guest of test/guest/run, which has an RDMA
// device and the kernel's iSER peers.
//
// A test on the host calls [Run]. The tests that it names call [Inside], and so skip on the host.
package guest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Device is the kind of RDMA device that a guest has.
type Device string

// The kinds of device.
const (
	RXE Device = "rxe" // Soft-RoCE.
	SIW Device = "siw" // Soft iWARP. It has no memory windows.
)

// otherDevice starts the reason of the one skip that is always expected.
const otherDevice = "needs another kind of device"

// Options describe a guest.
type Options struct {
	// Device defaults to RXE.
	Device Device
	// MemoryMiB defaults to 2048. Files written in the guest use it too.
	MemoryMiB int
	// Timeout bounds the tests, and defaults to 5 minutes.
	Timeout time.Duration
	// Forward lists the host:port of TCP servers on the host's loopback network. The guest finds its
	// own addresses for them in LAB_FORWARD, in the same order.
	Forward []string
	// MaySkip matches the full names of tests that are expected to skip on this device, for those
	// that cannot call [Only].
	MaySkip *regexp.Regexp
}

// Run boots a guest and runs the tests of pkg that match pattern, in the package's folder. pkg is
// relative to the module's root, as in "./verbs/ibv". It is built with the tag rdma, and so are the
// programs in ./cmd, which the guest has on its PATH. Run fails if a test fails or skips
// unexpectedly, or if none passes.
func Run(t *testing.T, options Options, pkg, pattern string) {
	t.Helper()
	if Here() {
		t.Fatal("this test boots a guest, so it cannot run in one; narrow the pattern")
	}
	script := filepath.Join(Root(t), "test/guest/run")
	if why, err := exec.CommandContext(t.Context(), script, "--check").CombinedOutput(); err != nil {
		Missing(t, cmp.Or(string(bytes.TrimSpace(why)), err.Error()))
	}
	bin := t.TempDir()
	install(t, bin, pkg)

	timeout := cmp.Or(options.Timeout, 5*time.Minute)
	cmd := exec.CommandContext(t.Context(), script, "env", requirePeers+"=1",
		testBinary, "-test.v", "-test.run="+pattern, "-test.timeout="+timeout.String())
	cmd.Dir = filepath.Join(Root(t), pkg)
	cmd.Env = append(cmd.Environ(),
		"PATH="+bin+":"+os.Getenv("PATH"),
		"LAB_OUT="+t.TempDir(),
		"LAB_RDMA="+string(cmp.Or(options.Device, RXE)),
		"LAB_FORWARD="+strings.Join(options.Forward, " "),
		"LAB_MEM="+strconv.Itoa(cmp.Or(options.MemoryMiB, 2048)),
		fmt.Sprintf("LAB_TIMEOUT=%.0f", (timeout+2*time.Minute).Seconds()))
	output, err := cmd.CombinedOutput()
	if err == nil {
		err = judge(string(output), options.MaySkip)
	}
	if err != nil {
		t.Fatalf("in the guest: %v\n%s", err, quoted(output))
	}
	t.Logf("in the guest:\n%s", quoted(output))
}

// quoted keeps the guest's results from being read as those of this process.
func quoted(output []byte) string {
	return "| " + strings.ReplaceAll(strings.TrimSpace(string(output)), "\n", "\n| ")
}

// judge checks the verbose output of a test binary that exited with success.
func judge(output string, maySkip *regexp.Regexp) error {
	excused := make(map[string]bool)
	var passed bool
	var skipped []string
	for line := range strings.Lines(output) {
		if _, name, ok := strings.Cut(line, otherDevice+": "); ok {
			excused[strings.TrimSpace(name)] = true
		}
		switch words := strings.Fields(line); {
		case len(words) < 3 || words[0] != "---":
		case words[1] == "PASS:":
			passed = true
		case words[1] == "SKIP:" && !excused[words[2]] && (maySkip == nil || !maySkip.MatchString(words[2])):
			skipped = append(skipped, words[2])
		}
	}
	switch {
	case len(skipped) > 0:
		return fmt.Errorf("skipped: %s", strings.Join(skipped, ", "))
	case !passed:
		return errors.New("no test ran")
	}
	return nil
}

// Here reports whether this process runs in a guest.
func Here() bool { return os.Getenv("LAB_IP") != "" }

// Inside returns the address and the kind of the guest's RDMA device. Outside a guest it skips.
func Inside(t testing.TB) (netip.Addr, Device) {
	t.Helper()
	if !Here() {
		t.Skip("runs in the guest: see test/guest/run")
	}
	addr, err := netip.ParseAddr(os.Getenv("LAB_IP"))
	if err != nil {
		t.Fatalf("LAB_IP: %v", err)
	}
	return addr, Device(cmp.Or(os.Getenv("LAB_RDMA"), string(RXE)))
}

// Only is [Inside] for a test that needs one kind of device. [Run] accepts its skip on the other.
func Only(t testing.TB, want Device) netip.Addr {
	t.Helper()
	addr, device := Inside(t)
	if device != want {
		t.Skipf("%s: %s", otherDevice, t.Name())
	}
	return addr
}

// Peers runs a line of Bash in the guest, with the functions of test/guest/peers.sh and with args
// as $1 and on. It returns the standard output, trimmed, and fails the test if any command fails.
func Peers(t testing.TB, script string, args ...string) string {
	t.Helper()
	Inside(t)
	// Use files instead of pipes, because the peers' daemons would keep a pipe open.
	dir := t.TempDir()
	stdout, stderr := filepath.Join(dir, "stdout"), filepath.Join(dir, "stderr")
	cmd := exec.Command("bash", append([]string{"-ec", `exec >"$OUT" 2>"$ERR"; . "$PEERS"; ` + script, "peers"}, args...)...)
	cmd.Env = append(cmd.Environ(), "OUT="+stdout, "ERR="+stderr, "PEERS="+filepath.Join(Root(t), "test/guest/peers.sh"))
	failure := cmd.Run()
	output, err := os.ReadFile(stdout)
	if err = cmp.Or(failure, err); err != nil {
		complaints, _ := os.ReadFile(stderr)
		t.Fatalf("%s %q: %v\n%s%s", script, args, err, output, complaints)
	}
	return string(bytes.TrimSpace(output))
}
