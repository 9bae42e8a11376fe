package target

import (
	"net"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/target/backend"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// sized is a backend whose size a test can change.
type sized struct {
	backend.Backend
	size int64
}

func (s *sized) Size() int64 { return s.size }

func newSized(size int64) *sized { return &sized{backend.NewNull(1 << 30), size} }

func configOf(stateDir string, disks ...Disk) Config {
	return Config{StateDir: stateDir, Portals: []Portal{{Address: "127.0.0.1:0"}}, Targets: []Target{{Name: testTarget, Disks: disks}}}
}

func start(t *testing.T, config Config) *Server {
	t.Helper()
	s, err := Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func TestReloadListsItsChanges(t *testing.T) {
	kept, grown := Disk{Name: "kept", Backend: newSized(4096)}, newSized(4096)
	s := start(t, configOf("", kept, Disk{LUN: 1, Backend: grown}, Disk{LUN: 2, Name: "late"}, Disk{LUN: 3}))
	before := s.Status().Disks

	grown.size = 8192 + 100
	next := configOf("", kept, Disk{LUN: 1, Backend: grown}, Disk{LUN: 2, Name: "late", Backend: newSized(512)}, Disk{LUN: 4, Name: "new"})
	next.Targets[0].Access = []Rule{{Initiator: "iqn.a"}}
	changes, err := s.Reload(next)
	want := []string{
		"changed access to " + testTarget,
		"removed LUN 3 of " + testTarget,
		"resized LUN 1 of " + testTarget + " from 4096 to 8192 bytes",
		"changed LUN 2 of " + testTarget + `: "late"`,
		"added LUN 4 of " + testTarget + `: "new"`,
	}
	if err != nil || !slices.Equal(changes, want) {
		t.Fatalf("got %q, %v; want %q", changes, err, want)
	}
	if late := s.Status().Disks[2]; before[2].Ready || !late.Ready || late.NAA != before[2].NAA {
		t.Errorf("a disk that became ready went from %+v to %+v", before[2], late)
	}
	if changes, err = s.Reload(next); err != nil || len(changes) > 0 {
		t.Errorf("the same again gave %q, %v", changes, err)
	}
}

func TestFailedReloadChangesNothing(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	store := newSized(8192)
	s := start(t, configOf("", Disk{Backend: store}))
	before, addr := s.Status(), s.Addrs()[0]

	// The first portal needs the port of the one that it replaces.
	moved := configOf("", Disk{Backend: store}, Disk{LUN: 1, Backend: newSized(512)})
	moved.Portals = []Portal{{Address: addr.String()}, {Address: taken.Addr().String()}}
	for says, c := range map[string]struct {
		size   int64
		config Config
	}{
		"shrink":          {4096, configOf("", Disk{Backend: store})},
		"one block":       {1 << 20, configOf("", Disk{Backend: store}, Disk{LUN: 1, Backend: newSized(1)})},
		"in use":          {1 << 20, moved},
		"state directory": {1 << 20, configOf(t.TempDir(), Disk{Backend: store})},
	} {
		store.size = c.size
		if _, err := s.Reload(c.config); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an error that says %q", err, says)
		}
		if after := s.Status(); !reflect.DeepEqual(after.Disks, before.Disks) {
			t.Errorf("%s: the disks went from %+v to %+v", says, before.Disks, after.Disks)
		}
		conn, err := net.Dial("tcp", addr.String())
		if err != nil {
			t.Fatalf("%s: %v", says, err)
		}
		conn.Close()
	}

	store.size = 4096
	moved.Portals, moved.Targets[0].Disks[0].AllowShrink = moved.Portals[:1], true
	if _, err := s.Reload(moved); err != nil || s.Status().Disks[0].Size != 4096 || s.Addrs()[0] != addr {
		t.Errorf("a reload that may shrink gave %v, %+v at %v", err, s.Status().Disks, s.Addrs())
	}
}

func TestStateDirectoryHasOneServerAndKeepsIdentities(t *testing.T) {
	config := configOf(t.TempDir(), Disk{Name: "/a/disk.img"}, Disk{LUN: 1, Name: "/b/disk.img"})
	s := start(t, config)
	before := s.Status().Disks
	if before[0].NAA == before[1].NAA || before[0].Serial == before[1].Serial {
		t.Errorf("two disks share an identity: %+v", before)
	}
	if _, err := Start(config); err == nil || !strings.Contains(err.Error(), "in use by another server") {
		t.Errorf("a second server got %v", err)
	}
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	if after := start(t, config).Status().Disks; !reflect.DeepEqual(after, before) {
		t.Errorf("after a restart the disks are %+v, not %+v", after, before)
	}
}
