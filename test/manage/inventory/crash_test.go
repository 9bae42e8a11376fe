package inventory

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

type step struct {
	name string
	do   func(*testServer) error
}

// lifeCycle has each kind of change, and leaves nothing behind.
var lifeCycle = []step{
	{"add a host", func(s *testServer) error { return errOf(s.AddHost(s.ctx, hostNamed("h"))) }},
	{"limit it", func(s *testServer) error {
		return errOf(s.LimitHost(s.ctx, "h", api.LimitChange{IOPS: new(int64(9000))}))
	}},
	{"create", func(s *testServer) error { return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "a", Size: 4096})) }},
	{"create elsewhere", func(s *testServer) error {
		return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "b", Size: 4096, Pool: "other"}))
	}},
	{"export", func(s *testServer) error { return errOf(s.AddExport(s.ctx, api.NewExport{Disk: "a", Host: "h"})) }},
	{"grow", func(s *testServer) error { return errOf(s.ResizeDisk(s.ctx, "a", 8192)) }},
	{"limit", func(s *testServer) error {
		return errOf(s.LimitDisk(s.ctx, "a", api.LimitChange{IOPS: new(int64(9000))}))
	}},
	{"snapshot", func(s *testServer) error { return errOf(s.CreateSnapshots(s.ctx, []string{"a@s", "b@s"})) }},
	{"clone", func(s *testServer) error { return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "c", From: "a@s"})) }},
	{"grow a closed disk", func(s *testServer) error { return errOf(s.ResizeDisk(s.ctx, "c", 16384)) }},
	{"unexport", func(s *testServer) error { return s.RemoveExport(s.ctx, "a", "h") }},
	{"revert", func(s *testServer) error { return errOf(s.RevertSnapshot(s.ctx, "a@s")) }},
	{"delete a snapshot", func(s *testServer) error { return s.DeleteSnapshot(s.ctx, "a@s") }},
	{"delete its twin", func(s *testServer) error { return s.DeleteSnapshot(s.ctx, "b@s") }},
	{"delete", func(s *testServer) error { return s.DeleteDisk(s.ctx, "a") }},
	{"delete elsewhere", func(s *testServer) error { return s.DeleteDisk(s.ctx, "b") }},
	{"delete the clone", func(s *testServer) error { return s.DeleteDisk(s.ctx, "c") }},
	{"remove the host", func(s *testServer) error { return s.RemoveHost(s.ctx, "h") }},
}

// scribble gives the disk "a" other contents than its snapshot has, so that a revert shows.
func (s *testServer) scribble(next step) {
	if next.name == "revert" {
		rig.Check(s.t, os.WriteFile(s.path("pool", "a.disk"), slices.Repeat([]byte{1}, 8192), 0o600))
	}
}

// crashCopy returns a server, yet to be started, with the files that kill -9 would leave now.
func (s *testServer) crashCopy() *testServer {
	c := prepareTestServer(s.t)
	c.mocks = new(mocks)
	for _, name := range s.files("pool", "other", "state") {
		if content, err := os.ReadFile(s.path(name)); err == nil { // The steps of another disk may remove one.
			rig.Check(s.t, os.MkdirAll(c.path(name, ".."), 0o700))
			rig.Check(s.t, os.WriteFile(c.path(name), content, 0o600))
		}
	}
	return c
}

// The crashes come before, in the middle of and after each call into a pool, which is between each two
// writes of a record. test/faults shows that a crash leaves one such write whole or absent.
func TestCrashLeavesAChangeWholeOrAbsent(t *testing.T) {
	t.Parallel()
	s, outcomes := newTestServer(t), map[bool]int{}
	for _, step := range lifeCycle {
		s.scribble(step)
		var mu sync.Mutex
		crashes := map[call]*testServer{}
		s.mocks.intercept(func(c call) error {
			mu.Lock()
			defer mu.Unlock()
			if c.method != "Space" && crashes != nil {
				crashes[c] = s.crashCopy()
			}
			return nil
		})
		absent := s.summary()
		rig.Check(t, step.do(s))
		mu.Lock()
		found := crashes
		crashes = nil
		mu.Unlock()
		found[call{method: "the answer"}] = s.crashCopy()
		rig.Check(t, step.do(s)) // This waits for whatever the first has left running.
		whole := s.summary()

		for c, crashed := range found {
			crashed.start()
			var got string
			rig.Eventually(t, fmt.Sprintf("%q is whole or absent after a crash at %+v", step.name, c), func() bool {
				got = crashed.summary()
				return got == whole || got == absent && c.method != "the answer"
			})
			outcomes[got == whole]++
			rig.Check(t, step.do(crashed))
			crashed.awaitSummary(whole)
			crashed.stop()
		}
	}
	if outcomes[false] == 0 || outcomes[true] <= len(lifeCycle) {
		t.Errorf("the crashes have left %d changes absent and %d whole", outcomes[false], outcomes[true])
	}
	if left := s.files("pool", "other", "state/disks", "state/inventory/images", "state/inventory/hosts"); len(left) > 0 {
		t.Errorf("the life cycle has left %q", left)
	}
}

func TestCrashAmongTheRenamesOfAGroupLeavesNoSnapshot(t *testing.T) {
	t.Parallel()
	s, names := newTestServer(t), []string{"a@s", "b@s", "c@s"}
	for _, name := range []string{"a", "b", "c"} {
		must(s.CreateDisk(s.ctx, api.NewDisk{Name: name, Size: 4096}))
	}
	absent := s.summary()
	must(s.CreateSnapshots(s.ctx, names))
	for lacking := 1; lacking < 1<<len(names); lacking++ {
		crashed := s.crashCopy()
		for i, name := range names {
			if path := crashed.path("state/inventory/images", name); lacking>>i&1 == 1 {
				rig.Check(t, os.Rename(path+".json", path+".creating"))
			}
		}
		rig.Check(t, os.WriteFile(crashed.path("state/inventory/images/.d.creating123456"), []byte("{"), 0o600))
		crashed.start()
		crashed.awaitSummary(absent)
		crashed.stop()
	}
}

// Each call into a pool fails in turn, before or after its effect. Asking again must then succeed.
func TestFailedChangeCanBeRepeated(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	for _, step := range lifeCycle {
		s.scribble(step)
		origin, absent := s.crashCopy(), s.summary()
		var calls sync.Map
		s.mocks.intercept(func(c call) error {
			if !slices.Contains([]string{"Space", "Sync"}, c.method) {
				calls.Store(c, nil)
			}
			return nil
		})
		rig.Check(t, step.do(s))
		rig.Check(t, step.do(s))
		whole := s.summary()
		for failing := range calls.Range {
			trial := origin.crashCopy()
			trial.start()
			trial.mocks.fail(syscall.EIO, func(c call) bool { return c == failing })
			trial.refused(step.do(trial), api.Internal, "input/output error")
			trial.mocks.restore()
			if strings.HasPrefix(step.name, "create") || step.name == "clone" || step.name == "snapshot" || step.name == "export" {
				trial.awaitSummary(absent)
			}
			rig.Check(t, step.do(trial))
			trial.awaitSummary(whole)
			trial.stop()
		}
	}
}

func TestDamagedRecordCostsOnlyItsObject(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	s.provide("sound", "a")
	s.provide("damaged", "a")
	s.provide("orphan", "newer")
	want, saved := s.summary(), map[string][]byte{}
	s.stop()
	for name, text := range map[string]string{"images/damaged.json": `{"version": 1, "sta`, "hosts/newer.json": `{"version": 99, "state": {}}`} {
		path := s.path("state/inventory", name)
		saved[path] = must(os.ReadFile(path))
		rig.Check(t, os.WriteFile(path, []byte(text), 0o600))
	}
	s.start()
	s.mark(s.dial(s.provide("sound", "a")), 0)
	if listed := must(s.Disks(s.ctx))[0]; listed.Health != "missing" || !strings.Contains(listed.Reason, "damaged.json") {
		t.Errorf("the disk is listed as %+v", listed)
	}
	s.refused(errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "damaged", Size: mib})), api.Internal, "damaged.json")
	s.refused(s.DeleteDisk(s.ctx, "damaged"), api.Internal, "damaged.json")
	s.refused(errOf(s.AddHost(s.ctx, hostNamed("newer"))), api.Internal, "version 99")
	s.refused(errOf(s.AddExport(s.ctx, api.NewExport{Disk: "orphan", Host: "a"})), api.InUse, "newer")
	s.stop()
	for path, text := range saved {
		rig.Check(t, os.WriteFile(path, text, 0o600))
	}
	s.start()
	s.awaitSummary(want)

	// An export must not pass to another host that gets the name of one whose record was removed.
	s.stop()
	rig.Check(t, os.Remove(s.path("state/inventory/hosts/newer.json")))
	s.start()
	must(s.AddHost(s.ctx, hostNamed("newer")))
	s.start()
	if h := must(s.Host(s.ctx, "newer")); len(h.Exports) > 0 {
		t.Errorf("the new host has %+v", h.Exports)
	}
}
