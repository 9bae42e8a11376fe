package admin

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func diskTable(lun int, path string, keys ...string) string {
	return fmt.Sprintf("[[target.disk]]\nlun = %d\npath = %q\n%s\n", lun, path, strings.Join(keys, "\n"))
}

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// warnings returns what check warns of.
func (s *site) warnings() string {
	s.t.Helper()
	result := rig.Try(s.t, rig.Command(s.t, "iser-target", "check", s.file))
	if result.Status != 0 {
		s.t.Fatalf("check: %s", result.Stderr)
	}
	return result.Stderr
}

func (s *site) awaitDisks() {
	s.t.Helper()
	rig.Eventually(s.t, "every disk is ready", func() bool {
		for _, disk := range s.status().Disks {
			if !disk.Ready {
				return false
			}
		}
		return true
	})
}

func newLoop(t *testing.T, file string, options ...string) string {
	guest.NeedRoot(t)
	device := strings.TrimSpace(rig.Run(t, "losetup", append(options, "--find", "--show", file)...))
	t.Cleanup(func() { rig.Run(t, "losetup", "--detach", device) })
	return device
}

// badDisk is a disk with a fault, a part of the reason that must be given, and the way to mend it.
type badDisk struct {
	path, keys, reason string
	mend               func()
}

// expectOnlyTheirOwnCost starts a server with one good disk and the bad ones, checks that only the bad ones are
// down, and then repairs them.
func expectOnlyTheirOwnCost(t *testing.T, s *site, bad []badDisk) {
	body := diskTable(0, "memory:1M")
	for i, b := range bad {
		body += diskTable(i+1, b.path, b.keys)
	}
	s.write(body)
	warnings := s.warnings()
	peer := s.start().login(otherInitiator)
	good, err := s.dial("iscsi", initiator.Options{})
	rig.Check(t, err)
	finish := load(t, good)
	read := func(lun int) rig.Reply {
		peer.Attentions(uint16(lun))
		return peer.Do(uint16(lun), scsi.Read(0, 1), 512, nil)
	}
	disks := s.status().Disks
	for i, b := range bad {
		if disk := disks[i+1]; disk.Health != target.HealthMissing || !strings.Contains(disk.Reason, b.reason) || read(i+1).Sense.Key != scsi.KeyNotReady {
			t.Errorf("%s is %s because %q, want %q", b.path, disk.Health, disk.Reason, b.reason)
		}
		if lines := strings.Split(warnings, "\n"); len(lines) != len(bad)+1 || !strings.Contains(lines[i], b.reason) {
			t.Errorf("check does not warn that %s has %q:\n%s", b.path, b.reason, warnings)
		}
	}

	// The disks that are down hold up no other change, but one more with a fault refuses a reload.
	s.write(body + diskTable(100, "memory:1M"))
	wantParts(t, s.reload(), "added LUN 100")
	s.write(body + diskTable(101, "memory:1M") + diskTable(102, rig.File(t, 0)))
	if refusal := s.run("reload"); refusal.Status != 1 || s.status().Disks[len(bad)+1].LUN != 100 {
		t.Errorf("a reload with a new fault gives %+v", refusal)
	}

	// The file still has that fault, so only the plan that was accepted can bring the disks up.
	for _, b := range bad {
		b.mend()
	}
	s.awaitDisks()
	for i, b := range bad {
		if reply := read(i + 1); len(reply.Data) != 512 {
			t.Errorf("the mended %s answers %v", b.path, reply.Sense)
		}
	}
	finish()
	s.write(body)
	if warnings := s.warnings(); warnings != "" {
		t.Errorf("beside the running server, check says:\n%s", warnings)
	}
}

func TestABadFileCostsOnlyItsOwnDisk(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	supply := func(name string) func() {
		return func() {
			rig.Check(t, os.RemoveAll(s.path(name)))
			rig.FileIn(t, s.dir, name, 1<<20)
		}
	}
	rig.FileIn(t, s.dir, "empty", 0)
	rig.FileIn(t, s.dir, "tiny", 100)
	rig.Check(t, os.Mkdir(s.path("folder"), 0o700))
	rig.Check(t, unix.Mkfifo(s.path("pipe"), 0o600))
	rig.Check(t, os.WriteFile(s.path("image"), append([]byte("QFI\xfb\x00\x00\x00\x03"), make([]byte, 4096)...), 0o600))
	held, err := os.OpenFile(rig.FileIn(t, s.dir, "held", 1<<20), os.O_RDWR, 0)
	rig.Check(t, err)
	defer held.Close()
	rig.Check(t, imagelock.Lock(held, imagelock.Write))
	bad := []badDisk{
		{"absent", "", "does not exist", supply("absent")},
		{"empty", "", "is empty", supply("empty")},
		{"tiny", "", "than one block", supply("tiny")},
		{"folder", "", "name a file or a block device", supply("folder")},
		{"pipe", "", "name a file or a block device", supply("pipe")},
		{"image", "", "qemu-img convert -f qcow2", supply("image")},
		{"held", "", "in use", func() { rig.Check(t, held.Close()) }},
		{"unmounted/new", "size = '1M'\ncreate = true", "cannot create", func() { rig.Check(t, os.Mkdir(s.path("unmounted"), 0o700)) }},
	}
	for _, kind := range []diskstate.Kind{diskstate.Identity, diskstate.Reservations} {
		file := rig.FileIn(t, s.dir, string(kind), 1<<20)
		state := diskstate.Path(s.path("state"), file, kind)
		rig.Check(t, os.MkdirAll(filepath.Dir(state), 0o700))
		rig.Check(t, os.WriteFile(state, []byte("{"), 0o600))
		bad = append(bad, badDisk{file, "", "is damaged", func() { rig.Check(t, os.Remove(state)) }})
	}
	expectOnlyTheirOwnCost(t, s, bad)
}

func TestABadDeviceCostsOnlyItsOwnDisk(t *testing.T) {
	t.Parallel()
	behindEmpty := rig.File(t, 0)
	empty, protected, claimed := newLoop(t, behindEmpty), newLoop(t, rig.File(t, 1<<20)), newLoop(t, rig.File(t, 1<<20))
	rig.Run(t, "blockdev", "--setro", protected)
	t.Cleanup(func() { rig.Run(t, "blockdev", "--setrw", protected) })
	mount, err := os.OpenFile(claimed, os.O_RDONLY|os.O_EXCL, 0) // A mount claims a device in the same way.
	rig.Check(t, err)
	defer mount.Close()
	expectOnlyTheirOwnCost(t, newSite(t, ""), []badDisk{
		{empty, "", "is empty", func() {
			rig.Check(t, os.Truncate(behindEmpty, 1<<20))
			rig.Run(t, "losetup", "--set-capacity", empty)
		}},
		{protected, "", "read-only", func() { rig.Run(t, "blockdev", "--setrw", protected) }},
		{claimed, "", "in use", func() { rig.Check(t, mount.Close()) }},
	})
}

// A made-up identity, or an empty list of keys, would mislead multipath and clusters.
func TestADiskWithDamagedStateClaimsNothing(t *testing.T) {
	t.Parallel()
	file := rig.File(t, 1<<20)
	s := newSite(t, diskTable(0, file)).start()
	serial, path := s.status().Disks[0].Serial, diskstate.Path(s.path("state"), file, diskstate.Identity)
	stored, err := os.ReadFile(path)
	rig.Check(t, err)
	rig.Check(t, os.Truncate(path, 10))
	s.Restart()
	peer := s.login(otherInitiator)
	peer.Attentions(0)
	for _, cdb := range []scsi.CDB{scsi.InquiryVPD(0x80, 255), scsi.InquiryVPD(0x83, 255), scsi.PersistentReserveIn(scsi.ActionReadKeys, 255)} {
		if reply := peer.Do(0, cdb, 255, nil); reply.Sense.Key != scsi.KeyNotReady {
			t.Errorf("%x gives %v and %x", cdb, reply.Sense, reply.Data)
		}
	}
	left, err := os.ReadFile(path)
	rig.Check(t, err)
	rig.Same(t, "the damaged file", left, stored[:10])
	rig.Check(t, os.WriteFile(path, stored, 0o600))
	s.awaitDisks()
	if got := s.status().Disks[0].Serial; got != serial {
		t.Errorf("the serial was %q, and is %q", serial, got)
	}
}

// Each of these files looks usable for a moment, while an administrator is still working on it.
func TestADiskIsNotTakenUpTooEarly(t *testing.T) {
	t.Parallel()
	s := newSite(t, diskTable(0, "copied")+diskTable(1, "moved", "size = '1M'", "create = true")+diskTable(2, "linked"))
	rig.FileIn(t, s.dir, "moved", 0)
	s.start()
	copied, err := os.Create(s.path("copied"))
	rig.Check(t, err)
	defer copied.Close()
	_, err = copied.Write(make([]byte, 4096))
	rig.Check(t, err)
	rig.Check(t, os.Remove(s.path("moved")))
	rig.Check(t, os.Symlink(rig.File(t, 1<<20), s.path("linked")))
	for lun, reason := range []string{"still be being written", "has gone", "leads through a link"} {
		rig.Eventually(t, "the reason is "+reason, func() bool { return strings.Contains(s.status().Disks[lun].Reason, reason) })
	}
	_, err = copied.Write(make([]byte, 4096))
	rig.Check(t, err)
	rig.Check(t, copied.Close())
	rig.Eventually(t, "the whole copy is served", func() bool { return s.status().Disks[0].Size == 8192 })
	s.reload()
	s.awaitDisks()
}

func TestDisksLeaveDescriptorsForThePortals(t *testing.T) {
	t.Parallel()
	s, body := newSite(t, ""), ""
	for lun := range 150 {
		body += diskTable(lun, rig.FileIn(t, s.dir, fmt.Sprint(lun), 1<<20))
	}
	s.write(body)
	program := filepath.Join(rig.Programs(t), "iser-target")
	s.Process = rig.Start(t, rig.Command(t, "prlimit", "--nofile=256:256", program, "serve", "--config", s.file))
	s.Line("")
	s.login(otherInitiator)
	s.expectHTTP("/healthz", 503, "limit of 256 open files")
	wantParts(t, s.run("status", "--interval=0").Stdout, " ready ")
}

func TestACommandLineGoesOnWithTheDisksThatWork(t *testing.T) {
	t.Parallel()
	s, empty := newSite(t, ""), rig.File(t, 0)
	args := []string{"--listen", s.address, "--state-dir", s.path("state"), empty}
	if result := rig.Try(t, rig.Command(t, "iser-target", append([]string{"serve"}, args...)...)); result.Status != 1 {
		t.Errorf("with no disk that works: %+v", result)
	}
	s.Process = rig.ServeProcess(t, append(args, "memory:1M")...)
	if disks := s.status().Disks; disks[0].Ready || !disks[1].Ready {
		t.Errorf("the disks are %+v", disks)
	}
	rig.Check(t, os.Truncate(empty, 1<<20))
	s.awaitDisks()
}

func TestABadPortalCostsOnlyItself(t *testing.T) {
	t.Parallel()
	portal := func(address string) string { return fmt.Sprintf("[[portal]]\nlisten = %q\n", address) }
	occupy := func(address string) net.Listener {
		listener, err := net.Listen("tcp", address)
		rig.Check(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		return listener
	}
	second, third := rig.FreeAddress(t), rig.FreeAddress(t)
	body := diskTable(0, "memory:1M") + portal(second)
	s := newSite(t, body)
	first, squatter := occupy(s.address), occupy(second)
	wantParts(t, s.warnings(), "target.toml:5: portal: cannot listen on "+s.address, "cannot listen on "+second+": address already in use")
	if result := rig.Try(t, rig.Command(t, "iser-target", "serve", "--config", s.file)); result.Status != 1 || !strings.Contains(result.Stderr, "in use") {
		t.Fatalf("with no portal that can listen: %+v", result)
	}

	rig.Check(t, first.Close())
	disk, err := s.start().dial("iscsi", initiator.Options{})
	rig.Check(t, err)
	finish := load(t, disk)
	s.expectHTTP("/healthz", 503, "portal "+second+" is down", "in use")
	s.expectHTTP("/metrics", 200, "iser_target_portals_down 1")
	wantParts(t, s.run("status", "--interval=0").Stdout, "PORTAL DOWN", second)
	discover := func() string { return rig.Run(t, "iser-init", "discover", "iscsi://"+s.address) }
	if found := discover(); strings.Contains(found, second) {
		t.Errorf("discovery gives out a portal that is down:\n%s", found)
	}
	if warnings := s.warnings(); !strings.Contains(warnings, second) || strings.Contains(warnings, s.address) {
		t.Errorf("beside the running server, check says:\n%s", warnings)
	}

	s.write(diskTable(1, "memory:1M") + body)
	wantParts(t, s.reload(), "added LUN 1")
	occupy(third)
	s.write(body + portal(third))
	if refusal := s.run("reload"); refusal.Status != 1 || len(s.status().Disks) != 2 {
		t.Errorf("a reload with a new bad portal gives %+v", refusal)
	}

	rig.Check(t, squatter.Close())
	rig.Eventually(t, "the portal listens", func() bool { return s.status().Portals[1].Up })
	rig.Connect(t, second).Login(otherInitiator, rig.TargetName)
	wantParts(t, discover(), second)
	s.expectHTTP("/healthz", 200, "ok")
	finish()
	s.Signal(syscall.SIGTERM)
	if status := s.Wait(); status != 0 {
		t.Errorf("the server exits with %d", status)
	}
}

func TestCheckWarnsOfEveryFault(t *testing.T) {
	t.Parallel()
	s, body := newSite(t, ""), ""
	for lun := range 50 {
		body += diskTable(lun, fmt.Sprint("absent", lun))
	}
	rig.Check(t, os.Link(rig.FileIn(t, s.dir, "long", 2<<20), s.path("alias")))
	s.write(body + diskTable(50, "long", "size = '1M'") + diskTable(51, "alias"))
	wantParts(t, s.warnings(), `absent0" does not exist`, `target.toml:207: target.disk.path: "`+s.path("absent49"), "keeps its size of 2 MiB", "are the same storage")
	if _, err := os.Stat(s.path("state")); err == nil {
		t.Error("check has made the state directory")
	}
}
