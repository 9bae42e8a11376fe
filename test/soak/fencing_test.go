package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	block           = 512
	contestedBlocks = 16
)

// cluster is two hosts that take one disk from each other in turn. Whatever else happens meanwhile,
// the disk must hold what the last winner wrote.
type cluster struct {
	*world
	isids  [2][6]byte
	rounds uint64
}

// host is one session of a cluster's.
type host struct {
	*rig.Peer
	key uint64
}

func newCluster(w *world) *cluster {
	c := &cluster{world: w, isids: [2][6]byte{initiator.NewISID(), initiator.NewISID()}}
	first := c.login(0)
	defer first.Conn.Close()
	c.must(first.reserveOut(scsi.ActionRegisterAndIgnore, 0, first.key))
	c.must(first.reserveOut(scsi.ActionReserve, first.key, 0))
	return c
}

func (c *cluster) login(round uint64) host {
	h := host{rig.Connect(c.t, c.server.Address), 1 + round%2}
	h.ISID = c.isids[round%2]
	h.Login(rig.InitiatorName, rig.TargetName)
	return h
}

// do repeats a command for as long as resets and reloads get in its way.
func (h host) do(cdb scsi.CDB, in int, out []byte) rig.Reply {
	for {
		if reply := h.Do(contestedLUN, cdb, in, out); reply.Status != scsi.StatusTaskAborted && reply.Sense.Key != scsi.KeyUnitAttention {
			return reply
		}
	}
}

func (h host) reserveOut(action scsi.ServiceAction, key, actionKey uint64) rig.Reply {
	return h.do(scsi.PersistentReserveOut(action, scsi.WriteExclusive), 0, scsi.AppendReserveOut(nil, key, actionKey, false))
}

func (c *cluster) must(reply rig.Reply) rig.Reply {
	c.t.Helper()
	if reply.Status != scsi.StatusGood {
		c.t.Fatalf("in round %d of fencing: %v, %v", c.rounds, reply.Status, reply.Sense)
	}
	return reply
}

// stamped is what the winner of the current round writes.
func (c *cluster) stamped() []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(nil, c.rounds), contestedBlocks*block/8)
}

func (c *cluster) check(holder host) {
	c.t.Helper()
	const length = 24
	reservation := c.must(holder.do(scsi.PersistentReserveIn(scsi.ActionReadReservation, length), length, nil)).Data
	if len(reservation) != length || binary.BigEndian.Uint64(reservation[8:]) != holder.key {
		c.t.Fatalf("in round %d the reservation is %x", c.rounds, reservation)
	}
	got := c.must(holder.do(scsi.Read(0, contestedBlocks), contestedBlocks*block, nil)).Data
	rig.Same(c.t, fmt.Sprint("the contested disk in round ", c.rounds), got, c.stamped())
}

// fence has one host preempt the other, whose writes are in flight.
func (c *cluster) fence() {
	loser, winner := c.login(c.rounds), c.login(c.rounds+1)
	defer loser.Conn.Close()
	defer winner.Conn.Close()
	c.check(loser)
	c.rounds++
	c.must(winner.reserveOut(scsi.ActionRegisterAndIgnore, 0, winner.key))

	c.sometimes(c.freeze)
	stale := bytes.Repeat([]byte{0xee}, block)
	for lba := range uint64(contestedBlocks) {
		loser.Send(loser.Command(contestedLUN, scsi.Write(lba, 1, lba%2 == 0), iscsi.Writes, block), stale)
	}
	c.sometimes(c.changeSettings)
	c.must(winner.reserveOut(scsi.ActionPreemptAndAbort, winner.key, loser.key))
	c.sometimes(c.changeSettings)
	c.must(winner.do(scsi.Write(0, contestedBlocks, false), 0, c.stamped()))

	for range contestedBlocks {
		loser.Finish(nil) // Each has run before the fence, or has been refused.
	}
	c.sometimes(c.changeSettings)
	if reply := loser.do(scsi.Write(0, 1, false), 0, stale); reply.Status != scsi.StatusReservationConflict {
		c.t.Fatalf("in round %d the fenced host's write got %v, %v", c.rounds, reply.Status, reply.Sense)
	}
	c.check(winner)
}

func (w *world) sometimes(fault func()) {
	if w.random.IntN(2) == 0 {
		fault()
	}
}

// changeSettings makes the contested disk read-only, and then writable under a new serial number.
func (w *world) changeSettings() {
	w.reload(func(disks []target.Disk) []target.Disk {
		disks[contestedLUN].ReadOnly = true
		return disks
	})
	w.reload(func(disks []target.Disk) []target.Disk {
		disks[contestedLUN].ReadOnly, disks[contestedLUN].Serial = false, fmt.Sprint("serial-", w.random.Uint64())
		return disks
	})
}
