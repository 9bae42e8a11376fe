// Package cards tests, in the guest, what real RDMA cards do and Soft-RoCE by itself does not: another
// driver's completions, and the failover of a bond. It also runs the self-test.
package cards

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const mib = 1 << 20

func TestInGuest(t *testing.T) {
	for _, device := range []guest.Device{guest.RXE, guest.SIW} {
		t.Run(string(device), func(t *testing.T) {
			guest.Run(t, guest.Options{Device: device, Timeout: 10 * time.Minute}, "./test/cards", "^TestGuest")
		})
	}
}

// standIn is the path of the library that testdata/standin.c describes.
type standIn string

func buildStandIn(t *testing.T) standIn {
	guest.Only(t, guest.RXE)
	library := filepath.Join(t.TempDir(), "libirdma-standin.so")
	rig.Run(t, "cc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, "testdata/standin.c", "-ldl")
	return standIn(library)
}

// command prepares one of our programs to run on the stand-in, with a further trait or none.
func (s standIn) command(t *testing.T, trait, program string, args ...string) *exec.Cmd {
	cmd := rig.Command(t, program, args...)
	cmd.Env = append(cmd.Env, "LD_PRELOAD="+string(s), "STANDIN="+trait)
	return cmd
}

// expect runs a command, whose output must have all the parts.
func expect(t *testing.T, cmd *exec.Cmd, status int, parts ...string) {
	t.Helper()
	result := rig.Try(t, cmd)
	output := result.Stdout + result.Stderr
	if result.Status != status {
		t.Fatalf("%s ended with %d, want %d:\n%s", cmd, result.Status, status, output)
	}
	for _, part := range parts {
		if !strings.Contains(output, part) {
			t.Fatalf("%s did not print %q:\n%s", cmd, part, output)
		}
	}
}
