package limits

import (
	"bytes"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func (s *fixture) expectNoBuffersLent() {
	s.t.Helper()
	rig.Eventually(s.t, "no buffer is lent", func() bool { return s.Status().BuffersLent == 0 })
}

func TestCommandsWaitWithoutBuffersWhileOthersPass(t *testing.T) {
	s := newFixture(t)
	a, data := login(t, s.Address, "iqn.a"), rig.Random(1, firstBurst)
	a.read(0)
	s.limitDisk(blockingLimit())
	for range window/2 - 1 {
		a.startRead(0, mib)
		a.startWrite(0, data)
	}
	a.expectSilence()
	s.expectNoBuffersLent()
	rig.Same(t, "the disk", s.contents(firstBurst), make([]byte, firstBurst))

	a.read(1)
	for _, cdb := range []scsi.CDB{scsi.TestUnitReady(), scsi.Inquiry(96), scsi.SynchronizeCache(), scsi.PersistentReserveIn(scsi.ActionReadKeys, 96)} {
		if reply := a.Do(0, cdb, 96, nil); reply.Status != scsi.StatusGood {
			t.Errorf("%s got %v, %v", cdb.Opcode().Name(), reply.Status, reply.Sense)
		}
	}
	a.startRead(0, block)
	a.startRead(0, block)
	a.expectSilence() // The window is full.
	if got := s.Sessions()[0].Throttled; got != window {
		t.Errorf("%d commands count as throttled", got)
	}

	s.limitDisk(target.Limit{})
	a.expect(scsi.StatusGood, window)
	rig.Same(t, "the disk", s.contents(firstBurst), data)
	if codes := a.Attentions(0); len(codes) > 0 {
		t.Errorf("the changes of the limit were announced as %v", codes)
	}
}

func TestAbortsBypassALimit(t *testing.T) {
	for _, function := range []iscsi.TaskFunction{iscsi.AbortTask, iscsi.AbortTaskSet, iscsi.ResetLUN, iscsi.ResetTargetWarm} {
		s := newFixture(t)
		s.limitHost("a", blockingLimit())
		a := login(t, s.Address, "iqn.a")
		a.manage(function, a.startWrite(0, rig.Random(1, firstBurst)))
		s.limitHost("a", target.Limit{Bandwidth: mib})
		a.Attentions(0)
		a.read(0)
		rig.Same(t, "the disk", s.contents(firstBurst), make([]byte, firstBurst))
	}
}

func TestNothingElseWaitsForALimit(t *testing.T) {
	for name, act := range map[string]func(*testing.T, *fixture, peer){
		"a hold": func(t *testing.T, s *fixture, a peer) {
			release, err := s.HoldDisks(t.Context(), "vm")
			rig.Check(t, err)
			release()
			a.expectSilence()
		},
		"another host's reset": func(t *testing.T, s *fixture, a peer) {
			b := login(t, s.Address, "iqn.b")
			b.manage(iscsi.ResetLUN, b.startRead(0, block))
			a.expect(scsi.StatusTaskAborted, 2)
		},
		"removing the export and the disk": func(t *testing.T, s *fixture, a peer) {
			rig.Check(t, s.Unexport(t.Context(), "a", "vm"))
			rig.Check(t, s.Unexport(t.Context(), "b", "vm"))
			rig.Check(t, s.RemoveDisk(t.Context(), "vm"))
			a.expect(scsi.StatusTaskAborted, 2)
		},
		"another backend": func(t *testing.T, s *fixture, a peer) {
			rig.Check(t, s.SetDisk(t.Context(), target.Disk{Name: "vm", Backend: &rig.Stallable{Backend: s.vm}, Limit: blockingLimit()}))
			a.expect(scsi.StatusTaskAborted, 2)
			a.Attentions(0)
			a.startRead(0, block)
			a.expectSilence()
		},
		"a logout": func(_ *testing.T, _ *fixture, a peer) {
			a.Send(a.Request(iscsi.OpLogout, iscsi.Final, true), nil)
			a.Expect(iscsi.OpLogoutResponse)
		},
		"ending the session": func(t *testing.T, s *fixture, a peer) {
			if !s.EndSession(s.Sessions()[0].ID) || len(a.ExpectClose()) > 0 {
				t.Error("the session was not found, or its commands were answered")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newFixture(t)
			s.limitDisk(blockingLimit())
			a := login(t, s.Address, "iqn.a")
			a.startWrite(0, rig.Random(1, firstBurst))
			a.startRead(0, block)
			a.expectSilence()
			act(t, s, a)
			rig.Check(t, s.Close())
			rig.Same(t, "the disk", s.contents(firstBurst), make([]byte, firstBurst))
		})
	}
}

func TestShutdownFinishesWhatWaits(t *testing.T) {
	s := newFixture(t)
	s.limitDisk(blockingLimit())
	a, data := login(t, s.Address, "iqn.a"), rig.Random(1, firstBurst)
	a.startWrite(0, data)
	a.expectSilence()
	stopped := make(chan error)
	go func() { stopped <- s.Shutdown(t.Context()) }()
	a.Expect(iscsi.OpAsync)
	a.expect(scsi.StatusGood, 1)
	a.Conn.Close()
	rig.Check(t, <-stopped)
	rig.Same(t, "the disk", s.contents(firstBurst), data)
}

func TestOrderedCommandsKeepTheirOrder(t *testing.T) {
	s := newFixture(t)
	s.limitDisk(blockingLimit())
	a, data := login(t, s.Address, "iqn.a"), rig.Random(1, firstBurst)
	a.startWrite(0, data)
	barrier := a.Command(0, scsi.Inquiry(96), iscsi.Reads, 96)
	barrier[1] += byte(scsi.TaskOrdered - scsi.TaskSimple)
	a.Send(barrier, nil)
	const reads = 40 // Together they need more buffers than a session gets.
	for range reads {
		a.startRead(0, mib)
	}
	a.expectSilence()
	s.expectNoBuffersLent()
	s.limitDisk(target.Limit{})
	a.expect(scsi.StatusGood, 2)
	for range reads {
		if reply := a.Finish(nil); !bytes.HasPrefix(reply.Data, data) {
			t.Fatalf("a read got %v, and not what was written before it", reply.Status)
		}
	}
}

// Together these sessions send more data unasked than the server keeps for any reason.
func TestNoWriteFailsWhenTooMuchDataWaits(t *testing.T) {
	const sessions = 50
	s, data := newFixture(t), rig.Random(1, firstBurst)
	s.limitDisk(blockingLimit())
	var writers []peer
	var last iscsi.Header
	for range sessions {
		p := login(t, s.Address, "iqn.a")
		for range window {
			last = p.startWrite(0, data)
		}
		p.expectSilence()
		writers = append(writers, p)
	}

	// Over iSER, the buffer of such a write comes back only once the initiator cannot reach it.
	disk, written := rig.Dial(t, s.URL("iser+tcp", 0), initiator.Options{InitiatorName: "iqn.b"}), make(chan error, 1)
	long := rig.Random(2, mib)
	go func() {
		_, err := disk.WriteAt(long, mib)
		written <- err
	}()
	rig.Eventually(t, "the write has run", func() bool { return bytes.Equal(s.contents(2 * mib)[mib:], long) })
	s.expectNoBuffersLent()
	if len(written) > 0 {
		t.Fatalf("a write was answered in spite of the limit: %v", <-written)
	}
	b := login(t, s.Address, "iqn.b")
	b.startWrite(1, data)
	b.expect(scsi.StatusGood, 1)

	writers[sessions-1].manage(iscsi.AbortTask, last)
	writers[sessions-2].Conn.Close()
	s.limitDisk(target.Limit{IOPS: 100000})
	for _, p := range writers[:sessions-2] {
		p.expect(scsi.StatusGood, window)
	}
	writers[sessions-1].expect(scsi.StatusGood, window-1)
	writers[sessions-1].expectSilence()
	rig.Check(t, <-written)
	s.expectNoBuffersLent()
}

// A disk that has lost a flush stays failed until its backend has been taken away and given back.
func TestFailedDiskRecoversAndKeepsItsLimit(t *testing.T) {
	s, limit := newFixture(t), target.Limit{IOPS: 5000}
	failing := &failingOnce{Backend: s.vm}
	s.vm = failing
	s.limitDisk(limit)
	a := login(t, s.Address, "iqn.a")
	a.Do(0, scsi.SynchronizeCache(), 0, nil)
	if status, _ := s.DiskStatus("vm"); status.Health != target.HealthFailed {
		t.Fatalf("the disk is %+v", status)
	}
	rig.Check(t, s.SetDisk(t.Context(), target.Disk{Name: "vm"}))
	s.limitDisk(limit)
	a.Attentions(0)
	status, _ := s.DiskStatus("vm")
	if reply := a.Do(0, scsi.SynchronizeCache(), 0, nil); reply.Status != scsi.StatusGood || !status.Ready || status.Limit != limit {
		t.Errorf("a flush got %v, and the disk is %+v", reply.Sense, status)
	}
}

type failingOnce struct {
	backend.Backend
	failed atomic.Bool
}

func (f *failingOnce) Sync() error {
	if !f.failed.Swap(true) {
		return syscall.EIO
	}
	return nil
}
