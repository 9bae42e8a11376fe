package test

import (
	"encoding/binary"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

func write(peer *rig.Peer) rig.Reply {
	return peer.Do(0, scsi.Write(0, 1, false), 0, make([]byte, block))
}

func reserveOut(t *testing.T, peer *rig.Peer, action scsi.ServiceAction, key, actionKey uint64, persist bool) {
	t.Helper()
	reply := peer.Do(0, scsi.PersistentReserveOut(action, scsi.WriteExclusiveRegistrantsOnly), 0, scsi.AppendReserveOut(nil, key, actionKey, persist))
	wantStatus(t, "PERSISTENT RESERVE OUT", reply, scsi.StatusGood)
}

func wantHolder(t *testing.T, peer *rig.Peer, key uint64) {
	t.Helper()
	data := peer.Do(0, scsi.PersistentReserveIn(scsi.ActionReadReservation, 24), 24, nil).Data
	equal(t, "the length of the reservation", len(data), 24)
	equal(t, "the holder", binary.BigEndian.Uint64(data[8:]), key)
	equal(t, "the type", scsi.ReservationType(data[21]), scsi.WriteExclusiveRegistrantsOnly)
}

// ESXi reserves a disk like this to format it.
func TestReserve6(t *testing.T) {
	server := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	a, b := login(t, server, alice), login(t, server, bob)
	reserve := func() {
		wantStatus(t, "RESERVE", a.Do(0, scsi.CDB{byte(scsi.OpReserve6)}, 0, nil), scsi.StatusGood)
		wantStatus(t, "the other's write", write(b), scsi.StatusReservationConflict)
	}
	reserve()
	wantStatus(t, "RELEASE", a.Do(0, scsi.CDB{byte(scsi.OpRelease6)}, 0, nil), scsi.StatusGood)
	wantStatus(t, "a write after the release", write(b), scsi.StatusGood)
	reserve()
	a.Conn.Close()
	rig.Eventually(t, "losing the session releases the disk", func() bool { return write(b).Status == scsi.StatusGood })
}

func TestReservationOutlivesAChangeOfSettings(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	server := rig.Serve(t, config)
	a, b := login(t, server, alice), login(t, server, bob)
	reserveOut(t, a, scsi.ActionRegister, 0, 0xa, false)
	reserveOut(t, a, scsi.ActionReserve, 0xa, 0, false)
	changed := server.Config
	changed.Targets = rig.Disks(config.Targets[0].Disks[0].Backend).Targets
	changed.Targets[0].Disks[0].Serial = "another"
	_, err := server.Reload(changed)
	rig.Check(t, err)
	equal(t, "the unit attentions", len(b.Attentions(0)), 2)
	wantStatus(t, "the other's write", write(b), scsi.StatusReservationConflict)
}

// The validation of a Windows cluster goes like this.
func TestPreemption(t *testing.T) {
	server := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	a, b := login(t, server, alice), login(t, server, bob)
	reserveOut(t, a, scsi.ActionRegisterAndIgnore, 0, 0xa, false)
	reserveOut(t, a, scsi.ActionReserve, 0xa, 0, false)
	wantHolder(t, a, 0xa)
	wantHolder(t, b, 0xa)
	reserveOut(t, b, scsi.ActionRegister, 0, 0xb, false)
	reserveOut(t, b, scsi.ActionPreempt, 0xb, 0xa, false)
	equal(t, "the loser's next command", write(a).Sense.Key, scsi.KeyUnitAttention)
	a.Attentions(0)
	wantStatus(t, "the loser's write", write(a), scsi.StatusReservationConflict)
	wantStatus(t, "the winner's write", write(b), scsi.StatusGood)
	wantHolder(t, a, 0xb)
}

func TestPreemptAndAbortEndsTheVictimsWriteFirst(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, mib)}
	server := rig.Serve(t, rig.Disks(disk))
	a, b := login(t, server, alice), login(t, server, bob)
	reserveOut(t, a, scsi.ActionRegister, 0, 0xa, false)
	reserveOut(t, a, scsi.ActionReserve, 0xa, 0, false)
	reserveOut(t, b, scsi.ActionRegister, 0, 0xb, false)
	_, resume := stalledWrite(t, a, disk, rig.Random(1, block))

	cdb := scsi.PersistentReserveOut(scsi.ActionPreemptAndAbort, scsi.WriteExclusiveRegistrantsOnly)
	b.Send(b.Command(0, cdb, iscsi.Writes, scsi.ReserveOutLength), scsi.AppendReserveOut(nil, 0xb, 0xa, false))
	observer := login(t, server, rig.InitiatorName)
	rig.Eventually(t, "the preemption is under way", func() bool {
		data := observer.Do(0, scsi.PersistentReserveIn(scsi.ActionReadReservation, 24), 24, nil).Data
		return len(data) == 24 && binary.BigEndian.Uint64(data[8:]) == 0xb
	})
	ping(t, b, nil)
	resume()
	wantStatus(t, "PREEMPT AND ABORT", b.Finish(nil), scsi.StatusGood)
	wantStatus(t, "the victim's write", a.Finish(nil), scsi.StatusTaskAborted)
}

func TestReservationOutlivesACrash(t *testing.T) {
	address := rig.FreeAddress(t)
	process := rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, rig.File(t, mib))
	options := initiator.Options{InitiatorName: alice, ISID: [6]byte{0x80, 1, 2, 3, 4, 5}}
	holder := rig.Connect(t, address)
	holder.ISID = options.ISID
	holder.Login(alice, rig.TargetName)
	reserveOut(t, holder, scsi.ActionRegister, 0, 0xa, true)
	reserveOut(t, holder, scsi.ActionReserve, 0xa, 0, false)
	process.Restart()

	stranger := rig.Connect(t, address)
	stranger.Login(bob, rig.TargetName)
	wantStatus(t, "the very first command", write(stranger), scsi.StatusReservationConflict)
	wantHolder(t, stranger, 0xa)

	// A registration belongs to the name and the ISID, whatever the transport.
	eachTCPTransport(t, func(t *testing.T, over transport) {
		put(t, rig.Dial(t, process.URL(over), options), make([]byte, block))
		_, err := rig.Dial(t, process.URL(over), initiator.Options{InitiatorName: alice}).WriteAt(make([]byte, block), 0)
		wantError(t, err, initiator.ErrReservationConflict)
	})
}
