// Package admin tests iser-target as an administrator uses it: from its file, its signals and its
// package, and in place of another target.
package admin

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// site is a server with a configuration file, in a folder of its own.
type site struct {
	*rig.Process
	t                  *testing.T
	dir, file, address string
	metrics            string
}

// newSite writes a file in which body follows the target's name.
func newSite(t *testing.T, body string) *site {
	s := &site{t: t, dir: t.TempDir(), address: rig.FreeAddress(t), metrics: rig.FreeAddress(t)}
	s.file = s.path("target.toml")
	s.write(body)
	return s
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

func (s *site) write(body string) {
	const head = "version = 1\nstate_dir = 'state'\nmetrics = %q\npprof = true\n[[portal]]\nlisten = %q\n[[target]]\nname = %q\n"
	rig.Check(s.t, os.WriteFile(s.file, []byte(fmt.Sprintf(head, s.metrics, s.address, rig.TargetName)+body), 0o600))
}

func (s *site) start() *site {
	s.Process = rig.ServeProcess(s.t, "--config", s.file)
	return s
}

func (s *site) run(args ...string) rig.Result {
	return rig.Try(s.t, rig.Command(s.t, "iser-target", append(args, "--state-dir", s.path("state"))...))
}

// reload expects success, and returns what changed.
func (s *site) reload() string {
	s.t.Helper()
	result := s.run("reload")
	if result.Status != 0 {
		s.t.Fatalf("reload: %s", result.Stderr)
	}
	return result.Stdout
}

func (s *site) status() (status target.Status) {
	s.t.Helper()
	rig.Check(s.t, json.Unmarshal([]byte(s.run("status", "--json", "--interval=0").Stdout), &status))
	return status
}

func (s *site) login(name string) *rig.Peer {
	peer := rig.Connect(s.t, s.address)
	peer.Login(name, rig.TargetName)
	return peer
}

func (s *site) dial(scheme string, options initiator.Options) (*initiator.Disk, error) {
	options.InitiatorName = rig.InitiatorName
	disk, err := initiator.Dial(s.t.Context(), fmt.Sprintf("%s://%s/%s/0", scheme, s.address, rig.TargetName), options)
	if err == nil {
		s.t.Cleanup(func() { _ = disk.Close() })
	}
	return disk, err
}

// load keeps verified I/O running on the start of a disk. The returned function waits for some more I/O, stops the
// load, and checks that nothing failed or reconnected.
func load(t *testing.T, disk *initiator.Disk) (finish func()) {
	io := rig.StartLoad(t, disk, 4, 16<<10)
	return func() {
		io.Advance(t, 20)
		io.Stop(t)
		if path := disk.Paths()[0]; path.Reconnects != 0 {
			t.Errorf("the load had to reconnect: %+v", path)
		}
	}
}
