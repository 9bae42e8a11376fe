package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// Process is a server in a process of its own. It is killed when the test ends, and a test that
// failed shows its log.
type Process struct {
	t           testing.TB
	cmd         *exec.Cmd
	exited      chan struct{}
	stdout, log *Output
}

// Start starts a command in the background.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, log: new(Output)}
	p.start(cmd)
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			log := p.Log()
			t.Logf("the log of %s:\n%s", p.cmd, log[max(0, len(log)-16<<10):])
		}
	})
	return p
}

func (p *Process) start(cmd *exec.Cmd) {
	p.t.Helper()
	exited := make(chan struct{})
	p.cmd, p.exited, p.stdout = cmd, exited, new(Output)
	cmd.Stdout, cmd.Stderr = p.stdout, p.log
	Check(p.t, cmd.Start())
	go func() {
		_ = cmd.Wait() // Wait reports the status.
		close(exited)
	}()
}

// ServeProcess runs `iser-target serve` with args, and waits until it listens.
func ServeProcess(t testing.TB, args ...string) *Process {
	t.Helper()
	p := Start(t, Command(t, "iser-target", append([]string{"serve"}, args...)...))
	p.Line("")
	return p
}

// Restart kills the process if it still runs, starts it with the same arguments and state directory,
// and waits for its first line. To keep the port, listen on a [FreeAddress].
func (p *Process) Restart() {
	p.t.Helper()
	p.Kill()
	cmd := exec.Command(p.cmd.Path, p.cmd.Args[1:]...)
	cmd.Env, cmd.Dir, cmd.SysProcAttr = p.cmd.Env, p.cmd.Dir, p.cmd.SysProcAttr
	p.start(cmd)
	p.Line("")
}

// Line waits for the first line of the standard output that has a prefix, and returns it.
func (p *Process) Line(prefix string) (line string) {
	p.t.Helper()
	Eventually(p.t, fmt.Sprintf("%s prints %q", p.cmd, prefix), func() bool {
		running := p.Running()
		lines := strings.Split(p.stdout.String(), "\n")
		if i := slices.IndexFunc(lines[:len(lines)-1], func(l string) bool { return strings.HasPrefix(l, prefix) }); i >= 0 {
			line = lines[i]
			return true
		}
		if !running {
			p.t.Fatalf("%s ended early: %v", p.cmd, p.cmd.ProcessState)
		}
		return false
	})
	return line
}

// URL returns the first URL with a scheme that iser-target has printed.
func (p *Process) URL(scheme string) string {
	p.t.Helper()
	return p.Line(scheme + "://")
}

// Log returns the standard error so far, that of earlier runs included.
func (p *Process) Log() string { return p.log.String() }

// PID returns the process identifier.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends a signal.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	Check(p.t, p.cmd.Process.Signal(signal))
}

// Freeze stops a process until it gets SIGCONT. It waits for every thread to stop, because on a busy
// machine a server goes on answering for milliseconds after SIGSTOP has been sent.
func Freeze(t testing.TB, pid int) {
	t.Helper()
	Check(t, syscall.Kill(pid, syscall.SIGSTOP))
	Eventually(t, fmt.Sprint("process ", pid, " stops"), func() bool {
		threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		Check(t, err)
		return !slices.ContainsFunc(threads, func(path string) bool {
			status, err := os.ReadFile(path)
			return err == nil && !strings.Contains(string(status), "\nState:\tT")
		})
	})
}

// Wait waits for the process to end, and returns its exit status.
func (p *Process) Wait() int {
	p.t.Helper()
	Eventually(p.t, p.cmd.String()+" ends", func() bool { return !p.Running() })
	return p.cmd.ProcessState.ExitCode()
}

// Kill ends the process as a crash would, if it still runs.
func (p *Process) Kill() {
	p.t.Helper()
	_ = p.cmd.Process.Kill()
	p.Wait()
}

// Output is a buffer that one goroutine may read while others write.
type Output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *Output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}
