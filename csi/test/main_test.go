// Package test runs the driver's programs against a real iser-target, as root. `make test-csi` runs it.
package test

import (
	"bytes"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// timeout is ample for a loaded machine that emulates the guest.
const timeout = 5 * time.Minute

func TestMain(m *testing.M) {
	flag.Parse()
	if inGuest() { // The host has built the programs.
		os.Exit(m.Run())
	}
	bin, err := os.MkdirTemp("", "iser-csi")
	for _, program := range []string{"../../cmd/iser-target", "../cmd/iser-csi"} {
		if err == nil {
			build := exec.Command("go", "-C", program, "build", "-tags=rdma", "-buildvcs=false", "-o", bin+"/")
			build.Stderr = os.Stderr
			err = build.Run()
		}
	}
	status := 1
	if err == nil {
		err = os.Setenv("PATH", bin+":"+os.Getenv("PATH"))
		status = m.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "build the programs:", err)
	}
	_ = os.RemoveAll(bin)
	os.Exit(status)
}

func inGuest() bool { return os.Getenv("LAB_IP") != "" }

// need ends a test that lacks root or a program: as a failure under `make test-csi`, and otherwise as a skip.
func need(t *testing.T, programs ...string) {
	t.Helper()
	missing := t.Skipf
	if os.Getenv("GOISER_REQUIRE_PEERS") == "1" {
		missing = t.Fatalf
	}
	if os.Geteuid() != 0 {
		missing("this test needs root")
	}
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			missing("%s is not on the PATH; run make test-csi", program)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// shell runs a line of Bash with args as $1 and on, and returns its output.
func shell(t *testing.T, script string, args ...string) string {
	t.Helper()
	output, err := exec.Command("bash", append([]string{"-ec", script, "test"}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", script, args, err, output)
	}
	return string(bytes.TrimSpace(output))
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	interval, limit := 20*time.Millisecond, timeout/3
	if inGuest() {
		interval, limit = time.Second, timeout
	}
	for start := time.Now(); !holds(); time.Sleep(interval) {
		if time.Since(start) > limit {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

// freeAddress returns a port on a loopback address that only this process uses, so that nothing takes
// it while its server is down.
func freeAddress(t *testing.T) string {
	t.Helper()
	pid := os.Getpid()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.%d.%d.%d:0", 64+pid>>16, pid>>8&0xff, pid&0xff))
	must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// process is a server that can be killed and started again. The end of its log is shown if the test fails.
type process struct {
	t    *testing.T
	args []string
	log  string
	cmd  *exec.Cmd
}

func start(t *testing.T, args ...string) *process {
	t.Helper()
	p := &process{t: t, args: args, log: filepath.Join(t.TempDir(), "log")}
	t.Cleanup(func() {
		p.kill()
		if text, _ := os.ReadFile(p.log); t.Failed() {
			t.Logf("the log of %s ends:\n%s", strings.Join(args[:2], " "), text[max(0, len(text)-6000):])
		}
	})
	p.start()
	return p
}

func (p *process) start() {
	p.t.Helper()
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	must(p.t, err)
	defer log.Close()
	p.cmd = exec.Command(p.args[0], p.args[1:]...)
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Setpgid: true}
	must(p.t, p.cmd.Start())
}

// kill ends the process and the programs that it runs. The servers of devices have groups of their own.
func (p *process) kill() {
	if p.cmd != nil && p.cmd.Process != nil {
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL)
		_ = p.cmd.Wait()
	}
	p.cmd = nil
}
