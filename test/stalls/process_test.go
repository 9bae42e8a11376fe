package stalls

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// targetProcess is the iser-target program, running with a configuration file.
type targetProcess struct {
	*rig.Process
	t                      testing.TB
	file, address, metrics string
}

// disk returns the table of a disk, with more keys if any are given.
func disk(lun int, path string, keys ...string) string {
	return fmt.Sprintf("[[target.disk]]\nlun = %d\npath = %q\n%s\n", lun, path, strings.Join(keys, "\n"))
}

func newTargetProcess(t testing.TB, tables ...string) *targetProcess {
	t.Helper()
	s := &targetProcess{t: t, file: filepath.Join(rig.MemoryDir(t), "target.toml"), address: rig.FreeAddress(t), metrics: rig.FreeAddress(t)}
	s.write(tables...)
	return s
}

func startTargetProcess(t testing.TB, tables ...string) *targetProcess {
	t.Helper()
	s := newTargetProcess(t, tables...)
	s.Process = rig.ServeProcess(t, "--config", s.file)
	return s
}

func (s *targetProcess) write(tables ...string) {
	const head = "version = 1\nstate_dir = 'state'\nmetrics = %q\n[[portal]]\nlisten = %q\n[[target]]\nname = %q\n"
	rig.Check(s.t, os.WriteFile(s.file, []byte(fmt.Sprintf(head, s.metrics, s.address, rig.TargetName)+strings.Join(tables, "")), 0o600))
}

// run runs a command that must succeed, and returns all that it prints.
func (s *targetProcess) run(args ...string) string {
	s.t.Helper()
	result := rig.Try(s.t, rig.Command(s.t, "iser-target", append(args, "--config", s.file)...))
	if result.Status != 0 {
		s.t.Fatalf("%q: %s", args, result.Stderr)
	}
	return result.Stdout + result.Stderr
}

func (s *targetProcess) reload(tables ...string) string {
	s.t.Helper()
	s.write(tables...)
	return s.run("reload")
}

func (s *targetProcess) status() (status target.Status) {
	s.t.Helper()
	rig.Check(s.t, json.Unmarshal([]byte(s.run("status", "--json", "--interval=0")), &status))
	return status
}

// get returns the status line and the body of a page on the metrics address.
func (s *targetProcess) get(path string) string {
	s.t.Helper()
	response, err := (&http.Client{Timeout: rig.Timeout, Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + s.metrics + path)
	rig.Check(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(s.t, err)
	return response.Status + "\n" + string(body)
}

func (s *targetProcess) login(name string) *rig.Peer { return login(s.t, s.address, name) }

func (s *targetProcess) awaitLog(text string) {
	s.t.Helper()
	rig.Eventually(s.t, fmt.Sprintf("the log says %q", text), func() bool { return strings.Contains(s.Log(), text) })
}

// kernelCounter returns a line of /proc/PID/status, such as Threads, or VmHWM in KiB.
func (s *targetProcess) kernelCounter(name string) (n int) {
	s.t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.PID()))
	rig.Check(s.t, err)
	_, after, _ := strings.Cut(string(text), "\n"+name+":")
	_, err = fmt.Sscan(after, &n)
	rig.Check(s.t, err)
	return n
}

func says(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}
