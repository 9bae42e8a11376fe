// Package movertest tests a pair of datamovers. [Join] puts a minimal initiator and a minimal target on top of
// them, and drives both from the test's goroutine.
package movertest

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math/bits"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/alloctest"
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
)

// MemorySize is the size of the disk, and of the memory that an initiator's datamover needs.
const MemorySize = 2 << 20

// Pair is a logged-in connection. A command's data is at the same offset in Memory and on the Disk.
type Pair struct {
	Initiator    iscsi.InitiatorMover
	Target       iscsi.TargetMover
	Memory, Disk []byte
	// Params is the initiator's view of the negotiation.
	Params iscsi.Params
	// InFlight counts the commands whose slots the initiator has not got back.
	InFlight int
	// Intercept, if set, sees each command first, and returns true if it has dealt with it.
	Intercept func(iscsi.Slot, iscsi.PDU) bool

	t        testing.TB
	account  *arena.Account
	commands [iscsi.MaxCommands]command
	uses     uint32
	statSN   uint32
	scratch  iscsi.Header // A field, because a local header would escape to the heap.
}

// pieceSize is the most that the target moves with one call. It is more than any first burst.
const pieceSize = 400<<10 + 1

type command struct {
	tag    uint32
	buffer []byte
	place  []byte // On the disk.
	moved  int    // The end of the latest piece.
}

// Join negotiates between two datamovers, and enables them. Each side's wishes pass through adjust.
// The caller closes the datamovers.
func Join(t testing.TB, i iscsi.InitiatorMover, target iscsi.TargetMover, memory []byte, adjust func(*iscsi.Wishes)) *Pair {
	p := &Pair{Initiator: i, Target: target, Memory: memory, Disk: make([]byte, MemorySize), t: t}
	i.Attach(initiatorEvents{p})
	target.Attach(targetEvents{p}, new(iscsi.Sequence))
	negotiation := func(m iscsi.Mover) *iscsi.Negotiation {
		w := iscsi.BaseWishes()
		m.Wish(&w)
		if adjust != nil {
			adjust(&w)
		}
		return iscsi.NewNegotiation(w)
	}
	asking, answering := negotiation(i), negotiation(target)
	var offers, answers iscsi.Text
	for key := range asking.Wishes {
		asking.Offer(&offers, iscsi.Key(key))
	}
	p.must(answering.Receive(offers, &answers))
	answering.Offer(&answers, iscsi.MaxRecvDataSegmentLength)
	p.must(asking.Receive(answers, nil))
	p.Params = asking.Params(false)
	p.must(cmp.Or(target.Enable(new(answering.Params(true))), i.Enable(&p.Params)))
	p.account = target.Buffers().Open(arena.Owner{}, 2*MemorySize, func() {})
	return p
}

func (p *Pair) must(err error) {
	if err != nil {
		p.t.Helper()
		p.t.Fatal(err)
	}
}

// Start queues a command that moves size bytes in the direction of flags.
func (p *Pair) Start(flags iscsi.Flags, offset, size int) {
	slot, ok := p.Initiator.Reserve(iscsi.OpCommand)
	if !ok {
		p.t.Fatalf("no slot with %d commands in flight", p.InFlight)
	}
	p.uses++
	p.InFlight++
	h := &p.scratch
	*h = iscsi.NewHeader(iscsi.OpCommand, flags, slot.Tag(p.uses))
	h.Set(iscsi.ExpectedLength, uint32(size))
	binary.BigEndian.PutUint32(h.CDB()[:], uint32(offset))
	p.must(p.Initiator.SendCommand(slot, h, p.Memory[offset:][:size]))
}

// Until gives both ends turns until the condition holds or either fails.
func (p *Pair) Until(condition func() bool) error {
	for began, turns := time.Now(), 0; !condition(); turns++ {
		if time.Since(began) > time.Minute {
			p.t.Fatalf("stuck with %d commands in flight", p.InFlight)
		}
		if turns > 100 {
			time.Sleep(100 * time.Microsecond) // A software device may need this processor.
		}
		for _, m := range [...]iscsi.Mover{p.Initiator, p.Target} {
			if _, err := m.Poll(); err != nil {
				return err
			}
			if _, err := m.Flush(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Finish waits for all commands to end.
func (p *Pair) Finish() error { return p.Until(func() bool { return p.InFlight == 0 }) }

// Lent returns how many bytes of buffers the target holds.
func (p *Pair) Lent() int {
	p.account.Trim()
	return p.Target.Buffers().Lent()
}

// Transfers checks reads and writes of many sizes at full depth, and that every buffer comes back.
func (p *Pair) Transfers() {
	capacity := p.Initiator.Capacity()
	depth := min(capacity.Commands, p.Target.Capacity().Commands)
	random := rand.NewChaCha8([32]byte{})
	for _, size := range []int{0, 1, 511, 4096, 8193, 20000, 300 << 10, arena.MaxBuffer} {
		size = min(size, capacity.Transfer)
		loan := max(1<<bits.Len(uint(max(size, 1)-1)), 4096) // One disk may borrow half of the arena.
		count := min(depth, MemorySize/(size+1), max(1, p.Target.Buffers().Common()/2/loan))
		for _, flags := range []iscsi.Flags{iscsi.Reads, iscsi.Writes} {
			from, to := p.Disk, p.Memory
			if flags == iscsi.Writes {
				from, to = to, from
			}
			_, _ = random.Read(from[:count*(size+1)]) // It never fails.
			want := bytes.Clone(to[:count*(size+1)])
			for offset := 0; offset < len(want); offset += size + 1 { // The gaps must not change.
				copy(want[offset:], from[offset:][:size])
				p.Start(flags, offset, size)
			}
			p.must(p.Finish())
			if !bytes.HasPrefix(to, want) {
				p.t.Fatalf("%d commands of %d bytes with flags %#x moved the wrong data", count, size, flags)
			}
		}
	}
	p.must(p.Until(func() bool { return p.Lent() == 0 }))
}

// NoAllocation checks that 1,000 commands allocate nothing, once as many have run.
func (p *Pair) NoAllocation() {
	alloctest.None(p.t, func() {
		for range 250 {
			for i, flags := range [...]iscsi.Flags{iscsi.Reads, iscsi.Writes, iscsi.Reads, iscsi.Writes} {
				p.Start(flags, i<<15, 4096<<i)
			}
			p.must(p.Finish())
		}
	})
}

type initiatorEvents struct{ *Pair }

func (p initiatorEvents) Received(_ iscsi.Slot, pdu iscsi.PDU) error {
	if !pdu.AdvancesStatSN() {
		return nil
	}
	if got := pdu.Get(iscsi.StatSN); got != p.statSN {
		return iscsi.Violation("StatSN %d came in place of %d", got, p.statSN)
	}
	p.statSN++
	p.Initiator.Release(iscsi.SlotOf(pdu.Get(iscsi.TaskTag)))
	return nil
}

func (p initiatorEvents) Released(iscsi.Slot) { p.InFlight-- }

type targetEvents struct{ *Pair }

func (p targetEvents) Received(slot iscsi.Slot, pdu iscsi.PDU) error {
	tag := pdu.Get(iscsi.TaskTag)
	if pdu.Opcode() == iscsi.OpDataOut {
		for owner := range p.commands {
			if c := &p.commands[owner]; c.tag == tag {
				p.take(iscsi.Slot(owner), pdu, int(pdu.Get(iscsi.BufferOffset)))
			}
		}
		p.Target.Release(slot)
		return nil
	}
	if p.Intercept != nil && p.Intercept(slot, pdu) {
		return nil
	}
	c := &p.commands[slot]
	*c = command{tag: tag, place: p.Disk[binary.BigEndian.Uint32(pdu.CDB()[:]):][:pdu.Get(iscsi.ExpectedLength)]}
	if len(c.place) > 0 {
		c.buffer = p.account.Get(len(c.place))
	}
	if pdu.Has(iscsi.Writes) {
		p.take(slot, pdu, 0)
	} else {
		copy(c.buffer, c.place)
		p.PieceSent(slot)
	}
	return nil
}

// nextPiece returns the next part of the buffer, and whether it is the last.
func (c *command) nextPiece() (piece []byte, last bool) {
	piece = c.buffer[c.moved:min(len(c.buffer), c.moved+pieceSize)]
	c.moved += len(piece)
	return piece, c.moved == len(c.buffer)
}

// take stores unsolicited data, and after the last fetches the rest.
func (p targetEvents) take(slot iscsi.Slot, pdu iscsi.PDU, offset int) {
	c := &p.commands[slot]
	switch have := offset + copy(c.buffer[offset:], pdu.Data); {
	case have == len(c.buffer):
		c.moved = have
		p.DataReceived(slot)
	case pdu.Has(iscsi.Final):
		piece, _ := c.nextPiece()
		p.Target.GetData(slot, piece, have)
	}
}

func (targetEvents) DataLost(iscsi.Slot) { panic("movertest: a Data-Out was lost") }

func (p targetEvents) DataReceived(slot iscsi.Slot) {
	c := &p.commands[slot]
	if piece, _ := c.nextPiece(); len(piece) > 0 {
		p.Target.GetData(slot, piece, 0)
		return
	}
	copy(c.place, c.buffer)
	p.respond(slot, nil)
}

func (p targetEvents) PieceSent(slot iscsi.Slot) {
	if piece, last := p.commands[slot].nextPiece(); last {
		p.respond(slot, piece)
	} else {
		p.Target.(iscsi.PieceSender).PutPiece(slot, piece)
	}
}

func (p targetEvents) respond(slot iscsi.Slot, data []byte) {
	p.scratch = iscsi.NewHeader(iscsi.OpResponse, iscsi.Final, p.commands[slot].tag)
	p.Target.PutData(slot, data, &p.scratch, nil)
}

func (p targetEvents) Released(slot iscsi.Slot) {
	if buffer := p.commands[slot].buffer; buffer != nil {
		p.account.Put(buffer)
	}
	p.commands[slot] = command{}
}
