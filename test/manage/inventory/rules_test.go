package inventory

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestRefusalsChangeNothing(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	ctx := s.ctx
	s.provide("used", "a")
	must(s.AddHost(ctx, hostNamed("b")))
	must(s.CreateDisk(ctx, api.NewDisk{Name: "idle", Size: mib}))
	must(s.CreateSnapshots(ctx, []string{"used@s"}))
	must(s.CreateSnapshots(ctx, []string{"idle@s"}))
	s.provide("idle@s", "b")
	for _, name := range []string{"foreign.disk", "idle@foreign.disk"} {
		rig.Check(t, os.WriteFile(s.path("pool", name), []byte("not ours"), 0o600))
	}
	want := s.summary()

	create := func(d api.NewDisk) error { return errOf(s.CreateDisk(ctx, d)) }
	snapshot := func(names ...string) error { return errOf(s.CreateSnapshots(ctx, names)) }
	export := func(e api.NewExport) error { return errOf(s.AddExport(ctx, e)) }
	for _, name := range []string{"", ".", "..", "../x", "a/b", "/etc/x", ".hidden", "-x", "a b", "a\n", "a\x00", "é", strings.Repeat("x", 101)} {
		for _, err := range []error{
			create(api.NewDisk{Name: name, Size: mib}), create(api.NewDisk{Name: "new", From: "used@" + name}), snapshot("used@" + name),
			s.DeleteDisk(ctx, name), s.DeleteSnapshot(ctx, name+"@s"), errOf(s.Disk(ctx, name)), errOf(s.ReopenDisk(ctx, name)),
			errOf(s.AddHost(ctx, api.HostSettings{Name: name, Initiators: []string{"x"}})), s.RemoveHost(ctx, name), s.RemoveExport(ctx, "used", name),
		} {
			s.refused(err, api.Invalid, "is not a name")
		}
	}
	s.refused(create(api.NewDisk{Name: "new"}), api.Invalid, "size")
	s.refused(create(api.NewDisk{Name: "new", Size: -mib}), api.Invalid, "size")
	s.refused(create(api.NewDisk{Name: "new", Size: 1000}), api.Invalid, "give 1024")
	s.refused(create(api.NewDisk{Name: "new", Size: 1 << 62}), api.TooLarge, "at most")
	s.refused(create(api.NewDisk{Name: "new", Size: mib, BlockSize: 1024}), api.Invalid, "4096")
	s.refused(create(api.NewDisk{Name: "new", Size: mib, Limit: api.Limit{IOPS: -1}}), api.Invalid, "negative")
	s.refused(create(api.NewDisk{Name: "new", Size: mib, Pool: "absent"}), api.NotFound, "default, other")
	s.refused(create(api.NewDisk{Name: "new", From: "used@absent"}), api.NotFound, "used@absent")
	s.refused(create(api.NewDisk{Name: "new", From: "used"}), api.Invalid, "DISK@NAME")
	s.refused(create(api.NewDisk{Name: "new", From: "used@s", Pool: "other"}), api.Invalid, `"default"`)
	s.refused(create(api.NewDisk{Name: "new", From: "used@s", BlockSize: 4096}), api.Invalid, "512")
	s.refused(create(api.NewDisk{Name: "idle", Size: 2 * mib}), api.Exists, "1 MiB")
	s.refused(create(api.NewDisk{Name: "idle", Size: mib, Pool: "other"}), api.Exists, "pool")
	s.refused(create(api.NewDisk{Name: "idle", From: "idle@s"}), api.Exists, "no clone")
	s.refused(create(api.NewDisk{Name: "foreign", Size: mib}), api.Exists, "no record")
	s.refused(errOf(s.ResizeDisk(ctx, "used", mib)), api.Invalid, "shrinking")
	s.refused(errOf(s.ResizeDisk(ctx, "used", 1<<62)), api.TooLarge, "at most")
	s.refused(errOf(s.ResizeDisk(ctx, "absent", mib)), api.NotFound, "absent")
	s.refused(errOf(s.LimitDisk(ctx, "used", api.LimitChange{Bandwidth: new(int64(-1))})), api.Invalid, "negative")
	s.refused(s.DeleteDisk(ctx, "used"), api.InUse, "exported to a")
	s.refused(s.DeleteDisk(ctx, "idle"), api.InUse, "idle@s")

	s.refused(snapshot(), api.Invalid, "at least one")
	s.refused(snapshot("used@new", "used@new"), api.Invalid, "twice")
	s.refused(snapshot("used@new", "absent@new"), api.NotFound, "absent")
	s.refused(snapshot("used@new", "idle@s"), api.Exists, "another instant")
	s.refused(snapshot("used@s", "idle@s"), api.Exists, "another instant")
	s.refused(snapshot("used@new", "idle@foreign"), api.Exists, "no record")
	s.refused(snapshot(slices.Repeat([]string{"used@new"}, 65)...), api.TooLarge, "64")
	s.refused(errOf(s.RevertSnapshot(ctx, "used@s")), api.InUse, "exported to a")
	s.refused(s.DeleteSnapshot(ctx, "idle@s"), api.InUse, "exported to b")
	s.refused(errOf(s.Snapshots(ctx, "absent")), api.NotFound, "absent")

	add := func(h api.HostSettings) error { return errOf(s.AddHost(ctx, h)) }
	s.refused(add(api.HostSettings{Name: "c"}), api.Invalid, "initiator name")
	s.refused(add(api.HostSettings{Name: "c", Initiators: []string{"free", strings.ToUpper(initiatorOf("a"))}}), api.Exists, `host "a"`)
	s.refused(add(api.HostSettings{Name: "c", Initiators: slices.Repeat([]string{"x"}, 65)}), api.TooLarge, "64")
	s.refused(add(api.HostSettings{Name: "c", Initiators: []string{"x"}, Networks: make([]netip.Prefix, 1)}), api.Invalid, "network")
	s.refused(add(api.HostSettings{Name: "c", Initiators: []string{"x"}, CHAP: api.Credentials{User: "u"}}), api.Invalid, "secret")
	s.refused(add(api.HostSettings{Name: "a", Initiators: []string{"x"}}), api.Exists, "host set")
	s.refused(errOf(s.SetHost(ctx, api.HostSettings{Name: "b", Initiators: []string{initiatorOf("a")}})), api.Exists, `host "a"`)
	s.refused(errOf(s.SetHost(ctx, hostNamed("c"))), api.NotFound, "host add")
	s.refused(s.RemoveHost(ctx, "a"), api.InUse, "used")

	s.refused(export(api.NewExport{Disk: "used", Host: "b"}), api.InUse, "--shared")
	s.refused(export(api.NewExport{Disk: "used", Host: "a", ReadOnly: true}), api.Exists, "other access")
	s.refused(export(api.NewExport{Disk: "idle", Host: "absent"}), api.NotFound, "host add")
	s.refused(export(api.NewExport{Disk: "absent", Host: "a"}), api.NotFound, "disk list")

	s.awaitSummary(want)
	s.start()
	s.awaitSummary(want)
	must(s.AddHost(ctx, api.HostSettings{Name: "d", Initiators: []string{"free"}}))
}

func TestLongestNamesWork(t *testing.T) {
	t.Parallel()
	s, name := newTestServer(t), strings.Repeat("x", 95)+".json"
	s.provide(name, name)
	must(s.CreateSnapshots(s.ctx, []string{name + "@" + name}))
	s.provide(name+"@"+name, name)
	want := s.summary()
	s.start()
	s.awaitSummary(want)
}

func TestCloneHasItsOwnIdentityAndOutlivesItsSource(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	base := s.dial(s.provide("base", "a"))
	s.mark(base, 1)
	must(s.CreateSnapshots(s.ctx, []string{"base@s"}))
	s.mark(base, 2)
	wanted := api.NewDisk{Name: "clone", From: "base@s"}
	clone := must(s.CreateDisk(s.ctx, wanted))

	frozen := s.dial(s.provide("base@s", "b"))
	if _, err := frozen.WriteAt(make([]byte, blockSize), 0); err == nil || s.markOf(frozen) != 1 {
		t.Errorf("the snapshot has the mark %d, and a write to it gives %v", s.markOf(frozen), err)
	}
	rig.Check(t, errors.Join(s.RemoveExport(s.ctx, "base@s", "b"), s.RemoveExport(s.ctx, "base", "a"), s.DeleteSnapshot(s.ctx, "base@s"), s.DeleteDisk(s.ctx, "base")))
	if again := must(s.CreateDisk(s.ctx, wanted)); again.NAA != clone.NAA || again.From != "base@s" {
		t.Errorf("asking again gives %+v in place of %+v", again, clone)
	}
	attached, successor := s.dial(s.provide("clone", "a")), s.dial(s.provide("base", "a"))
	if s.markOf(attached) != 1 || s.markOf(successor) != 0 || attached.Info().NAA != clone.NAA {
		t.Errorf("the clone is %+v with the mark %d, and the new disk has the mark %d", attached.Info(), s.markOf(attached), s.markOf(successor))
	}
	names := []string{base.Info().NAA, frozen.Info().NAA, clone.NAA, successor.Info().NAA}
	if len(slices.Compact(slices.Sorted(slices.Values(names)))) != len(names) {
		t.Errorf("an identity is used twice: %q", names)
	}
}

func TestReservationsLastAsLongAsTheirDisk(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	e := s.provide("d", "a")
	keys := func() []uint64 { return must(s.dial(e).Reservations().Status(s.ctx)).Keys }
	rig.Check(t, s.dial(e).Reservations().Register(s.ctx, 7, true))
	for what, step := range map[string]func(){
		"a resize":  func() { must(s.ResizeDisk(s.ctx, "d", 8*mib)) },
		"a limit":   func() { must(s.LimitDisk(s.ctx, "d", api.LimitChange{IOPS: new(int64(5000))})) },
		"a restart": s.start,
		"another export": func() {
			rig.Check(t, s.RemoveExport(s.ctx, "d", "a"))
			e = s.provide("d", "a")
		},
	} {
		step()
		if got := keys(); !slices.Equal(got, []uint64{7}) {
			t.Errorf("after %s the keys are %v", what, got)
		}
	}
	rig.Check(t, errors.Join(s.RemoveExport(s.ctx, "d", "a"), s.DeleteDisk(s.ctx, "d")))
	if left := s.files("pool", "state/disks", "state/inventory/images"); len(left) > 0 {
		t.Errorf("the deleted disk has left %q", left)
	}
	e = s.provide("d", "a")
	if got := keys(); len(got) > 0 {
		t.Errorf("a new disk has the keys %v", got)
	}
}

func TestFreedLUNIsNotHandedOutAgainSoon(t *testing.T) {
	t.Parallel()
	s, seen := newTestServer(t), map[uint16]bool{}
	host := hostNamed("a")
	for round := range 300 {
		must(s.AddHost(s.ctx, host))
		must(s.CreateDisk(s.ctx, api.NewDisk{Name: "d", Size: mib}))
		e := must(s.AddExport(s.ctx, api.NewExport{Disk: "d", Host: host.Name}))
		if seen[e.LUN] {
			t.Fatalf("round %d gets LUN %d again", round, e.LUN)
		}
		seen[e.LUN] = true
		rig.Check(t, s.RemoveExport(s.ctx, "d", host.Name))
		if round%100 == 10 { // The machine comes back under another name.
			rig.Check(t, s.RemoveHost(s.ctx, host.Name))
			host.Name += "a"
			s.start()
		}
	}
}

func TestLimitsAreInForceAfterARestart(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	s.provide("d", "a")
	must(s.LimitDisk(s.ctx, "d", api.LimitChange{Bandwidth: new(int64(1 << 30))}))
	disk, host := must(s.LimitDisk(s.ctx, "d", api.LimitChange{IOPS: new(int64(1))})), must(s.LimitHost(s.ctx, "a", api.LimitChange{IOPS: new(int64(500))}))
	if len(disk.Warnings) != 1 || len(host.Warnings) != 0 {
		t.Errorf("the warnings are %q and %q", disk.Warnings, host.Warnings)
	}
	for range 2 {
		status := s.server.Status()
		if disk, host := status.AddedDisks[0].Limit, status.Hosts[0].Limit; api.Limit(disk) != (api.Limit{IOPS: 1, Bandwidth: 1 << 30}) || host.IOPS != 500 {
			t.Errorf("the server's limits are %+v and %+v", disk, host)
		}
		s.start()
	}
}

func TestHostProvesItsSecretAndNobodyIsShownIt(t *testing.T) {
	t.Parallel()
	s, host := newTestServer(t), hostNamed("a")
	e := s.provide("d", "a")
	host.CHAP = api.Credentials{User: strings.Repeat("u", 200), Secret: "a-secret-of-some-length"}
	shown := fmt.Sprint(must(s.SetHost(s.ctx, host)), must(s.AddHost(s.ctx, host)), errOf(s.AddHost(s.ctx, hostNamed("a"))), s.log)
	s.start()
	options := rig.Options(t, initiator.Options{InitiatorName: initiatorOf("a")})
	if disk, err := initiator.Dial(s.ctx, s.url(e.LUN), options); err == nil {
		disk.Close()
		t.Error("the host logs in without its secret")
	}
	options.CHAP = initiator.Credentials(host.CHAP)
	s.mark(rig.Dial(t, s.url(e.LUN), options), 1)
	shown += fmt.Sprint(must(s.Hosts(s.ctx)), s.log)
	if strings.Contains(shown, host.CHAP.Secret) || must(s.Host(s.ctx, "a")).CHAPUser != host.CHAP.User {
		t.Errorf("the secret is shown, or the user is not: %s", shown)
	}
}

// Each round has requests that exclude each other, of which exactly one may succeed.
func TestOnlyOneOfRivalRequestsWins(t *testing.T) {
	t.Parallel()
	const rivals = 8
	s := newTestServer(t)
	for i := range rivals {
		must(s.AddHost(s.ctx, hostNamed(fmt.Sprint("h", i))))
	}
	race := func(what string, request func(i int) error) {
		var won atomic.Int32
		var requests sync.WaitGroup
		for i := range rivals {
			requests.Go(func() {
				if request(i) == nil {
					won.Add(1)
				}
			})
		}
		requests.Wait()
		if won.Load() != 1 {
			t.Fatalf("%d rivals have got %s", won.Load(), what)
		}
	}
	for round := range 20 {
		name := fmt.Sprint("r", round)
		race("a disk's name", func(i int) error { return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: name, Size: int64(i+1) * 4096})) })
		race("to write", func(i int) error {
			return errOf(s.AddExport(s.ctx, api.NewExport{Disk: name, Host: fmt.Sprint("h", i)}))
		})
		race("an initiator name", func(i int) error {
			return errOf(s.AddHost(s.ctx, api.HostSettings{Name: fmt.Sprint(name, "-", i), Initiators: []string{name}}))
		})
		must(s.AddHost(s.ctx, hostNamed("of-"+name)))
		race("a host", func(i int) error {
			switch i {
			case 0:
				return s.RemoveHost(s.ctx, "of-"+name)
			case 1:
				return errOf(s.AddExport(s.ctx, api.NewExport{Disk: name, Host: "of-" + name, ReadOnly: true}))
			}
			return errors.ErrUnsupported
		})
	}
	want := s.summary()
	s.start()
	s.awaitSummary(want)
}
