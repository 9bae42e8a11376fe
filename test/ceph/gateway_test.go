//go:build ceph

package ceph

import (
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend/rbd"
	"github.com/goiser/goiser/test/conformance"
	"github.com/goiser/goiser/test/internal/rig"
)

var buildTarget = sync.OnceValue(func() error {
	return script(`go build -buildvcs=false -tags ceph -o "$DIR" ../../cmd/iser-target`)
})

// target prepares iser-target, built with Ceph. The kernel kills it, and any restart of it, when this process
// ends. Cleanups are not enough: a timeout skips them, and a subtest's panic runs them while its parent can still
// call Restart.
func target(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	rig.Check(t, buildTarget())
	cmd := rig.Command(t, filepath.Join(cluster.dir, "iser-target"), args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

type gateway struct {
	*rig.Process
	address string
}

func serve(t testing.TB, disks ...string) gateway {
	t.Helper()
	address := rig.FreeAddress(t)
	p := rig.Start(t, target(t, append([]string{"serve", "--listen", address, "--iqn", rig.TargetName}, disks...)...))
	p.Line("")
	return gateway{p, address}
}

// host is a session with a gateway.
type host struct {
	*rig.Peer
	t *testing.T
}

func (g gateway) login(t *testing.T, name string) host {
	t.Helper()
	p := rig.Connect(t, g.address)
	p.ISID = [6]byte{0x80, 5: 1}
	p.Login(rig.InitiatorName+"-"+name, rig.TargetName)
	return host{p, t}
}

// Outcomes are a status, or the numbers of the sense key, ASC and ASCQ.
const (
	good     = "GOOD"
	conflict = "RESERVATION CONFLICT"
	standsBy = "2/040b"
)

func outcome(r rig.Reply) string {
	if r.Status != scsi.StatusCheckCondition {
		return r.Status.String()
	}
	return fmt.Sprintf("%x/%04x", byte(r.Sense.Key), uint16(r.Sense.Code))
}

// do runs a command, past any unit attentions.
func (h host) do(cdb scsi.CDB, in int, out []byte) rig.Reply {
	for {
		if reply := h.Do(0, cdb, in, out); reply.Sense.Key != scsi.KeyUnitAttention {
			return reply
		}
	}
}

func (h host) want(want string, cdb scsi.CDB, in int, out []byte) []byte {
	h.t.Helper()
	reply := h.do(cdb, in, out)
	if got := outcome(reply); got != want {
		h.t.Fatalf("% x: got %s, want %s", cdb, got, want)
	}
	return reply.Data
}

func (h host) writes(want string, seed uint64) {
	h.t.Helper()
	h.want(want, scsi.Write(0, 1, false), 0, rig.Random(seed, 512))
}

func (h host) holds(seed uint64) {
	h.t.Helper()
	rig.Same(h.t, "the first block", h.want(good, scsi.Read(0, 1), 512, nil), rig.Random(seed, 512))
}

func (h host) reserves(action scsi.ServiceAction, key, actionKey uint64) {
	h.t.Helper()
	h.want(good, scsi.PersistentReserveOut(action, scsi.ExclusiveAccessRegistrantsOnly), 0, scsi.AppendReserveOut(nil, key, actionKey, false))
}

// takesOver retries while the gateway is still rejoining the others.
func (h host) takesOver(group byte) {
	h.t.Helper()
	cdb := scsi.CDB{byte(scsi.OpMaintenanceOut), byte(scsi.ActionSetTargetPortGroups), 9: 8}
	rig.Eventually(h.t, "a takeover", func() bool { return outcome(h.do(cdb, 0, []byte{7: group})) == good })
}

// seesActive waits until the gateway reports two groups, and which is active.
func (h host) seesActive(group int) {
	h.t.Helper()
	rig.Eventually(h.t, fmt.Sprint("group ", group, " is reported as active"), func() bool {
		const active, standby = 0, 2
		groups := h.want(good, scsi.ReportTargetPortGroups(255), 255, nil)
		return len(groups) == 28 && groups[4+12*(group-1)] == active && groups[4+12*(2-group)] == standby
	})
}

func TestGatewaysAreOneDisk(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	first, second := serve(t, "rbd:"+image), serve(t, "rbd:"+image)
	a, b := first.login(t, "a"), second.login(t, "b")
	serial := scsi.InquiryVPD(scsi.VPDSerialNumber, 255)
	rig.Same(t, "the serial", b.want(good, serial, 255, nil), a.want(good, serial, 255, nil))
	a.seesActive(1)
	b.seesActive(1)
	a.writes(good, 1)
	b.writes(standsBy, 2)

	rig.Run(t, "rbd", "resize", "--size", "32M", image)
	for _, h := range []host{a, b} {
		rig.Eventually(t, "the growth is announced", func() bool { return slices.Contains(h.Attentions(0), scsi.CodeCapacityChanged) })
	}
	a.want(good, scsi.Write(32<<11-1, 1, false), 0, make([]byte, 512))

	b.takesOver(2)
	b.holds(1)
	a.writes(standsBy, 3)
	a.seesActive(2)

	first.Restart()
	a = first.login(t, "a")
	a.seesActive(2)
	second.Signal(syscall.SIGTERM)
	if status := second.Wait(); status != 0 {
		t.Errorf("exit status %d", status)
	}
	a.takesOver(1)
	a.holds(1)
}

func TestOnlyGatewayIsActiveAgainAfterACrash(t *testing.T) {
	t.Parallel()
	g := serve(t, "rbd:"+newImage(t, "16M"))
	a := g.login(t, "a")
	a.reserves(scsi.ActionRegister, 0, 1)
	a.reserves(scsi.ActionReserve, 1, 0)
	a.writes(good, 1)
	g.Restart()
	g.login(t, "b").writes(conflict, 2)
	g.login(t, "a").holds(1)
}

func TestFrozenGatewayCannotWriteOrReadOnWaking(t *testing.T) {
	t.Parallel()
	const untouched = 8 << 11 // in an object that the first gateway knows to be absent
	image := newImage(t, "16M")
	first, second := serve(t, "rbd:"+image), serve(t, "rbd:"+image)
	writer, reader := first.login(t, "a"), first.login(t, "c")
	writer.seesActive(1)
	writer.writes(good, 1)
	reader.holds(1)

	rig.Freeze(t, first.PID())
	writer.Send(writer.Command(0, scsi.Write(0, 1, false), iscsi.Writes, 512), rig.Random(2, 512))
	b := second.login(t, "b")
	b.takesOver(2)
	b.writes(good, 3)
	b.want(good, scsi.Write(untouched, 1, false), 0, rig.Random(4, 512))
	reader.Send(reader.Command(0, scsi.Read(untouched, 1), iscsi.Reads, 512), nil)
	first.Signal(syscall.SIGCONT)

	for _, h := range []host{writer, reader} {
		if got := outcome(h.Finish(nil)); got != standsBy && got != "6/2a06" {
			t.Errorf("a command that waited in the frozen gateway: %s", got)
		}
	}
	writer.seesActive(2)
	writer.takesOver(1)
	writer.holds(3)
	rig.Eventually(t, "the blocklisting lasts a year", func() bool {
		return strings.Contains(rig.Run(t, "ceph", "osd", "blocklist", "ls"), fmt.Sprintf(" %d-", time.Now().AddDate(0, 0, 365).Year()))
	})
}

func TestPreemptThroughTheStandbyFences(t *testing.T) {
	t.Parallel()
	for name, frozen := range map[string]bool{"running": false, "frozen": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			image := newImage(t, "16M")
			first, second := serve(t, "rbd:"+image), serve(t, "rbd:"+image)
			victim, fencer := first.login(t, "a"), second.login(t, "b")
			victim.reserves(scsi.ActionRegister, 0, 1)
			victim.reserves(scsi.ActionReserve, 1, 0)
			victim.writes(good, 1)
			fencer.reserves(scsi.ActionRegister, 0, 2)
			if frozen {
				rig.Freeze(t, first.PID())
			}
			fencer.reserves(scsi.ActionPreemptAndAbort, 2, 1)
			victim.Send(victim.Command(0, scsi.Write(0, 1, false), iscsi.Writes, 512), rig.Random(2, 512))
			first.Signal(syscall.SIGCONT)
			if got := outcome(victim.Finish(nil)); got == good {
				t.Error("the victim wrote")
			}
			fencer.takesOver(2)
			fencer.holds(1)
			second.login(t, "a").writes(conflict, 2)
		})
	}
}

func TestOtherDisksServeBesideBadImages(t *testing.T) {
	t.Parallel()
	image, wrongKey := newImage(t, "16M"), filepath.Join(t.TempDir(), "keyring")
	rig.Run(t, "ceph-authtool", "--create-keyring", wrongKey, "--gen-key", "--name", "client.admin")
	lockless := newImage(t, "16M", "--image-feature", "layering")
	bad := map[string]string{
		"no monitor answered": fmt.Sprintf("path = 'rbd:%s/far'\nceph_config = %q", pool, deadConfig(t)),
		"refused the key":     fmt.Sprintf("path = 'rbd:%s/locked'\nceph_keyring = %q", pool, wrongKey),
		"no such image":       fmt.Sprintf("path = 'rbd:%s/absent'", pool),
		"exclusive-lock":      fmt.Sprintf("path = 'rbd:%s'", lockless),
	}
	address := rig.FreeAddress(t)
	text := fmt.Sprintf("version = 1\n[[portal]]\nlisten = %q\n[[target]]\nname = %q\n[[target.disk]]\nlun = 0\npath = 'rbd:%s'\nceph_user = %q\n",
		address, rig.TargetName, image, user)
	var luns uint16
	for _, disk := range bad {
		luns++
		text += fmt.Sprintf("[[target.disk]]\nlun = %d\n%s\n", luns, disk)
	}
	g := gateway{rig.Start(t, target(t, "serve", "--config", rig.File(t, int64(len(text)), []byte(text)...))), address}
	g.Line("")
	h := g.login(t, "a")
	h.writes(good, 1)
	for lun := range luns {
		if got := outcome(h.Do(lun+1, scsi.TestUnitReady(), 0, nil)); got != "2/0403" {
			t.Errorf("LUN %d: %s", lun+1, got)
		}
	}
	for message := range bad {
		rig.Eventually(t, "the log says "+message, func() bool { return strings.Contains(g.Log(), message) })
	}
	rig.Run(t, "rbd", "feature", "enable", lockless, "exclusive-lock")
	rig.Eventually(t, "the mended image is served", func() bool { return strings.Contains(g.Log(), "come right, and is served now") })
}

// This stops the cluster, so it runs alone.
func TestStalledClusterHoldsUpOnlyItsOwnDisks(t *testing.T) {
	image := newImage(t, "16M")
	g := serve(t, "rbd:"+image, "memory:1M")
	stalled, other := g.login(t, "a"), g.login(t, "b")
	rig.Freeze(t, cluster.osd.Process.Pid)
	defer func() { _ = cluster.osd.Process.Signal(syscall.SIGCONT) }()
	stalled.Send(stalled.Command(0, scsi.Write(0, 1, false), iscsi.Writes, 512), rig.Random(1, 512))
	if got := outcome(other.Do(1, scsi.Write(0, 1, true), 0, make([]byte, 512))); got != good {
		t.Errorf("a write to the other disk: %s", got)
	}
	if _, err := rbd.Open(image, rbd.Options{}); err == nil || !strings.Contains(err.Error(), "did not answer") {
		t.Errorf("opening: %v", err)
	}
	rig.Check(t, cluster.osd.Process.Signal(syscall.SIGCONT))
	if got := outcome(stalled.Finish(nil)); got != good {
		t.Errorf("the write that waited: %s", got)
	}
	stalled.holds(1)
}

func TestConformanceIsThatOfAFile(t *testing.T) {
	t.Parallel()
	file, image := serve(t, rig.File(t, 1<<30)).URL("iscsi"), serve(t, "rbd:"+newImage(t, "1G")).URL("iscsi")
	passed := 0
	for _, suite := range slices.Sorted(maps.Keys(conformance.Suites(t))) {
		t.Run(suite, func(t *testing.T) {
			onFile, onImage := conformance.Run(t, file, suite), conformance.Run(t, image, suite)
			for name, result := range onImage {
				if result.Verdict != onFile[name].Verdict {
					t.Errorf("%s %s on a file, and %s on an image:\n%s", name, onFile[name].Verdict, result.Verdict, result.Log)
				}
			}
			passed += len(onImage.With(conformance.Passed))
		})
	}
	t.Logf("%d pass on an image", passed)
}
