// Package jobs does an administrator's everyday jobs with the real programs. Its own tests do them in a
// folder, and test/ceph does them in a Ceph pool.
package jobs

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// Target prepares iser-target.
type Target func(t testing.TB, args ...string) *exec.Cmd

// PlainTarget is the [Target] that is built without tags.
func PlainTarget(t testing.TB, args ...string) *exec.Cmd {
	return rig.Command(t, "iser-target", args...)
}

// Site is a server with one pool.
type Site struct {
	Server  *rig.Process
	target  Target
	state   string
	restart func(testing.TB)
}

// Serve starts a server with a value for --pool, and waits until it answers.
func Serve(t testing.TB, target Target, pool string) *Site {
	t.Helper()
	s := &Site{target: target, state: rig.MemoryDir(t)}
	s.start(t, rig.FreeAddress(t), pool)
	return s
}

func (s *Site) start(t testing.TB, address, pool string) {
	t.Helper()
	args := []string{"serve", "--listen", address, "--iqn", rig.TargetName, "--state-dir", s.state, "--pool", pool}
	s.restart = func(t testing.TB) { s.start(t, address, pool) }
	s.Server = rig.Start(t, s.target(t, args...))
	rig.Eventually(t, "the server answers", func() bool { return s.try(t, "disk", "list").Status == 0 })
}

// crash kills the server, and starts it again until the given test ends.
func (s *Site) crash(t testing.TB) {
	t.Helper()
	s.Server.Kill()
	s.restart(t)
}

func (s *Site) try(t testing.TB, args ...string) rig.Result {
	t.Helper()
	return rig.Try(t, s.target(t, append(args, "--state-dir", s.state)...))
}

// Admin runs a command of iser-target that must succeed, and returns its output.
func (s *Site) Admin(t testing.TB, args ...string) string {
	t.Helper()
	result := s.try(t, args...)
	if result.Status != 0 {
		t.Fatalf("iser-target %q: %+v", args, result)
	}
	return result.Stdout
}

// Ask runs a command of iser-target with --json.
func Ask[T any](t testing.TB, s *Site, args ...string) T {
	t.Helper()
	return decode[T](t, s.Admin(t, append(args, "--json")...))
}

func decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	rig.Check(t, json.Unmarshal([]byte(text), &value))
	return value
}

// Refuses runs a command of iser-target that must fail, and say why.
func (s *Site) Refuses(t testing.TB, because string, args ...string) {
	t.Helper()
	if result := s.try(t, args...); result.Status == 0 || !strings.Contains(result.Stderr, because) {
		t.Errorf("iser-target %q: got %+v, want a refusal with %q", args, result, because)
	}
}

// Initiator returns the initiator name of a host.
func Initiator(host string) string { return rig.InitiatorName + "-" + host }

// AddHost adds a host with its [Initiator].
func (s *Site) AddHost(t testing.TB, host string) {
	t.Helper()
	s.Admin(t, "host", "add", host, "--initiator", Initiator(host))
}

// Export returns the iser+tcp URL of a new export.
func (s *Site) Export(t testing.TB, host, disk string, flags ...string) string {
	t.Helper()
	output := s.Admin(t, append([]string{"export", "add", disk, "--host", host}, flags...)...)
	for url := range strings.FieldsSeq(output) {
		if strings.HasPrefix(url, "iser+tcp://") {
			return url
		}
	}
	t.Fatalf("export add printed no iser+tcp URL:\n%s", output)
	return ""
}
