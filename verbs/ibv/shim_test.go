//go:build rdma && cgo

package ibv

import (
	"os/exec"
	"path/filepath"
	"testing"
)

// Go's tests cannot use cgo, so the shim's are a C program. They need no device.
func TestShim(t *testing.T) {
	program := filepath.Join(t.TempDir(), "shim_test")
	for _, command := range [][]string{
		{"cc", "-Wall", "-Werror", "-I.", "-o", program, "testdata/shim_test.c", "shim.c", "-libverbs", "-ldl"},
		{program},
	} {
		if output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command[0], err, output)
		}
	}
}
