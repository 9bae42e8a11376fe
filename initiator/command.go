package initiator

import (
	"errors"
	"time"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
)

// sentCommand is a task that has been sent as one SCSI command. Its request is nil while its slot is free.
type sentCommand struct {
	task
	tag, cmdSN uint32
	opcode     scsi.Opcode
	expected   int // The Expected Data Transfer Length.
	sent       time.Duration
	aborting   bool // Whether an ABORT TASK has been sent for it.
	// Once answered is set, err is the outcome, and the command waits only for the datamover to release its buffer.
	answered bool
	err      error
}

// reserveSlot takes a slot for a command, if the session may send one.
func (s *session) reserveSlot() (iscsi.Slot, bool) {
	if s.inFlight >= s.capacity.Commands || !s.windowOpen() || s.leaving || s.outOfLockedMemory {
		return iscsi.NoSlot, false
	}
	return s.mover.Reserve(iscsi.OpCommand)
}

// sendFirst sends as much of the queue's first task as the session has room for, and reports whether it sent
// anything. The rest of the task goes to the back of the queue, so that a long request does not delay the
// others.
func (s *session) sendFirst(from *fifo.Queue[task]) bool {
	slot, ok := s.reserveSlot()
	if !ok {
		return false
	}
	t := from.Pop()
	for {
		length := s.send(slot, t)
		if length == t.length {
			return true
		}
		t.request.tasks++
		t.offset, t.length = t.offset+length, t.length-length
		slot, ok = s.reserveSlot()
		if !ok {
			from.Push(t)
			return true
		}
	}
}

// send sends one command for the start of a task, and returns how many bytes of the task it covers.
func (s *session) send(slot iscsi.Slot, t task) int64 {
	cdb, data, direction := s.encode(slot, &t)
	s.uses++
	s.inFlight++
	s.used, s.unflushed = true, true
	s.commands[slot] = sentCommand{task: t, tag: slot.Tag(s.uses), cmdSN: s.cmdSN, opcode: cdb.Opcode(), expected: len(data), sent: s.owner.now}
	if s.options.Timestamps && t.request.Sent == 0 {
		t.request.Sent = s.owner.clock.Now()
	}

	h := &s.header
	*h = iscsi.NewHeader(iscsi.OpCommand, direction|iscsi.Flags(scsi.TaskSimple), slot.Tag(s.uses))
	if cdb.Opcode() != scsi.OpReportLUNs { // Only LUN 0 is sure to answer that.
		h.SetLUN(s.lunAddress())
	}
	h.Set(iscsi.ExpectedLength, uint32(len(data)))
	*h.CDB() = cdb
	s.number(h)
	if err := s.mover.SendCommand(slot, h, data); errors.Is(err, verbs.ErrLockedMemory) {
		s.cmdSN-- // Nothing was sent, so the next command takes this number.
		s.outOfLockedMemory = true
		s.answer(&s.commands[slot], err)
	} else if err != nil {
		s.failure = err
	}
	return t.length
}

// encode shortens a task to what one command can do, and returns that command.
func (s *session) encode(slot iscsi.Slot, t *task) (cdb scsi.CDB, data []byte, direction iscsi.Flags) {
	r, d := t.request, s.disk
	switch t.op {
	case OpCommand:
		return r.Command.encode()
	case OpFlush:
		return scsi.SynchronizeCache(), nil, 0
	}
	blockSize := int64(d.BlockSize)
	lba := uint64(t.offset / blockSize)
	// cut shortens the task to at most limit bytes, and returns its length in blocks.
	cut := func(limit int64) uint32 {
		t.length = min(t.length, limit)
		return uint32(t.length / blockSize)
	}
	if t.op == OpRead {
		cdb = scsi.Read(lba, cut(int64(d.MaxTransfer)))
		return cdb, r.Data[t.offset-r.Offset:][:t.length], iscsi.Reads
	}

	// Only a WRITE has a FUA bit, and not every disk honours it. Otherwise a flush follows the request.
	fua := r.FUA && t.op == OpWrite && d.takesFUA
	if r.FUA && !fua && d.WriteCache {
		r.flushAfter = true
	}
	if t.op == OpWrite {
		cdb = scsi.Write(lba, cut(int64(d.MaxTransfer)), fua)
		return cdb, r.Data[t.offset-r.Offset:][:t.length], iscsi.Writes
	}

	// The task discards or zeroes a range, with the best command that the disk has for that.
	zeros := s.owner.io.memory.zeros
	switch {
	case t.op == OpDiscard && d.takesUnmap:
		list := s.path.unmapLists[int(slot)*scsi.UnmapListLength:]
		return scsi.Unmap(scsi.UnmapListLength), scsi.AppendUnmapList(list[:0], lba, cut(d.maxUnmap)), iscsi.Writes
	case t.op == OpDiscard:
		return scsi.WriteSame16(lba, cut(d.maxWriteSame), true), zeros[:blockSize], iscsi.Writes
	case d.WriteSame && !s.path.lacksWriteSame:
		return scsi.WriteSame16(lba, cut(d.maxWriteSame), d.ZeroingFrees && !r.KeepAllocated), zeros[:blockSize], iscsi.Writes
	}
	cdb = scsi.Write(lba, cut(int64(min(d.MaxTransfer, len(zeros)))), false)
	return cdb, zeros[:t.length], iscsi.Writes
}

func (c *Command) encode() (cdb scsi.CDB, data []byte, direction iscsi.Flags) {
	copy(cdb[:], c.CDB)
	switch {
	case len(c.Out) > 0:
		return cdb, c.Out, iscsi.Writes
	case len(c.In) > 0:
		return cdb, c.In, iscsi.Reads
	}
	return cdb, nil, 0
}
