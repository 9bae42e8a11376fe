package sessions

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// serveExports starts a server whose target has the exports, and the hosts a and b.
func serveExports(t *testing.T, rules []target.Rule, disks ...target.Disk) *rig.Server {
	config := configOf(disks...)
	config.Targets[0].Exports, config.Targets[0].Access = true, rules
	s := rig.Serve(t, config)
	for _, name := range []string{"a", "b"} {
		rig.Check(t, s.SetHost(t.Context(), target.Host{Name: name, Initiators: []string{"iqn." + name}}))
	}
	return s
}

// memoryFor returns a backend for a server that runs already, and closes that server before the backend.
func memoryFor(t *testing.T, s *rig.Server, size int64) backend.Backend {
	m := memory(t, size)
	t.Cleanup(func() { _ = s.Close() })
	return m
}

func export(t *testing.T, s *rig.Server, b backend.Backend, e target.Export) {
	t.Helper()
	rig.Check(t, s.SetDisk(t.Context(), target.Disk{Name: e.Disk, Backend: b}))
	rig.Check(t, s.Export(t.Context(), e))
}

func admits(t *testing.T, s *rig.Server, name string) bool {
	response, _ := rig.Connect(t, s.Address).Step(iscsi.OperationalStage, iscsi.FullFeature, "InitiatorName="+name, "TargetName="+rig.TargetName)
	return response.LoginStatus() == iscsi.LoginOK
}

func writeBlock(p *rig.Peer, lun uint16) rig.Reply {
	p.Attentions(lun)
	return p.Do(lun, scsi.Write(0, 1, false), 0, rig.Random(1, block))
}

// stallWrite logs in as host a, whose LUN 0 is the disk, and leaves a write waiting in the disk until resume.
func stallWrite(t *testing.T, s *rig.Server, disk *rig.Stallable) (p *rig.Peer, resume func()) {
	p, resume = login(t, s, "iqn.a"), disk.Stall(t)
	startWrite(p, 0, rig.Random(1, firstBurst))
	rig.Eventually(t, "the write reaches the disk", func() bool { return disk.Waiting() == 1 })
	return p, resume
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestOnlyAnExportShowsAnAddedDisk(t *testing.T) {
	s := serveExports(t, []target.Rule{{}}, target.Disk{Backend: memory(t, mib)})
	a, b, stranger := login(t, s, "iqn.a"), login(t, s, "iqn.b"), login(t, s, "iqn.stranger")
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "vm", LUN: 1})
	rig.Check(t, s.Export(t.Context(), target.Export{Host: "b", Disk: "vm", LUN: 7, ReadOnly: true}))

	if got := a.Attentions(0); !slices.Equal(got, []scsi.Code{scsi.CodeReportedLUNsChanged}) || len(stranger.Attentions(0)) > 0 {
		t.Errorf("the host was told %v, or a stranger was told something", got)
	}
	for what, c := range map[string]struct {
		reply rig.Reply
		want  scsi.Code
	}{
		"the writer":               {writeBlock(a, 1), 0},
		"the writer, by the rule":  {writeBlock(a, 0), 0},
		"the reader":               {writeBlock(b, 7), scsi.CodeWriteProtected},
		"another host's LUN":       {writeBlock(b, 1), scsi.CodeLUNNotSupported},
		"one that the rules admit": {writeBlock(stranger, 1), scsi.CodeLUNNotSupported},
	} {
		if c.reply.Sense.Code != c.want {
			t.Errorf("%s got %v", what, c.reply.Sense)
		}
	}
	rig.Same(t, "what the reader sees", b.Do(7, scsi.Read(0, 1), block, nil).Data, rig.Random(1, block))

	for what, err := range map[string]error{
		"a LUN that is taken":       errors.Join(s.SetDisk(t.Context(), target.Disk{Name: "other"}), s.Export(t.Context(), target.Export{Host: "a", Disk: "other", LUN: 1})),
		"a second LUN":              s.Export(t.Context(), target.Export{Host: "a", Disk: "vm", LUN: 2}),
		"removing an exported disk": s.RemoveDisk(t.Context(), "vm"),
		"removing its host":         s.RemoveHost(t.Context(), "a"),
		"another host's initiator":  s.SetHost(t.Context(), target.Host{Name: "c", Initiators: []string{"IQN.A"}}),
		"a configured disk's name":  s.SetDisk(t.Context(), target.Disk{Name: s.Status().Disks[0].Name}),
	} {
		if err == nil {
			t.Errorf("%s was accepted", what)
		}
	}
	if reply := writeBlock(a, 1); reply.Status != scsi.StatusGood {
		t.Errorf("after the refusals, a write got %v", reply.Sense)
	}
}

func TestHostsAndRulesEachHaveTheirOwnCredentials(t *testing.T) {
	secret := target.Credentials{User: "a", Secret: "a secret of host a"}
	s := serveExports(t, []target.Rule{{Initiator: "iqn.a"}}, target.Disk{Backend: memory(t, mib)})
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "vm", LUN: 1})
	unproved := login(t, s, "iqn.a")
	rig.Check(t, s.SetHost(t.Context(), target.Host{Name: "a", Initiators: []string{"iqn.a"}, CHAP: secret}))
	for _, p := range []*rig.Peer{unproved, login(t, s, "iqn.a")} {
		if ruled, exported := writeBlock(p, 0), writeBlock(p, 1); ruled.Status != scsi.StatusGood || exported.Sense.Code != scsi.CodeLUNNotSupported {
			t.Errorf("without the secret, the rule's disk gives %v, and the export %v", ruled.Sense, exported.Sense)
		}
	}
	for lun := range 2 {
		rig.Dial(t, s.URL("iscsi", lun), initiator.Options{InitiatorName: "iqn.a", CHAP: secret})
	}

	elsewhere := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	b := login(t, s, "iqn.b")
	rig.Check(t, s.SetHost(t.Context(), target.Host{Name: "b", Initiators: []string{"iqn.b"}, Networks: elsewhere}))
	b.ExpectClose()
	if admits(t, s, "iqn.b") || admits(t, s, "iqn.stranger") {
		t.Error("a host from another network, or a stranger, has logged in")
	}
}

func TestColdResetOfAHostWithARuleAndAnExport(t *testing.T) {
	for _, readOnly := range []bool{false, true} {
		s := serveExports(t, []target.Rule{{}}, target.Disk{Backend: memory(t, mib)})
		export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "vm", LUN: 1, ReadOnly: readOnly})
		a, b := login(t, s, "iqn.a"), login(t, s, "iqn.b")
		a.Send(a.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.ResetTargetCold), true), nil)
		a.ExpectClose()
		b.Send(b.Request(iscsi.OpNOPOut, iscsi.Final, true), nil)
		if readOnly {
			b.Expect(iscsi.OpNOPIn)
		} else if len(b.ExpectClose()) > 0 {
			t.Error("another host's session has outlived a writer's cold reset")
		}
	}
}

func TestColdResetOfAHostSparesHostsOfOtherDisks(t *testing.T) {
	s := serveExports(t, nil)
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "shared"})
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "b", Disk: "own"})
	rig.Check(t, s.SetHost(t.Context(), target.Host{Name: "c", Initiators: []string{"iqn.c"}}))
	rig.Check(t, s.Export(t.Context(), target.Export{Host: "c", Disk: "shared", ReadOnly: true}))
	a, b, c := login(t, s, "iqn.a"), login(t, s, "iqn.b"), login(t, s, "iqn.c")
	a.Send(a.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.ResetTargetCold), true), nil)
	a.ExpectClose()
	c.ExpectClose()
	s.Status() // This takes the lock under which the sessions are ended.
	b.Send(b.Request(iscsi.OpNOPOut, iscsi.Final, true), nil)
	b.Expect(iscsi.OpNOPIn)
}

func TestUnexportWaitsForTheHostsWrites(t *testing.T) {
	for _, hangsUp := range []bool{false, true} {
		s := serveExports(t, nil)
		disk := &rig.Stallable{Backend: memoryFor(t, s, mib)}
		export(t, s, disk, target.Export{Host: "a", Disk: "vm"})
		p, resume := stallWrite(t, s, disk)
		if hangsUp {
			p.Conn.Close()
			rig.Eventually(t, "the session is gone", func() bool { return len(s.Status().Sessions) == 0 })
		}
		for range 2 {
			if err := s.Unexport(briefly(t), "a", "vm"); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("with a write in the backend, got %v", err)
			}
		}
		export(t, s, memoryFor(t, s, mib), target.Export{Host: "b", Disk: "other"})
		resume()
		rig.Check(t, s.Unexport(t.Context(), "a", "vm"))
		rig.Same(t, "the disk", contents(t, disk.Backend, firstBurst), rig.Random(1, firstBurst))
		rig.Check(t, s.RemoveDisk(t.Context(), "vm"))
		if admits(t, s, "iqn.stranger") {
			t.Error("a target with only exports has admitted a stranger")
		}
	}
}

// The session may or may not have noticed that it has lost its host when Unexport begins, so this tries repeatedly.
func TestUnexportWaitsForAnInitiatorThatTheHostHasJustLost(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for range 10 {
		s := serveExports(t, nil)
		disk := &rig.Stallable{Backend: memoryFor(t, s, mib)}
		export(t, s, disk, target.Export{Host: "a", Disk: "vm"})
		_, resume := stallWrite(t, s, disk)
		_ = s.SetHost(ended, target.Host{Name: "a", Initiators: []string{"iqn.new"}}) // It does not wait for the session.
		if err := s.Unexport(briefly(t), "a", "vm"); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("with a write in the backend, got %v", err)
		}
		resume()
		rig.Check(t, s.Unexport(t.Context(), "a", "vm"))
		rig.Check(t, s.Close())
	}
}

func TestWriteOnAFormerBackendIsWaitedFor(t *testing.T) {
	s := serveExports(t, nil)
	former := &rig.Stallable{Backend: memoryFor(t, s, mib)}
	export(t, s, former, target.Export{Host: "a", Disk: "vm"})
	next := memoryFor(t, s, mib)
	p, resume := stallWrite(t, s, former)
	replaced := make(chan error, 1)
	go func() { replaced <- s.SetDisk(t.Context(), target.Disk{Name: "vm", Backend: next}) }()
	rig.Eventually(t, "the disk has its new backend", func() bool { return len(p.Attentions(0)) > 0 })

	_, holdErr := s.HoldDisks(briefly(t), "vm")
	for what, err := range map[string]error{
		"a hold":                      holdErr,
		"a flush":                     s.FlushDisk(briefly(t), "vm"),
		"making the export read-only": s.Export(briefly(t), target.Export{Host: "a", Disk: "vm", ReadOnly: true}),
		"removing the export":         s.Unexport(briefly(t), "a", "vm"),
	} {
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with a write in the former backend, %s got %v", what, err)
		}
	}
	resume()
	rig.Check(t, <-replaced)
	rig.Check(t, s.Unexport(t.Context(), "a", "vm"))
}

func TestDisksAreHeldAllOrNone(t *testing.T) {
	s := serveExports(t, nil)
	stalled, healthy := &rig.Stallable{Backend: memoryFor(t, s, mib)}, memoryFor(t, s, mib)
	export(t, s, stalled, target.Export{Host: "a", Disk: "stalled"})
	export(t, s, healthy, target.Export{Host: "b", Disk: "healthy"})
	a, resume := stallWrite(t, s, stalled)
	b := login(t, s, "iqn.b")
	if _, err := s.HoldDisks(briefly(t), "healthy", "stalled"); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), `"stalled"`) {
		t.Fatalf("got %v", err)
	}
	if reply := writeBlock(b, 0); reply.Status != scsi.StatusGood {
		t.Fatalf("after the failed hold, a write got %v", reply.Sense)
	}
	resume()
	a.Finish(nil)

	release, err := s.HoldDisks(t.Context(), "healthy", "stalled")
	rig.Check(t, err)
	before := contents(t, healthy, firstBurst)
	startWrite(b, 0, rig.Random(2, firstBurst))
	b.Send(b.Request(iscsi.OpNOPOut, iscsi.Final, true), nil)
	b.Expect(iscsi.OpNOPIn)
	rig.Same(t, "the held disk", contents(t, healthy, firstBurst), before)
	release()
	if reply := b.Finish(nil); reply.Status != scsi.StatusGood {
		t.Errorf("the write that waited got %v", reply.Sense)
	}
}

func TestAddedDiskKeepsItsReservationWithANewBackend(t *testing.T) {
	s := serveExports(t, nil)
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "vm"})
	rig.Check(t, s.Export(t.Context(), target.Export{Host: "b", Disk: "vm"}))
	a, b := login(t, s, "iqn.a"), login(t, s, "iqn.b")
	a.Do(0, scsi.CDB{byte(scsi.OpReserve6)}, 0, nil)
	for _, next := range []backend.Backend{nil, memoryFor(t, s, 2*mib)} {
		rig.Check(t, s.SetDisk(t.Context(), target.Disk{Name: "vm", Backend: next}))
	}
	if status, _ := s.DiskStatus("vm"); status.Size != 2*mib || !status.Ready {
		t.Errorf("the disk is %+v", status)
	}
	if holder, other := writeBlock(a, 0), writeBlock(b, 0); holder.Status != scsi.StatusGood || other.Status != scsi.StatusReservationConflict {
		t.Errorf("the holder got %v, and the other host %v", holder.Status, other.Status)
	}
}

// slowSync is a backend whose flushes take long enough for a test to see one that nobody waits for.
type slowSync struct {
	backend.Backend
	finished atomic.Int32
}

func (b *slowSync) Sync() error {
	time.Sleep(20 * time.Millisecond)
	b.finished.Add(1)
	return nil
}

func TestRefusedBackendMayBeClosedAtOnce(t *testing.T) {
	s := serveExports(t, nil)
	export(t, s, memoryFor(t, s, 2*mib), target.Export{Host: "a", Disk: "vm"})
	smaller := &slowSync{Backend: memoryFor(t, s, mib)}
	if err := s.SetDisk(t.Context(), target.Disk{Name: "vm", Backend: smaller}); err == nil || !strings.Contains(err.Error(), "shrink") {
		t.Fatalf("got %v", err)
	}
	flushes := smaller.finished.Load()
	rig.Check(t, s.Close())
	if smaller.finished.Load() != flushes {
		t.Error("the server still used the backend after it had refused it")
	}
}

func TestReloadLeavesExportsAlone(t *testing.T) {
	s := serveExports(t, []target.Rule{{Initiator: "iqn.a"}})
	export(t, s, memoryFor(t, s, mib), target.Export{Host: "a", Disk: "vm"})
	p, next := login(t, s, "iqn.a"), s.Config
	for what, changed := range map[string]target.Target{
		"a disk at its LUN":    {Name: rig.TargetName, Exports: true, Disks: []target.Disk{{Backend: memoryFor(t, s, mib)}}},
		"a disk with its name": {Name: rig.TargetName, Exports: true, Disks: []target.Disk{{LUN: 1, Name: "vm"}}},
		"no target for it":     {Name: rig.TargetName},
	} {
		next.Targets = []target.Target{changed}
		if _, err := s.Reload(next); err == nil {
			t.Errorf("a reload with %s was accepted", what)
		}
	}
	next.Targets = []target.Target{{Name: rig.TargetName, Exports: true}}
	change, err := s.Apply(t.Context(), next)
	if reply := writeBlock(p, 0); err != nil || len(change.Ended) > 0 || reply.Status != scsi.StatusGood {
		t.Errorf("without its rule: %v, %q, and a write got %v", err, change.Ended, reply.Sense)
	}
}

func TestLoginsWaitUntilExportsAreRestored(t *testing.T) {
	config := configOf()
	config.Targets[0].Exports = true
	var p *rig.Peer
	config.Prepare = func(s *target.Server) error {
		p = rig.Connect(t, s.Addrs()[0].String())
		h := p.Request(iscsi.OpLogin, iscsi.StageFlags(iscsi.OperationalStage, iscsi.FullFeature), true)
		p.Send(h, []byte("InitiatorName=iqn.a\x00TargetName="+rig.TargetName+"\x00"))
		rig.Eventually(t, "the connection has arrived", func() bool { return s.Status().Connections == 1 })
		return s.SetHost(t.Context(), target.Host{Name: "a", Initiators: []string{"iqn.a"}})
	}
	s := rig.Serve(t, config)
	if status := p.Expect(iscsi.OpLoginResponse).LoginStatus(); status != iscsi.LoginOK {
		t.Fatalf("the login got %v", status)
	}

	session := s.Status().Sessions[0]
	if session.Host != "a" || !s.EndSession(session.ID) || s.EndSession(session.ID) {
		t.Errorf("the session %+v was not ended once", session)
	}
	p.ExpectClose()
}
