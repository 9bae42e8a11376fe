package misbehave

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// windowFiller fills the command window the moment that it opens, and keeps pings and aborts outstanding on
// top of it.
type windowFiller struct {
	*rig.Peer
	random   *rand.Rand
	maxCmdSN uint32
	commands map[uint32]uint32 // The CmdSN, by tag.
	aborts   map[uint32]uint32 // The victim's tag, by tag.
	pings    int
}

func (c *windowFiller) fill() {
	for int32(c.maxCmdSN-c.CmdSN) >= 0 {
		size := []int{1 << 20, 4096, 4096, 4096, 4096, 4096, 4096, 4096}[c.random.IntN(8)]
		var h iscsi.Header
		if c.random.IntN(2) == 0 {
			h = writeCommand(c.Peer, size)
		} else {
			h = c.Command(0, scsi.Read(0, uint32(size/block)), iscsi.Reads, size)
		}
		c.commands[h.Get(iscsi.TaskTag)] = h.Get(iscsi.CmdSN)
		c.Send(h, nil)
	}
	const each = iscsi.SpareSlots / 2
	for ; c.pings < each; c.pings++ {
		c.Send(with(c.Request(iscsi.OpNOPOut, iscsi.Final, true), iscsi.TransferTag, iscsi.NoTag), nil)
	}
	for len(c.aborts) < each-1 {
		victim := slices.Sorted(maps.Keys(c.commands))[c.random.IntN(len(c.commands))]
		h := c.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.AbortTask), true)
		c.aborts[h.Get(iscsi.TaskTag)] = victim
		c.Send(with(with(h, iscsi.ReferencedTag, victim), iscsi.RefCmdSN, c.commands[victim]), nil)
	}
}

// The built-in provider breaks the connection if a message finds no receive, where a card would retry.
func TestFullWindowWithPingsAndAborts(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, diskSize)}
	s := startFixture(t, rig.Disks(disk))
	c := windowFiller{Peer: s.offender(iscsi.ISERTCP), random: rand.New(rand.NewPCG(1, 2)), commands: map[uint32]uint32{}, aborts: map[uint32]uint32{}}
	login(c.Peer, rig.TargetName)
	c.maxCmdSN = c.Do(0, scsi.TestUnitReady(), 0, nil).Header.Get(iscsi.MaxCmdSN)

	resume := disk.Stall(t) // Or the first commands could end before the last are sent.
	c.fill()
	if len(c.commands) != 128 {
		t.Fatalf("the window holds %d commands", len(c.commands))
	}
	var finished, aborted, echoed int
	for len(c.commands)+len(c.aborts)+c.pings > 0 {
		pdu := c.Receive()
		tag := pdu.Get(iscsi.TaskTag)
		switch _, awaited := c.commands[tag]; pdu.Opcode() {
		case iscsi.OpNOPIn:
			c.pings, echoed = c.pings-1, echoed+1
			resume()
		case iscsi.OpTaskResponse:
			if _, running := c.commands[c.aborts[tag]]; running && pdu.Response() == iscsi.TaskComplete {
				delete(c.commands, c.aborts[tag])
				aborted++
			}
			delete(c.aborts, tag)
		default:
			if pdu.Opcode() != iscsi.OpResponse || scsi.Status(pdu.Status()) != scsi.StatusGood || !awaited {
				t.Fatalf("got the PDU %x, for a command that is awaited: %t", pdu.Header[:], awaited)
			}
			delete(c.commands, tag)
			finished++
		}
		c.maxCmdSN = pdu.Get(iscsi.MaxCmdSN)
		if finished+aborted < 512 {
			c.fill()
		}
	}
	t.Logf("%d commands finished, %d aborted, %d pings", finished, aborted, echoed)
	if finished == 0 || aborted == 0 {
		t.Error("want some of each")
	}
	c.Conn.Close()
	s.unharmed()
}
