package inventory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

// giveUp makes a request, stops waiting for it once a condition holds, and returns its error.
func (s *testServer) giveUp(condition func() bool, request func(context.Context) error) error {
	s.t.Helper()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	answer := make(chan error, 1)
	go func() { answer <- request(ctx) }()
	rig.Eventually(s.t, "the request has stalled", condition)
	cancel()
	return <-answer
}

// briefly returns a context for a request that must not succeed, however long it is given.
func (s *testServer) briefly() context.Context {
	ctx, cancel := context.WithTimeout(s.ctx, 100*time.Millisecond)
	s.t.Cleanup(cancel)
	return ctx
}

func TestRemoveExportWaitsUntilTheHostIsFenced(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	disk := s.dial(s.provide("d", "a"))
	must(s.AddHost(s.ctx, hostNamed("b")))
	waiting, resume := s.mocks.stall(t, before("WriteAt"))
	var writer sync.WaitGroup
	defer writer.Wait()
	defer resume()
	writer.Go(func() { _, _ = disk.WriteAt([]byte(strings.Repeat("\x01", blockSize)), 0) }) // It may fail or not.
	rig.Eventually(t, "the write has reached storage", func() bool { return waiting.Load() > 0 })

	isStored := func() bool {
		return strings.Contains(string(must(os.ReadFile(s.path("state/inventory/exports/a@0.json")))), "freed")
	}
	s.refused(s.giveUp(isStored, func(ctx context.Context) error { return s.RemoveExport(ctx, "d", "a") }), api.Unavailable, "ask again")
	s.refused(s.RemoveExport(s.briefly(), "d", "a"), api.Unavailable, "ask again")
	s.refused(errOf(s.AddExport(s.briefly(), api.NewExport{Disk: "d", Host: "b"})), api.Unavailable, "ask again")
	s.refused(s.RemoveHost(s.ctx, "a"), api.InUse, "exports")
	s.dial(s.provide("another", "a")) // The host's other disks do not wait.

	resume()
	rig.Check(t, s.RemoveExport(s.ctx, "d", "a"))
	if landed := must(os.ReadFile(s.path("pool", "d.disk")))[0]; landed != 1 {
		t.Error("the removal has returned before the write")
	}
}

func TestSnapshotThatCannotHoldFailsWhole(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	stalled, sound := s.dial(s.provide("stalled", "a")), s.dial(s.provide("sound", "a"))
	load, want := rig.StartLoad(t, stalled, 1, blockSize), must(s.Disks(s.ctx))
	waiting, resume := s.mocks.stall(t, func(c call) bool { return c.method == "WriteAt" && c.image.Disk == "stalled" })
	rig.Eventually(t, "a write has reached storage", func() bool { return waiting.Load() > 0 })
	s.refused(errOf(s.CreateSnapshots(s.ctx, []string{"stalled@s", "sound@s"})), api.Unavailable, "within 5s")
	s.mark(sound, 1)
	resume()
	load.Advance(t, 10)
	load.Stop(t)
	rig.Eventually(t, "nothing is left of the snapshots", func() bool { return len(s.files("pool", "state/inventory/images")) == 2*len(want) })
}

func TestStalledPoolCostsOnlyItsOwnDisks(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	must(s.CreateDisk(s.ctx, api.NewDisk{Name: "far", Size: mib, Pool: "other"}))
	s.provide("far", "a")
	near := s.dial(s.provide("near", "a"))

	// A copy stalls while both disks are held.
	waiting, resume := s.mocks.stall(t, func(c call) bool { return c.pool == "other" && c.method == "Snapshot" })
	s.refused(s.giveUp(func() bool {
		if waiting.Load() > 0 {
			s.mark(near, 1)
		}
		return waiting.Load() > 0
	}, func(ctx context.Context) error { return errOf(s.CreateSnapshots(ctx, []string{"near@s", "far@s"})) }), api.Unavailable, "ask again")
	must(s.ResizeDisk(s.ctx, "near", 8*mib))
	resume()
	rig.Eventually(t, "nothing is left of the snapshots", func() bool { return len(s.files("pool", "other")) == 2 })

	// Many requests cost a bounded number of threads.
	const requests, bound = 50, 16
	waiting, resume = s.mocks.stall(t, func(c call) bool { return c.pool == "other" && c.method == "Create" && !c.done })
	var creations sync.WaitGroup
	ctx, cancel := context.WithCancel(s.ctx)
	for i := range requests {
		creations.Go(func() {
			s.refused(errOf(s.CreateDisk(ctx, api.NewDisk{Name: fmt.Sprint("d", i), Size: mib, Pool: "other"})), api.Unavailable, "ask again")
		})
	}
	rig.Eventually(t, "the pool has all the calls that it may", func() bool { return waiting.Load() >= bound })
	s.mark(s.dial(s.provide("new", "a")), 1)
	if d := must(s.Disk(s.ctx, "far")); d.Allocated != nil || waiting.Load() != bound {
		t.Errorf("the stalled pool has %d calls, and its disk is %+v", waiting.Load(), d)
	}
	cancel()
	creations.Wait()
	resume()
	rig.Eventually(t, "each disk is whole or absent", func() bool {
		disks := len(must(s.Disks(s.ctx)))
		return disks == 3+bound && len(s.files("pool", "other", "state/inventory/images")) == 2*disks
	})
}

func TestStartGoesOnWithoutAStalledPool(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"OpenPool", "Open"} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			s := newTestServer(t)
			must(s.CreateDisk(s.ctx, api.NewDisk{Name: "far", Size: mib, Pool: "other"}))
			far, near := s.provide("far", "a"), s.provide("near", "a")
			s.mark(s.dial(far), 1)
			s.provide("lost", "a") // The attempts to open this one must not keep the start waiting.
			s.stop()
			rig.Check(t, os.Remove(s.path("pool", "lost.disk")))
			_, resume := s.mocks.stall(t, func(c call) bool { return c.pool == "other" && c.method == method })
			s.start()
			s.awaitHealth("near", "ready")
			s.mark(s.dial(near), 1)
			if d := must(s.Disk(s.ctx, "far")); d.Health != "missing" || len(d.Exports) != 1 {
				t.Errorf("the stalled pool's disk is %+v", d)
			}
			if warning := must(s.Pools(s.ctx))[1].Warning; method == "OpenPool" && !strings.Contains(warning, "does not answer") {
				t.Errorf("the pool's warning is %q", warning)
			}
			resume()
			s.awaitHealth("far", "ready")
			if got := s.markOf(s.dial(far)); got != 1 {
				t.Errorf("the disk has the mark %d", got)
			}
		})
	}
}

func TestNearlyFullPoolIsWarnedOf(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	s.mocks.space.Store(&pool.Space{Allocated: 90 * mib, Free: 10 * mib})
	rig.Eventually(t, "the log has a warning", func() bool { return strings.Contains(s.log.String(), "90% full") })
	rig.Eventually(t, "the pool has a warning", func() bool { return strings.Contains(must(s.Pools(s.ctx))[0].Warning, "90% full") })
	if d := must(s.CreateDisk(s.ctx, api.NewDisk{Name: "d", Size: 1 << 30})); len(d.Warnings) != 1 || must(s.Pools(s.ctx))[0].Provisioned != 1<<30 {
		t.Errorf("the disk is %+v, and the pools are %+v", d, must(s.Pools(s.ctx)))
	}
}

func TestFullPoolRefusesAndChangesNothing(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	must(s.CreateDisk(s.ctx, api.NewDisk{Name: "d", Size: mib}))
	must(s.CreateSnapshots(s.ctx, []string{"d@s"}))
	want := s.summary()
	s.mocks.fail(syscall.ENOSPC, func(c call) bool {
		return after("Create")(c) || after("Clone")(c) || after("Snapshot")(c) || before("Grow")(c) || before("Revert")(c)
	})
	for _, err := range []error{
		errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "new", Size: mib})), errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "new", From: "d@s"})),
		errOf(s.CreateSnapshots(s.ctx, []string{"d@new"})), errOf(s.ResizeDisk(s.ctx, "d", 2*mib)), errOf(s.RevertSnapshot(s.ctx, "d@s")),
	} {
		s.refused(err, api.Full, "space")
	}
	s.awaitSummary(want)
	s.start()
	s.awaitSummary(want)
}

func TestSpaceCanBeFreedWhenTheStateDirectoryIsFullToo(t *testing.T) {
	t.Parallel()
	s := testServerOnXFS(t)
	s.provide("d", "a")
	must(s.CreateSnapshots(s.ctx, []string{"d@s"}))
	filler := must(os.Create(s.path("filler")))
	defer filler.Close()
	for offset, size := int64(0), int64(1<<29); size >= 4096; {
		if syscall.Fallocate(int(filler.Fd()), 0, offset, size) == nil {
			offset += size
		} else {
			size /= 2
		}
	}
	s.refused(errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "new", Size: mib})), api.Full, "space")
	rig.Check(t, errors.Join(s.RemoveExport(s.ctx, "d", "a"), s.DeleteSnapshot(s.ctx, "d@s"), s.DeleteDisk(s.ctx, "d")))
	if left := s.files("pool", "state/disks", "state/inventory/images"); len(left) > 0 {
		t.Errorf("the deletions have left %q", left)
	}
}

func TestDiskIsNotServedUntilItsRevertHasFinished(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	s.mark(s.dial(s.provide("d", "a")), 1)
	must(s.CreateSnapshots(s.ctx, []string{"d@s"}))
	rig.Check(t, s.RemoveExport(s.ctx, "d", "a"))
	s.mocks.fail(syscall.EIO, after("empty"))
	s.refused(errOf(s.RevertSnapshot(s.ctx, "d@s")), api.Internal, "keeps trying")
	s.refused(errOf(s.AddExport(s.ctx, api.NewExport{Disk: "d", Host: "a"})), api.Internal, "reverted")
	s.refused(errOf(s.CreateSnapshots(s.ctx, []string{"d@half"})), api.Internal, "reverted")
	s.refused(s.DeleteSnapshot(s.ctx, "d@s"), api.Internal, "reverted")
	s.mocks.restore()
	s.awaitHealth("d", "idle")
	if got := s.markOf(s.dial(s.provide("d", "a"))); got != 1 {
		t.Errorf("the disk has the mark %d", got)
	}
}

func TestReopenRecoversAFailedFlush(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	e := s.provide("d", "a")
	disk := s.dial(e)
	rig.Check(t, disk.Reservations().Register(s.ctx, 7, false))
	s.mark(disk, 1)
	s.mocks.fail(syscall.EIO, before("Sync"))
	s.refused(errOf(s.CreateSnapshots(s.ctx, []string{"d@s"})), api.Internal, "flush")
	s.mocks.restore()
	s.awaitHealth("d", "failed")
	if d := must(s.ReopenDisk(s.ctx, "d")); d.Health != "ready" || len(d.Warnings) != 1 {
		t.Errorf("the reopened disk is %+v", d)
	}
	s.mark(disk, 2)
	must(s.CreateSnapshots(s.ctx, []string{"d@s"}))
	if keys := must(disk.Reservations().Status(s.ctx)).Keys; len(keys) != 1 {
		t.Errorf("the keys are %v", keys)
	}
}

func TestFrozenFilesystemFailsASnapshotAndHoldsNoIO(t *testing.T) {
	t.Parallel()
	filesystem := rig.NewFilesystem(t, "xfs")
	s := prepareTestServer(t)
	rig.Check(t, errors.Join(os.Remove(s.path("other")), os.Symlink(filesystem.Dir, s.path("other"))))
	s.start()
	must(s.CreateDisk(s.ctx, api.NewDisk{Name: "far", Size: mib, Pool: "other"}))
	far := s.dial(s.provide("far", "a"))
	s.mark(far, 1)
	thaw := filesystem.Freeze()
	s.refused(errOf(s.CreateSnapshots(s.ctx, []string{"far@s"})), api.Unavailable, "within 5s")
	s.mark(s.dial(s.provide("near", "a")), s.markOf(far))
	thaw()
	if taken := must(s.CreateSnapshots(s.ctx, []string{"far@s"})); len(taken.Warnings) > 0 || taken.Pause == 0 {
		t.Errorf("the second attempt gives %+v", taken)
	}
}
