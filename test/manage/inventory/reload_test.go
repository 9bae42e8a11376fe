package inventory

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

// reload returns the report as text, or the refusal.
func (s *testServer) reload(text string, options manager.ReloadOptions) string {
	s.configure(text)
	report, err := s.manager.Reload(s.ctx, options)
	if err != nil {
		return "refused: " + err.Error()
	}
	return fmt.Sprint("done: ", report)
}

func (s *testServer) expectReload(text, outcome, detail string) {
	s.t.Helper()
	if got := s.reload(text, manager.ReloadOptions{}); !strings.HasPrefix(got, outcome) || !strings.Contains(got, detail) {
		s.t.Fatalf("the reload gives %q, want %q and %q", got, outcome, detail)
	}
}

func TestReloadsAddChangeAndDropPools(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget)
	s.start()
	create := func(pool string) error {
		return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: "in-" + pool, Size: mib, Pool: pool}))
	}
	if got := s.reload(theTarget+defaultPool, manager.ReloadOptions{DryRun: true}); !strings.Contains(got, `added the pool "default"`) {
		t.Errorf("a dry run gives %q", got)
	}
	s.refused(create("default"), api.Unsupported, "--pool")
	s.expectReload(theTarget+defaultPool, "done", `added the pool "default"`)
	load := rig.StartLoad(t, s.dial(s.provide("d", "a")), 2, 4096)

	s.expectReload(theTarget, "refused", "still has disks")
	s.expectReload(theTarget+"[[pool]]\npath = 'other'\n", "refused", "has disks")
	s.expectReload(theTarget+defaultPool+strings.Replace(otherPool, "path = 'other'", "path = 'mistyped'", 1), "done", "mistyped")
	s.refused(create("other"), api.Unavailable, "mistyped")
	s.expectReload(theTarget+defaultPool+otherPool, "done", `changed the pool "other"`)
	s.expectReload(strings.Replace(theTarget, rig.TargetName, rig.TargetName+"2", 1)+defaultPool, "refused", "has exports")
	rig.Check(t, errors.Join(create("other"), s.DeleteDisk(s.ctx, "in-other")))
	s.expectReload(theTarget+defaultPool, "done", `removed the pool "other"`)
	s.refused(create("other"), api.NotFound, "other")
	load.Advance(t, 10)
	load.Stop(t)
}

func TestDisksWaitForTheirPoolAcrossARestart(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(*testServer) (end func()){
		"the folder is missing": func(s *testServer) func() {
			rig.Check(s.t, os.Rename(s.path("pool"), s.path("away")))
			return func() { rig.Check(s.t, os.Rename(s.path("away"), s.path("pool"))) }
		},
		"the file is cut short": func(s *testServer) func() {
			rig.Check(s.t, os.Truncate(s.path("pool", "d.disk"), mib))
			return func() { rig.Check(s.t, os.Truncate(s.path("pool", "d.disk"), 4*mib)) }
		},
		"the pool is not configured": func(s *testServer) func() {
			s.configure("[[target]]\nname = '" + rig.TargetName + "'\n[[target.disk]]\nlun = 9\npath = 'null:1M'\n")
			return func() { s.expectReload(theTarget+defaultPool, "done", "added the pool") }
		},
		"the pool is in another folder": func(s *testServer) func() {
			s.configure(theTarget + "[[pool]]\npath = 'other'\n")
			return func() { s.expectReload(theTarget+defaultPool, "done", "changed the pool") }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := prepareTestServer(t)
			s.start()
			e := s.provide("d", "a")
			s.mark(s.dial(e), 1)
			s.stop()
			end := outage(s)
			s.start()
			if d, status := must(s.Disk(s.ctx, "d")), s.manager.Status().AddedDisks[0]; d.Health != "missing" || d.Reason == "" || status.Reason != d.Reason {
				t.Errorf("the disk is %+v, and its status %+v", d, status)
			}
			end()
			s.awaitHealth("d", "ready")
			must(s.AddExport(s.ctx, api.NewExport{Disk: "d", Host: "a"})) // This waits for the repair to end.
			if got := s.markOf(s.dial(e)); got != 1 {
				t.Errorf("the disk has the mark %d", got)
			}
		})
	}
}

const fileDisk = "[[target.disk]]\nlun = 0\npath = 'file.img'\nsize = '1M'\ncreate = true\n" +
	"[[target.allow]]\ninitiator = 'iqn.2026-01.test.lab:a'\n"

func TestFileObjectsAreShownAndRefused(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget + fileDisk + defaultPool)
	s.start()
	disk, host := must(s.Disks(s.ctx))[0], must(s.Hosts(s.ctx))[0]
	if disk.Owner != api.OwnerFile || disk.Size != mib || must(s.Disk(s.ctx, disk.Name)).Health != "ready" || must(s.Host(s.ctx, host.Name)).Owner != api.OwnerFile {
		t.Errorf("the file has %+v and %+v", disk, host)
	}
	if e := s.provide("d", "a"); e.LUN == 0 {
		t.Error("an export hides the file's disk")
	}
	for _, err := range []error{
		s.DeleteDisk(s.ctx, disk.Name), errOf(s.ResizeDisk(s.ctx, disk.Name, 2*mib)), errOf(s.LimitDisk(s.ctx, disk.Name, api.LimitChange{})),
		errOf(s.CreateSnapshots(s.ctx, []string{disk.Name + "@s"})), errOf(s.AddExport(s.ctx, api.NewExport{Disk: disk.Name, Host: "a"})),
		s.RemoveHost(s.ctx, host.Name), errOf(s.LimitHost(s.ctx, host.Name, api.LimitChange{})), s.RemoveExport(s.ctx, "d", host.Name),
	} {
		s.refused(err, api.Forbidden, "configuration")
	}
	s.expectReload(theTarget+defaultPool, "done", "")
	if e := s.provide("later", "a"); e.LUN == 0 {
		t.Error("an export gets the LUN that a reload has just freed")
	}
}

func TestReloadPutsNoDiskBehindAFreedLUN(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget + defaultPool)
	s.start()
	s.dial(s.provide("d", "a"))
	rig.Check(t, s.RemoveExport(s.ctx, "d", "a"))
	s.expectReload(theTarget+fileDisk+defaultPool, "refused", "LUN 0")
	if got := s.reload(theTarget+fileDisk+defaultPool, manager.ReloadOptions{Force: true}); !strings.HasPrefix(got, "done") {
		t.Errorf("a forced reload gives %q", got)
	}
	s.expectReload(theTarget+fileDisk+defaultPool, "done", "")
}

func TestExportDoesNotGetALUNThatANewRuleHasTakenFromItsHost(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget + fileDisk + defaultPool)
	s.start()
	must(s.AddHost(s.ctx, hostNamed("a")))
	s.dial(api.Export{Host: "a", LUN: 0})
	s.expectReload(theTarget+strings.Replace(fileDisk, initiatorOf("a"), initiatorOf("b"), 1)+defaultPool, "done", "changed access")
	if e := s.provide("d", "a"); e.LUN == 0 {
		t.Error("an export gets the LUN for which its host still has the file's disk as a device")
	}
}

// The server applies a reload before the inventory does, and an export can come between the two.
func TestExportDuringAReloadTakesNoLUNOfEitherConfiguration(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget + strings.Replace(fileDisk, initiatorOf("a"), initiatorOf("b"), 1) + defaultPool)
	s.start()
	s.configure(theTarget + strings.Replace(fileDisk, "lun = 0", "lun = 1", 1) + defaultPool)
	reload := must(s.BeginReload(must(config.Load(s.path("target.toml"), os.Readlink)), false))
	if e := s.provide("during", "a"); e.LUN != 2 {
		t.Errorf("an export during the reload gets LUN %d", e.LUN)
	}
	reload.Abandon()
	if e := s.provide("after", "a"); e.LUN != 0 {
		t.Errorf("an export after the abandoned reload gets LUN %d", e.LUN)
	}
}

func TestReopenServesAReplacedFileAndKeepsADeletedOne(t *testing.T) {
	t.Parallel()
	s := prepareTestServer(t)
	s.configure(theTarget + fileDisk + defaultPool)
	s.start()
	paths := map[string]string{must(s.Disks(s.ctx))[0].Name: s.path("file.img"), "d": s.path("pool", "d.disk")}
	disks := map[string]*initiator.Disk{}
	for name, path := range paths {
		e := api.Export{Host: "a"}
		if name == "d" {
			e = s.provide("d", "a")
		}
		disks[name] = s.dial(e)
		rig.Check(t, disks[name].Reservations().Register(s.ctx, 7, false))
		s.mark(disks[name], 1)
		if d := must(s.ReopenDisk(s.ctx, name)); !strings.Contains(fmt.Sprint(d.Warnings), "nothing is wrong") {
			t.Errorf("reopening a sound disk gives %+v", d)
		}
		rig.Check(t, os.Remove(path))
	}
	for name, disk := range disks {
		s.awaitHealth(name, "failed")
		if _, err := s.ReopenDisk(s.ctx, name); err == nil || s.markOf(disk) != 1 {
			t.Errorf("reopening the deleted %s gives %v", name, err)
		}
		rig.Check(t, os.WriteFile(paths[name], slices.Repeat([]byte{2}, int(disk.Info().Size)), 0o600))
		if d := must(s.ReopenDisk(s.ctx, name)); d.Health != "ready" || d.NAA != disk.Info().NAA || s.markOf(disk) != 2 {
			t.Errorf("reopening the replaced %s gives %+v", name, d)
		}
		if keys := must(disk.Reservations().Status(s.ctx)).Keys; len(keys) != 1 {
			t.Errorf("the keys of %s are %v", name, keys)
		}
	}
}
