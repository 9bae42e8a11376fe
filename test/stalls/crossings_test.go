package stalls

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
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

func postReserveOut(p *rig.Peer, action scsi.ServiceAction, key, actionKey uint64) {
	cdb := scsi.PersistentReserveOut(action, scsi.WriteExclusive)
	p.Send(p.Command(0, cdb, iscsi.Writes, scsi.ReserveOutLength), scsi.AppendReserveOut(nil, key, actionKey, false))
}

func reserveOut(t *testing.T, p *rig.Peer, action scsi.ServiceAction, key, actionKey uint64) {
	t.Helper()
	postReserveOut(p, action, key, actionKey)
	good(t, "PERSISTENT RESERVE OUT", p.Finish(nil))
}

func awaitHolder(t *testing.T, s *rig.Server, key uint64) {
	t.Helper()
	observer := login(t, s.Address, "observer")
	rig.Eventually(t, "the reservation has a new holder", func() bool {
		data := observer.Do(0, scsi.PersistentReserveIn(scsi.ActionReadReservation, 24), 24, nil).Data
		return len(data) == 24 && binary.BigEndian.Uint64(data[8:]) == key
	})
}

// A reload changes the disk's serial number while the loser's write is in its backend.
func TestPreemptAndAbortWaitsForAWriteFromBeforeAReload(t *testing.T) {
	disk := newTrapped(t)
	s := rig.Serve(t, rig.Disks(disk))
	loser, winner := login(t, s.Address, "loser"), login(t, s.Address, "winner")
	reserveOut(t, loser, scsi.ActionRegister, 0, 0xa)
	reserveOut(t, winner, scsi.ActionRegister, 0, 0xb)
	reserveOut(t, loser, scsi.ActionReserve, 0xa, 0)
	disk.write.catch(t, func() { postWrite(loser, 0, 0, 'A') })
	reloaded := startReload(t, s, withSerial(s))
	rig.Eventually(t, "the reload is in force", func() bool { return s.Status().Disks[0].Serial == "another" })

	winner.Attentions(0)
	postReserveOut(winner, scsi.ActionPreemptAndAbort, 0xb, 0xa)
	awaitHolder(t, s, 0xb)
	unanswered(winner)
	disk.write.open()
	good(t, "PREEMPT AND ABORT", winner.Finish(nil))
	good(t, "the winner's write", winner.Do(0, writeCDB(0), 0, pageOf('B')))
	reloaded()
	want(t, "the loser's write", loser.Finish(nil), scsi.StatusTaskAborted)
	holds(t, winner, 0, 0, 'B')
}

func TestWriteFromBeforeAReloadDoesNotLandOnALaterOne(t *testing.T) {
	type step func([]target.Disk) []target.Disk
	edit := func(change func(*target.Disk)) step {
		return func(disks []target.Disk) []target.Disk {
			change(&disks[0])
			return disks
		}
	}
	wrap := edit(func(d *target.Disk) { d.Backend = &struct{ backend.Backend }{d.Backend} })
	remove, restore := func([]target.Disk) []target.Disk { return nil }, edit(func(*target.Disk) {})
	for name, steps := range map[string][]step{
		"serial":             {edit(func(d *target.Disk) { d.Serial = "another" })},
		"name":               {edit(func(d *target.Disk) { d.Name = "another" })},
		"read-only and back": {edit(func(d *target.Disk) { d.ReadOnly = true }), restore},
		"missing and back":   {edit(func(d *target.Disk) { d.Backend = nil }), restore},
		"removed and back":   {remove, restore},
		"wrapped":            {wrap},
		"removed, wrapped":   {remove, wrap},
	} {
		t.Run(name, func(t *testing.T) {
			disk := newTrapped(t)
			s := rig.ServeStateless(t, rig.Disks(disk))
			early := login(t, s.Address, "early")
			disk.write.catch(t, func() { postWrite(early, 0, 0, 'A') })
			for _, step := range steps {
				_, err := s.Apply(t.Context(), with(s, step))
				rig.Check(t, err)
			}
			unanswered(early)
			late := login(t, s.Address, "late")
			postWrite(late, 0, 0, 'B')
			unanswered(late)
			disk.write.open()
			good(t, "the later write", late.Finish(nil))
			want(t, "the earlier write", early.Finish(nil), scsi.StatusTaskAborted)
			holds(t, late, 0, 0, 'B')
		})
	}
}

// The host logs in again while its old session's write is in the backend.
func TestNewSessionWaitsOnlyForTheBlocksOfTheOld(t *testing.T) {
	disk := newTrapped(t)
	s := rig.ServeStateless(t, rig.Disks(disk, rig.Memory(t, mib)))
	old, again := login(t, s.Address, "host"), rig.Connect(t, s.Address)
	disk.write.catch(t, func() { postWrite(old, 0, 0, 'A') })
	again.ISID = old.ISID
	again.Login("iqn.2026-01.test:host", rig.TargetName)
	postWrite(again, 0, 0, 'B')
	works(t, again, 1)
	holds(t, again, 0, 1, 0)
	disk.write.open()
	good(t, "the new session's write", again.Finish(nil))
	holds(t, again, 0, 0, 'B')
	rig.Eventually(t, "the buffers are back", func() bool { return s.Status().BuffersLent == 0 })
}

func TestReservationMadeDuringAReloadIsKept(t *testing.T) {
	second := newTrapped(t)
	s := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	holder, other := login(t, s.Address, "holder"), login(t, s.Address, "other")
	var reloaded func()
	second.size.catch(t, func() { reloaded = startReload(t, s, withSerial(s, target.Disk{LUN: 1, Backend: second})) })
	reserveOut(t, holder, scsi.ActionRegister, 0, 0xa)
	reserveOut(t, holder, scsi.ActionReserve, 0xa, 0)
	second.size.open()
	reloaded()
	other.Attentions(0)
	want(t, "the other's write", other.Do(0, writeCDB(0), 0, pageOf(1)), scsi.StatusReservationConflict)
}

// failsOnce loses one flush.
type failsOnce struct {
	backend.Backend
	failed atomic.Bool
}

func (f *failsOnce) Sync() error {
	if !f.failed.Swap(true) {
		return syscall.EIO
	}
	return nil
}

func TestLostFlushOutlastsAReload(t *testing.T) {
	s := rig.Serve(t, rig.Disks(&failsOnce{Backend: rig.Memory(t, mib)}))
	p := login(t, s.Address, "host")
	want(t, "the first flush", p.Do(0, scsi.SynchronizeCache(), 0, nil), scsi.StatusCheckCondition)
	startReload(t, s, withSerial(s))()
	p.Attentions(0)
	want(t, "a flush after the reload", p.Do(0, scsi.SynchronizeCache(), 0, nil), scsi.StatusCheckCondition)
	if d := s.Status().Disks[0]; d.Ready || d.Health != target.HealthFailed || !strings.Contains(d.Reason, "flush") {
		t.Errorf("the disk is %+v", d)
	}
}

func TestAbortedCompareAndWriteIsNotRepeated(t *testing.T) {
	disk := newTrapped(t)
	s := rig.Serve(t, rig.Disks(disk))
	host, other := rig.Dial(t, s.URL("iscsi", 0), initiator.Options{}), login(t, s.Address, "other")
	var ended func()
	disk.write.catch(t, func() {
		ended = background(t, func() error {
			cdb := scsi.CompareAndWrite(0, page/block)
			if _, err := host.Do(t.Context(), initiator.Command{CDB: cdb[:], Out: append(pageOf(0), pageOf('L')...)}); !errors.Is(err, initiator.ErrInterrupted) {
				return fmt.Errorf("the caller is told %w", err)
			}
			return nil
		})
	})
	reset := other.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.ResetLUN), true)
	reset.Set(iscsi.ReferencedTag, iscsi.NoTag)
	other.Send(reset, nil)
	unanswered(other)
	disk.write.open()
	ended()
	other.Expect(iscsi.OpTaskResponse)
	other.Attentions(0)
	holds(t, other, 0, 0, 'L')
}

// leaveStalledRead leaves a read in a stalled LUN 0, and returns its session.
func leaveStalledRead(t *testing.T, s *rig.Server, stalled *rig.Stallable, name string) *rig.Peer {
	t.Helper()
	p, before := login(t, s.Address, name), stalled.Waiting()
	p.Send(p.Command(0, readCDB(0), iscsi.Reads, page), nil)
	rig.Eventually(t, "the read reaches the backend", func() bool { return stalled.Waiting() > before })
	return p
}

func TestDeadSessionsKeepOnlyTheStalledDisksBuffers(t *testing.T) {
	const sessions, writes = 6, 8
	stalled := &rig.Stallable{Backend: rig.Memory(t, mib)}
	s := rig.Serve(t, rig.Disks(stalled, rig.Memory(t, 16*mib)))
	stalled.Stall(t)
	for i := range sessions {
		p := leaveStalledRead(t, s, stalled, fmt.Sprint("dead", i))
		for range writes {
			p.Send(p.Command(1, scsi.Write(0, mib/block, false), iscsi.Writes, mib), nil)
			p.Expect(iscsi.OpR2T)
		}
		p.Conn.Close()
	}
	rig.Eventually(t, "the sessions are gone, and keep only their reads' buffers", func() bool {
		status := s.Status()
		return len(status.Sessions) == 0 && status.BuffersLent == sessions*page
	})
	works(t, login(t, s.Address, "fresh"), 1)
}

func TestDroppingAHealthyDiskDoesNotWaitForAStalledOne(t *testing.T) {
	stalled := &rig.Stallable{Backend: rig.Memory(t, mib)}
	s := rig.Serve(t, rig.Disks(stalled, rig.Memory(t, mib)))
	stalled.Stall(t)
	leaveStalledRead(t, s, stalled, "alive")
	leaveStalledRead(t, s, stalled, "dead").Conn.Close()
	startReload(t, s, with(s, func(disks []target.Disk) []target.Disk { return disks[:1] }))()
}

// A reload that drops a stalled disk waits for it. The next one does not.
func TestRevocationDoesNotWaitForAnEarlierReload(t *testing.T) {
	stalled := &rig.Stallable{Backend: rig.Memory(t, mib)}
	s := rig.Serve(t, rig.Disks(stalled, rig.Memory(t, mib)))
	resume := stalled.Stall(t)
	revoked := leaveStalledRead(t, s, stalled, "revoked")
	next := with(s, func(disks []target.Disk) []target.Disk { return disks[1:] })
	dropped := startReload(t, s, next)
	rig.Eventually(t, "the disk is dropped", func() bool { return len(s.Status().Disks) == 1 })
	next.Targets = []target.Target{{Name: rig.TargetName, Disks: next.Targets[0].Disks, Access: []target.Rule{{Initiator: "iqn.other"}}}}
	startReload(t, s, next)()
	revoked.ExpectClose()
	resume()
	dropped()
}

func TestReloadGoesOnWithoutTheSizeOfAStalledDisk(t *testing.T) {
	disk, second := newTrapped(t), rig.Memory(t, mib)
	s := rig.Serve(t, rig.Disks(disk))
	var reloaded func()
	disk.size.catch(t, func() { reloaded = startReload(t, s, withSerial(s, target.Disk{LUN: 1, Backend: second})) })
	reloaded()
	if disks := s.Status().Disks; len(disks) != 2 || disks[0].Size != mib {
		t.Errorf("the disks are %+v", disks)
	}
}

func TestApplyGivesUpOnABackendThatDoesNotOpen(t *testing.T) {
	second := newTrapped(t)
	s := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	ctx, cancel := context.WithCancel(t.Context())
	var change target.Change
	var ended func()
	second.size.catch(t, func() {
		ended = background(t, func() (err error) {
			if change, err = s.Apply(ctx, withSerial(s, target.Disk{LUN: 1, Name: "second", Backend: second})); !errors.Is(err, context.Canceled) {
				return fmt.Errorf("the caller is told %w", err)
			}
			return nil
		})
	})
	cancel()
	ended()
	if changes, err := s.Reload(s.Config); err != nil || len(changes) > 0 {
		t.Errorf("going back changed %q, %v", changes, err)
	}
	select {
	case <-change.Draining["second"]:
		t.Fatal("the backend is said to be free while it has a call")
	default:
	}
	second.size.open()
	<-change.Draining["second"]
}

// The session has used up its quota on a LUN whose disk has stalled.
func TestNewDiskOfALUNIsNotChargedForTheOld(t *testing.T) {
	const quota = 8
	stalled, successor := &rig.Stallable{Backend: rig.Memory(t, quota*mib)}, rig.Memory(t, mib)
	s := rig.Serve(t, rig.Disks(stalled))
	stalled.Stall(t)
	p := login(t, s.Address, "host")
	for i := range uint64(quota) {
		p.Send(p.Command(0, scsi.Read(i*mib/block, mib/block), iscsi.Reads, mib), nil)
	}
	rig.Eventually(t, "the reads reach the backend", func() bool { return stalled.Waiting() == quota })
	_, err := s.Apply(t.Context(), with(s, func([]target.Disk) []target.Disk { return []target.Disk{{Name: "new", Backend: successor}} }))
	rig.Check(t, err)
	works(t, p, 0)
}
