package manager

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
)

// allocatedFor returns the bytes that check, a start, a reload and a status allocate. Unlike time, that
// is the same on every machine.
func allocatedFor(t *testing.T, size int) uint64 {
	var text strings.Builder
	text.WriteString("version = 1\nstate_dir = 'state'\n[[portal]]\nlisten = '127.0.0.1:0'\n[[target]]\nname = 'iqn.2026-01.com.example:t'\n")
	for i := range size { // Each missing file and each odd name gets a warning, with its line.
		fmt.Fprintf(&text, "[[target.disk]]\nlun = %d\npath = 'absent%[1]d'\n", i)
		fmt.Fprintf(&text, "[[target.allow]]\ninitiator = 'writer%d'\nluns = ['0=%[1]d']\n", i)
		fmt.Fprintf(&text, "[[target.allow]]\ninitiator = 'reader%d'\nread_only = true\n", i)
	}
	file := filepath.Join(t.TempDir(), "target.toml")
	must(t, os.WriteFile(file, []byte(text.String()), 0o600))

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	m := New(func(readlink config.Readlink) (*config.Plan, error) { return config.Load(file, readlink) }, zap.NewNop())
	plan, err := m.Load(t.Context())
	must(t, err)
	warnings := m.Inspect(t.Context(), plan, nil)
	must(t, m.Start(t.Context(), plan, func() error { return nil }))
	_, err = m.Reload(t.Context(), ReloadOptions{})
	must(t, err)
	if disks := m.Status().Disks; len(disks) != size || len(warnings) != 3*size {
		t.Errorf("%d entries give %d disks and %d warnings", size, len(disks), len(warnings))
	}
	must(t, m.Stop(t.Context()))
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestWorkGrowsInProportionToTheConfiguration(t *testing.T) {
	if small, large := allocatedFor(t, 100), allocatedFor(t, 800); large > 10*small {
		t.Errorf("eight times the configuration takes %d bytes in place of %d", large, small)
	}
}
