// Package inventory tests the management API's objects in this process: their rules, and what crashes,
// stalls, reloads and large numbers do to them.
package inventory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/inventory"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	mib       = 1 << 20
	blockSize = 512

	header      = "version = 1\nstate_dir = 'state'\n[[portal]]\nlisten = '127.0.0.1:0'\n"
	theTarget   = "[[target]]\nname = '" + rig.TargetName + "'\nexports = true\n"
	defaultPool = "[[pool]]\npath = 'pool'\n"
	otherPool   = "[[pool]]\nname = 'other'\npath = 'other'\n"
)

// testServer is a server, with its configuration file, its state directory and its pools in one folder.
type testServer struct {
	*inventory.Inventory
	t       testing.TB
	ctx     context.Context
	dir     string
	log     *rig.Output
	server  *target.Server
	manager *manager.Manager // It is nil if the pools are mocks.
	mocks   *mocks
	stop    func()
}

// prepareTestServer returns a server that has yet to start, with the pools "default" and "other".
func prepareTestServer(t testing.TB) *testServer { return prepareTestServerIn(t, rig.MemoryDir(t)) }

// testServerOnXFS starts a server that has all its files on one filesystem of 1 GiB.
func testServerOnXFS(t testing.TB) *testServer {
	s := prepareTestServerIn(t, rig.NewFilesystem(t, "xfs").Dir)
	s.start()
	return s
}

func prepareTestServerIn(t testing.TB, dir string) *testServer {
	s := &testServer{t: t, ctx: t.Context(), dir: dir, stop: func() {}}
	for _, name := range []string{"pool", "other"} {
		rig.Check(t, os.Mkdir(s.path(name), 0o700))
	}
	s.configure(theTarget + defaultPool + otherPool)
	t.Cleanup(func() { s.stop() })
	return s
}

// newTestServer starts a server whose pools are mocks, which make snapshots on any filesystem.
func newTestServer(t testing.TB) *testServer {
	s := prepareTestServer(t)
	s.mocks = new(mocks)
	s.start()
	return s
}

func (s *testServer) path(parts ...string) string {
	return filepath.Join(s.dir, filepath.Join(parts...))
}

func (s *testServer) configure(text string) {
	rig.Check(s.t, os.WriteFile(s.path("target.toml"), []byte(header+text), 0o600))
}

type noFileDisks struct{ inventory.FileDisks }

// start stops the server if that runs, and starts it.
func (s *testServer) start() {
	s.t.Helper()
	s.stop()
	log, output := rig.Logger(s.t, "target")
	s.log = output
	m := manager.New(func(readlink config.Readlink) (*config.Plan, error) {
		return config.Load(s.path("target.toml"), readlink)
	}, log)
	plan, err := m.Load(s.ctx)
	rig.Check(s.t, err)
	if s.mocks == nil {
		rig.Check(s.t, m.Start(s.ctx, plan, func() error { return nil }))
		s.manager, s.server, s.Inventory = m, m.Server(), m.Inventory()
		s.stop = sync.OnceFunc(func() {
			atOnce, cancel := context.WithCancel(s.ctx)
			cancel()
			rig.Check(s.t, m.Stop(atOnce))
		})
		return
	}
	inv := inventory.New(inventory.Options{Logger: log, FileDisks: noFileDisks{}, OpenPool: s.mocks.open})
	settings := plan.Server
	settings.Logger, settings.Prepare = log, func(server *target.Server) error { return inv.Start(s.ctx, server, plan) }
	server, err := target.Start(settings)
	rig.Check(s.t, err)
	s.server, s.Inventory = server, inv
	s.stop = sync.OnceFunc(func() {
		inv.Stop()
		_ = errors.Join(server.Close(), inv.Close()) // Some tests leave a disk that cannot be flushed.
	})
}

// must returns the result, or panics if there is an error. It takes no testing.T, so that a call's two results can
// be passed to it directly.
func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func errOf[T any](_ T, err error) error { return err }

// refused checks an error's code, and that its message has a text.
func (s *testServer) refused(err error, code api.Code, text string) {
	s.t.Helper()
	refusal, ok := err.(*api.Error) //nolint:errorlint // The inventory returns it unwrapped.
	if !ok || refusal.Code != code || !strings.Contains(refusal.Message, text) {
		s.t.Errorf("got %#v, want the code %q and %q", err, code, text)
	}
}

func initiatorOf(host string) string { return "iqn.2026-01.test.lab:" + host }

func hostNamed(name string) api.HostSettings {
	return api.HostSettings{Name: name, Initiators: []string{initiatorOf(name)}}
}

// provide exports a disk to a host, and first makes whichever of the two is lacking.
func (s *testServer) provide(disk, host string) api.Export {
	s.t.Helper()
	if errOf(s.Disk(s.ctx, disk)) != nil && !strings.Contains(disk, "@") {
		must(s.CreateDisk(s.ctx, api.NewDisk{Name: disk, Size: 4 * mib}))
	}
	must(s.AddHost(s.ctx, hostNamed(host)))
	return must(s.AddExport(s.ctx, api.NewExport{Disk: disk, Host: host}))
}

func (s *testServer) url(lun uint16) string { return s.server.ExportURLs(lun)[0] }

func (s *testServer) dial(e api.Export) *initiator.Disk {
	s.t.Helper()
	return rig.Dial(s.t, s.url(e.LUN), initiator.Options{InitiatorName: initiatorOf(e.Host)})
}

// mark fills a disk's first block with one byte, which markOf reads back.
func (s *testServer) mark(disk *initiator.Disk, value byte) {
	s.t.Helper()
	rig.Check(s.t, errOf(disk.WriteAt(slices.Repeat([]byte{value}, blockSize), 0)))
}

func (s *testServer) markOf(disk *initiator.Disk) byte {
	s.t.Helper()
	block := make([]byte, blockSize)
	rig.Check(s.t, errOf(disk.ReadAt(block, 0)))
	return block[0]
}

func (s *testServer) awaitHealth(disk, health string) {
	s.t.Helper()
	rig.Eventually(s.t, disk+" is "+health, func() bool { return must(s.Disk(s.ctx, disk)).Health == health })
}

// files lists the files under some of the server's folders.
func (s *testServer) files(folders ...string) (names []string) {
	for _, folder := range folders {
		_ = fs.WalkDir(os.DirFS(s.dir), folder, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() { // A folder that is absent has none.
				names = append(names, path)
			}
			return nil
		})
	}
	return names
}

// summary describes all objects, and each file of the pools with its size and its first byte.
func (s *testServer) summary() string {
	var text strings.Builder
	for _, d := range must(s.Disks(s.ctx)) {
		fmt.Fprintln(&text, "disk", d.Name, d.Pool, d.Size, d.From, d.Limit, d.Health)
	}
	for _, snapshot := range must(s.Snapshots(s.ctx, "")) {
		fmt.Fprintln(&text, "snapshot", snapshot.Name, snapshot.Size)
	}
	for _, h := range must(s.Hosts(s.ctx)) {
		fmt.Fprintln(&text, "host", h.Name, h.Initiators, h.CHAPUser, h.Limit)
	}
	for _, e := range must(s.Exports(s.ctx)) {
		fmt.Fprintln(&text, "export", e.Disk, e.Host, e.LUN, e.ReadOnly, e.Shared)
	}
	for _, name := range s.files("pool", "other") {
		content, _ := os.ReadFile(s.path(name)) // It may be on its way out.
		fmt.Fprintf(&text, "%s %d %.1x\n", name, len(content), content)
	}
	fmt.Fprintln(&text, s.files("state/inventory/images", "state/inventory/hosts"))
	return text.String()
}

// awaitSummary waits until whatever was in progress has left the server as it is described.
func (s *testServer) awaitSummary(want string) {
	s.t.Helper()
	var got string
	defer func() {
		if got != want {
			s.t.Logf("got:\n%swant:\n%s", got, want)
		}
	}()
	rig.Eventually(s.t, "the server is as described", func() bool {
		got = s.summary()
		return got == want
	})
}
