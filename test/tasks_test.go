package test

import (
	"fmt"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// manage sends a task management request. For an abort, victim is the command's header.
func manage(peer *rig.Peer, function iscsi.TaskFunction, lun uint16, victim *iscsi.Header) {
	h := peer.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(function), true)
	h.SetLUN(scsi.EncodeLUN(lun))
	h.Set(iscsi.ReferencedTag, iscsi.NoTag)
	if function == iscsi.AbortTask {
		h.Set(iscsi.ReferencedTag, victim.Get(iscsi.TaskTag))
		h.Set(iscsi.RefCmdSN, victim.Get(iscsi.CmdSN))
	}
	peer.Send(h, nil)
}

// ping shows that the target has dealt with what was sent before, and has had nothing to say.
func ping(t *testing.T, peer *rig.Peer, data []byte) {
	t.Helper()
	h := peer.Request(iscsi.OpNOPOut, iscsi.Final, true)
	h.Set(iscsi.TransferTag, iscsi.NoTag)
	peer.Send(h, data)
	echo := peer.Expect(iscsi.OpNOPIn)
	equal(t, "the echo's tag", echo.Get(iscsi.TaskTag), h.Get(iscsi.TaskTag))
	rig.Same(t, "the echo", echo.Data, data)
}

// stalledWrite leaves a write of block 0 of LUN 0 waiting in the backend.
func stalledWrite(t *testing.T, peer *rig.Peer, disk *rig.Stallable, data []byte) (command iscsi.Header, resume func()) {
	resume = disk.Stall(t)
	command = peer.Command(0, scsi.Write(0, 1, false), iscsi.Writes, block)
	peer.Send(command, data)
	rig.Eventually(t, "the write reaches the backend", func() bool { return disk.Waiting() == 1 })
	return command, resume
}

func TestTaskManagement(t *testing.T) {
	for _, c := range []struct {
		name     string
		function iscsi.TaskFunction
		// told is what another initiator then hears from each LUN.
		told [2][]scsi.Code
	}{
		{name: "abort task", function: iscsi.AbortTask},
		{name: "abort task set", function: iscsi.AbortTaskSet},
		{name: "clear task set", function: iscsi.ClearTaskSet},
		{"LUN reset", iscsi.ResetLUN, [2][]scsi.Code{{scsi.CodeDeviceReset}, nil}},
		{"warm reset", iscsi.ResetTargetWarm, [2][]scsi.Code{{scsi.CodePowerOnOrReset}, {scsi.CodePowerOnOrReset}}},
	} {
		start := func(t *testing.T) (disk *rig.Stallable, server *rig.Server, peer *rig.Peer) {
			disk = &rig.Stallable{Backend: rig.Memory(t, mib)}
			server = rig.Serve(t, rig.Disks(disk, rig.Memory(t, mib)))
			return disk, server, login(t, server, alice)
		}
		t.Run(c.name+" waits for a write in the backend", func(t *testing.T) {
			disk, server, peer := start(t)
			other := login(t, server, bob)
			command, resume := stalledWrite(t, peer, disk, rig.Random(1, block))
			manage(peer, c.function, 0, &command)
			ping(t, peer, nil)
			resume()
			equal(t, "the response", peer.Expect(iscsi.OpTaskResponse).Response(), iscsi.TaskComplete)
			ping(t, peer, nil)
			for lun, want := range c.told {
				equal(t, fmt.Sprint("the unit attentions of LUN ", lun), fmt.Sprint(other.Attentions(uint16(lun))), fmt.Sprint(want))
			}
			peer.Attentions(0)
			wantStatus(t, "the next write", peer.Do(0, scsi.Write(0, 1, false), 0, make([]byte, block)), scsi.StatusGood)
		})
		t.Run(c.name+" ends a write that awaits its data", func(t *testing.T) {
			disk, server, peer := start(t)
			command := peer.Command(0, scsi.Write(0, 64, false), iscsi.Writes, 64*block)
			peer.Send(command, nil)
			r2t := peer.Expect(iscsi.OpR2T)
			manage(peer, c.function, 0, &command)
			peer.SendData(r2t, rig.Random(1, 64*block)) // RFC 7143 has the initiator go on answering.
			equal(t, "the response", peer.Expect(iscsi.OpTaskResponse).Response(), iscsi.TaskComplete)
			ping(t, peer, nil)
			rig.Same(t, "the disk", contents(t, disk, 0, 64*block), make([]byte, 64*block))
			rig.Eventually(t, "the buffer is back", func() bool { return server.Status().BuffersLent == 0 })
		})
	}
}

func TestResetEndsAnotherInitiatorsWriteFirst(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, mib)}
	server := rig.Serve(t, rig.Disks(disk))
	victim, peer := login(t, server, alice), login(t, server, bob)
	_, resume := stalledWrite(t, victim, disk, rig.Random(1, block))
	manage(peer, iscsi.ResetLUN, 0, nil)
	ping(t, peer, nil)
	resume()
	equal(t, "the response", peer.Expect(iscsi.OpTaskResponse).Response(), iscsi.TaskComplete)
	wantStatus(t, "the victim's write", victim.Finish(nil), scsi.StatusTaskAborted)
}

func TestColdResetClosesTheTargetsSessions(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	config.Targets = append(config.Targets, rig.Disks(rig.Memory(t, mib)).Targets[0])
	config.Targets[1].Name, config.Targets[1].Disks[0].Name = rig.TargetName+"2", "other"
	server := rig.Serve(t, config)
	peer, other, stranger := login(t, server, alice), login(t, server, bob), rig.Connect(t, server.Address)
	stranger.Login(bob, rig.TargetName+"2")

	manage(peer, iscsi.ResetTargetCold, 0, nil)
	equal(t, "the response", peer.Expect(iscsi.OpTaskResponse).Response(), iscsi.TaskComplete)
	peer.ExpectClose()
	other.ExpectClose()
	equal(t, "another target's unit attentions", len(stranger.Attentions(0)), 0)
	ping(t, login(t, server, alice), nil)
}

func TestTaskManagementRefusals(t *testing.T) {
	const clearACA, undefined = 3, 0x55
	peer := login(t, rig.Serve(t, rig.Disks(rig.Memory(t, mib))), alice)
	finished := peer.Command(0, scsi.TestUnitReady(), 0, 0)
	peer.Send(finished, nil)
	peer.Finish(nil)
	for _, c := range []struct {
		function iscsi.TaskFunction
		lun      uint16
		want     byte
	}{
		{iscsi.AbortTask, 0, iscsi.TaskNotFound},
		{iscsi.AbortTaskSet, 9, iscsi.TaskNoLUN},
		{iscsi.ResetLUN, 9, iscsi.TaskNoLUN},
		{iscsi.ReassignTask, 0, iscsi.TaskNoReassignment},
		{clearACA, 0, iscsi.TaskUnsupported},
		{undefined, 0, iscsi.TaskUnsupported},
	} {
		manage(peer, c.function, c.lun, &finished)
		equal(t, fmt.Sprint("the response to function ", c.function), peer.Expect(iscsi.OpTaskResponse).Response(), c.want)
	}
	equal(t, "unit attentions", len(peer.Attentions(0)), 0)
}
