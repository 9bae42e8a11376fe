package attach

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// rotation is a disk under load, whose two ends have mutual CHAP secrets that are numbered by generation.
type rotation struct {
	t            *testing.T
	machine      *machine
	server       *rig.Process
	proxy        *rig.Proxy
	load         *load
	dir, address string
}

func newRotation(t *testing.T) *rotation {
	r := &rotation{t: t, machine: loopMachine(t), dir: t.TempDir(), address: rig.FreeAddress(t)}
	r.configure(1, 0)
	r.server = rig.ServeProcess(t, "--config", filepath.Join(r.dir, "target.toml"))
	r.proxy = rig.NewProxy(t, r.address)
	r.setHostSecret(1)
	r.setTargetProof(1)
	// The paths are relative, and the attachment's server runs in another folder.
	attach := r.machine.command("attach", "--frontend", "loop", "--chap-file", "chap", "--target-chap-file", "target-chap", urlOf("iscsi", r.proxy.Address))
	attach.Dir = r.dir
	result := rig.Try(t, attach)
	if result.Status != 0 {
		t.Fatalf("attach: %+v", result)
	}
	device := strings.TrimSpace(result.Stdout)
	r.load = startLoad(t, device, device)
	return r
}

func (r *rotation) write(name, format string, args ...any) {
	rig.Check(r.t, os.WriteFile(filepath.Join(r.dir, name), fmt.Appendf(nil, format, args...), 0o600))
}

func (r *rotation) setHostSecret(generation int) {
	r.write("chap", "host\nhost-secret-%d\n", generation)
}

func (r *rotation) setTargetProof(generation int) {
	r.write("target-chap", "target\ntarget-secret-%d\n", generation)
}

// configure writes the target's file. A previous generation of zero is none.
func (r *rotation) configure(current, previous int) {
	secrets := fmt.Sprintf("secret = 'host-secret-%d'\nmutual_secret = 'target-secret-%[1]d'\n", current)
	if previous != 0 {
		secrets += fmt.Sprintf("previous_secret = 'host-secret-%d'\nprevious_mutual_secret = 'target-secret-%[1]d'\n", previous)
	}
	r.write("target.toml", "version = 1\nstate_dir = 'state'\n[[portal]]\nlisten = %q\n[[target]]\nname = %q\n"+
		"[[target.disk]]\nlun = 0\npath = 'memory:8M'\n[[target.allow]]\nuser = 'host'\nmutual_user = 'target'\n%s", r.address, rig.TargetName, secrets)
}

// reload gives the target the second generation, and reports whether that has ended the host's sessions.
func (r *rotation) reload(previous int) (ended bool) {
	r.configure(2, previous)
	return strings.Contains(rig.Run(r.t, "iser-target", "reload", "--config", filepath.Join(r.dir, "target.toml")), "ended the sessions")
}

// reconnect cuts the connection, and waits until I/O flows on a new one.
func (r *rotation) reconnect() {
	r.t.Helper()
	before := r.machine.only().Paths[0].Reconnects
	r.proxy.Cut()
	rig.Eventually(r.t, "a new login", func() bool { return r.machine.only().Paths[0].Reconnects > before })
	r.load.progresses()
}

func (r *rotation) finish() {
	r.load.finish()
	log, err := os.ReadFile(filepath.Join(r.machine.state, "attach", r.machine.only().Name, "log"))
	rig.Check(r.t, err)
	if text := string(log) + r.server.Log(); strings.Contains(text, "-secret-") {
		r.t.Errorf("a secret is shown:\n%s", text)
	}
}

// These are the steps of docs/guides/changing-a-secret.md, with a lost connection after each.
func TestSecretsChangeWithThePreviousOnesKept(t *testing.T) {
	r := newRotation(t)
	if r.reload(1) {
		t.Error("adding the new secrets ended the session")
	}
	r.reconnect()
	r.setHostSecret(2)
	r.reconnect()
	r.setTargetProof(2)
	r.reconnect()
	if r.reload(0) {
		t.Error("the session still had the previous secret")
	}
	r.reconnect()
	r.finish()
}

func TestSecretsChangeOnTheHostFirst(t *testing.T) {
	r := newRotation(t)
	r.write("chap", "") // An editor has not finished saving it.
	r.reconnect()
	r.setHostSecret(2)
	r.setTargetProof(2)
	r.reconnect()
	if !r.reload(0) {
		t.Error("the old secret's session goes on")
	}
	r.load.progresses()
	r.finish()
}

func TestSecretsChangeOnTheTargetFirst(t *testing.T) {
	r := newRotation(t)
	r.reload(0)
	r.load.waits()
	rig.Eventually(t, "the old secret is refused", func() bool { return strings.Contains(r.server.Log(), "wrong CHAP") })
	r.setHostSecret(2)
	r.setTargetProof(2)
	r.finish()
}
