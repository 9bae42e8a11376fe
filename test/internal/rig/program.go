package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

var programs struct {
	once sync.Once
	dir  string
	err  error
}

// Programs returns the folder that holds iser-target and iser-init. On the host they are built
// without tags. A guest has them ready, with the tag rdma.
func Programs(t testing.TB) string {
	t.Helper()
	root := guest.Root(t)
	programs.once.Do(func() { programs.dir, programs.err = build(root) })
	Check(t, programs.err)
	return programs.dir
}

// build uses one folder for the tests of all packages, so that only the first has to link.
func build(root string) (string, error) {
	if guest.Here() {
		path, err := exec.LookPath("iser-init")
		return filepath.Dir(path), err
	}
	dir := filepath.Join(root, "bin", "test")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", dir+"/", "./cmd/...")
	cmd.Dir = root
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, output)
	}
	return dir, nil
}

// Command prepares one of our programs, with a new state directory, or anybody else's, which must
// be installed. It is killed when the test ends.
func Command(t testing.TB, program string, args ...string) *exec.Cmd {
	t.Helper()
	if program == "iser-init" || program == "iser-target" {
		program = filepath.Join(Programs(t), program)
	}
	guest.Need(t, program)
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context())) // Cleanups run commands too.
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(cmd.Environ(), "STATE_DIRECTORY="+t.TempDir())
	return cmd
}

// Result is how a program ended.
type Result struct {
	Stdout, Stderr string
	Status         int
}

// Try runs a command to its end, which must come within twice Timeout.
func Try(t testing.TB, cmd *exec.Cmd) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	Check(t, cmd.Start())
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 2*Timeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	if err := cmd.Wait(); ctx.Err() != nil || err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatalf("%s: %v\n%s%s", cmd, cmp.Or(ctx.Err(), err), &stdout, &stderr)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Run runs a program that must succeed, and returns its standard output.
func Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	result := Try(t, Command(t, program, args...))
	if result.Status != 0 {
		t.Fatalf("%s %q: exit status %d\n%s%s", program, args, result.Status, result.Stdout, result.Stderr)
	}
	return result.Stdout
}
