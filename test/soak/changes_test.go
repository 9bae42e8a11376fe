package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

// The pool's disk that has clients, and their host.
const steadyDisk, steadyHost = "steady", "clients"

// administrator changes the target that is a process, through its API, in a cycle that leaves nothing behind.
type administrator struct {
	*api.Client
	world *world
	pool  string

	cycle []apiChange
	next  int
}

// apiChange is one step of the cycle. The first round notes what it leads to, and how long it takes.
type apiChange struct {
	name    string
	do      func(context.Context) error
	leadsTo string
	took    time.Duration
}

func errOf[T any](_ T, err error) error { return err }

// newAdministrator also gives the world a client of a pool's disk for each scheme.
func newAdministrator(w *world, stateDir, pool string, schemes []string) *administrator {
	a, ctx := &administrator{Client: api.Local(stateDir), world: w, pool: pool}, w.t.Context()
	rig.Check(w.t, errOf(a.AddHost(ctx, api.HostSettings{Name: steadyHost, Initiators: []string{rig.InitiatorName}})))
	rig.Check(w.t, errOf(a.CreateDisk(ctx, api.NewDisk{Name: steadyDisk, Size: int64(len(schemes)) * regionSize})))
	export, err := a.AddExport(ctx, api.NewExport{Disk: steadyDisk, Host: steadyHost})
	rig.Check(w.t, err)
	behind, err := os.Open(filepath.Join(pool, steadyDisk+config.PoolSuffix))
	rig.Check(w.t, err)
	w.t.Cleanup(func() { behind.Close() })
	for i, scheme := range schemes {
		w.clients = append(w.clients, &client{
			world: w, url: url(scheme, w.processAddress, int(export.LUN)), isid: initiator.NewISID(),
			load: verified.New(*seed, int64(i)*regionSize, depth), storage: behind,
		})
	}
	pools, err := a.Pools(ctx)
	rig.Check(w.t, err)
	a.plan(pools[0].Snapshots)
	for i := range a.cycle {
		began := time.Now()
		a.advance()
		a.cycle[i].took, a.cycle[i].leadsTo = time.Since(began), a.summary()
	}
	return a
}

func (a *administrator) plan(withSnapshots bool) {
	add := func(name string, do func(context.Context) error) {
		a.cycle = append(a.cycle, apiChange{name: name, do: do})
	}
	create := func(d api.NewDisk) {
		add("create "+d.Name, func(ctx context.Context) error { return errOf(a.CreateDisk(ctx, d)) })
	}
	lend := func(disk, host string, meanwhile func()) {
		add("export "+disk, func(ctx context.Context) error { return errOf(a.AddExport(ctx, api.NewExport{Disk: disk, Host: host})) })
		meanwhile()
		add("unexport "+disk, func(ctx context.Context) error { return a.RemoveExport(ctx, disk, host) })
	}
	limit := func(iops int64) {
		add("limit", func(ctx context.Context) error {
			return errOf(a.LimitDisk(ctx, steadyDisk, api.LimitChange{IOPS: &iops}))
		})
	}
	add("add a host", func(ctx context.Context) error {
		return errOf(a.AddHost(ctx, api.HostSettings{Name: "guest", Initiators: []string{rig.InitiatorName + "-guest"}}))
	})
	create(api.NewDisk{Name: "passing", Size: 1 << 20})
	lend("passing", steadyHost, func() {
		add("grow", func(ctx context.Context) error { return errOf(a.ResizeDisk(ctx, "passing", 2<<20)) })
	})
	limit(2000)
	if withSnapshots {
		group := []string{steadyDisk + "@s", "passing@s"}
		add("snapshot", func(ctx context.Context) error { return errOf(a.CreateSnapshots(ctx, group)) })
		lend(group[0], "guest", func() { create(api.NewDisk{Name: "clone", From: group[0]}) })
		add("revert", func(ctx context.Context) error { return errOf(a.RevertSnapshot(ctx, group[1])) })
		for _, name := range group {
			add("delete "+name, func(ctx context.Context) error { return a.DeleteSnapshot(ctx, name) })
		}
		add("delete clone", func(ctx context.Context) error { return a.DeleteDisk(ctx, "clone") })
	}
	limit(0)
	add("delete passing", func(ctx context.Context) error { return a.DeleteDisk(ctx, "passing") })
	add("remove the host", func(ctx context.Context) error { return a.RemoveHost(ctx, "guest") })
}

// summary describes the objects, and the files in the pool with their sizes.
func (a *administrator) summary() string {
	t, ctx := a.world.t, a.world.t.Context()
	disks, diskErr := a.Disks(ctx)
	snapshots, snapshotErr := a.Snapshots(ctx, "")
	hosts, hostErr := a.Hosts(ctx)
	files, fileErr := os.ReadDir(a.pool)
	rig.Check(t, errors.Join(diskErr, snapshotErr, hostErr, fileErr))
	var text strings.Builder
	for _, d := range slices.DeleteFunc(disks, func(d api.Disk) bool { return d.Owner == api.OwnerFile }) {
		fmt.Fprintln(&text, d.Name, d.Size, d.Limit, len(d.Exports))
	}
	for _, s := range snapshots {
		fmt.Fprintln(&text, s.Name, len(s.Exports))
	}
	for _, h := range hosts {
		fmt.Fprintln(&text, h.Name, len(h.Exports))
	}
	for _, file := range files {
		if info, err := file.Info(); err == nil { // It may be on its way out.
			fmt.Fprintln(&text, file.Name(), info.Size())
		}
	}
	return text.String()
}

// advance makes the next change, and asks again for as long as storage is too slow for it.
func (a *administrator) advance() {
	t, change := a.world.t, a.cycle[a.next]
	rig.Eventually(t, change.name+" is answered", func() bool {
		err := change.do(t.Context())
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Code == api.Unavailable {
			return false
		}
		rig.Check(t, err)
		return true
	})
	a.next = (a.next + 1) % len(a.cycle)
	a.world.changes.Made++
	if got := a.summary(); change.leadsTo != "" && got != change.leadsTo {
		t.Fatalf("%s has led to\n%sin place of\n%s", change.name, got, change.leadsTo)
	}
}

func (a *administrator) makeChanges() {
	for range 1 + a.world.random.IntN(len(a.cycle)) {
		a.advance()
	}
}

// killDuringChange kills the target at some point of a change, which must then be whole or absent.
func (a *administrator) killDuringChange() {
	w, change := a.world, a.cycle[a.next]
	absent := a.cycle[(a.next+len(a.cycle)-1)%len(a.cycle)].leadsTo
	answer := make(chan error, 1)
	go func() { answer <- change.do(w.t.Context()) }()
	time.Sleep(time.Duration(w.random.Int64N(int64(change.took) + 1)))
	w.process.Kill()
	answered := <-answer == nil
	w.process.Restart()
	w.await(change.name+" is whole, or absent if it had no answer", func() bool {
		got := a.summary()
		return got == change.leadsTo || got == absent && !answered
	})
	w.changes.Kills++
	if !answered {
		w.changes.Unanswered++
	}
	a.advance()
}
