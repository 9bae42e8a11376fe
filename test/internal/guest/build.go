package guest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

const testBinary = "guest.test"

// root is found at start-up, before a test can change the working folder.
var root = findRoot()

// programs are built once and kept in memory, which leaves no folder to remove at exit.
var programs = sync.OnceValues(func() (map[string][]byte, error) {
	dir, err := os.MkdirTemp("", "goiser-programs")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := goTool("build", "-tags=rdma", "-buildvcs=false", "-o", dir+"/", "./cmd/..."); err != nil {
		return nil, err
	}
	files, err := os.ReadDir(dir)
	built := make(map[string][]byte)
	for _, file := range files {
		if err == nil {
			built[file.Name()], err = os.ReadFile(filepath.Join(dir, file.Name()))
		}
	}
	return built, err
})

// Root returns the folder that holds go.mod.
func Root(t testing.TB) string {
	t.Helper()
	if root == "" {
		t.Fatal("no go.mod above the working folder; run the tests inside the checkout")
	}
	return root
}

func findRoot() string {
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	return ""
}

// install puts the programs and the tests of pkg into bin.
func install(t *testing.T, bin, pkg string) {
	t.Helper()
	built, err := programs()
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range built {
		if err := os.WriteFile(filepath.Join(bin, name), content, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	if err := goTool("test", "-c", "-tags=rdma", "-o", filepath.Join(bin, testBinary), pkg); err != nil {
		t.Fatal(err)
	}
}

func goTool(args ...string) error {
	cmd := exec.Command("go", args...)
	cmd.Dir = root
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=1")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, output)
	}
	return nil
}
