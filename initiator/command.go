package initiator

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
)

// task is a part of a request that has yet to succeed. It is cut up as it is sent, by the limits of
// the session that takes it.
type task struct {
	request        *Request
	op             Op // The request's, but for the flush that stands in for FUA.
	offset, length int64
	attempts       int
	troubled       time.Duration // When it first failed.
	notBefore      time.Duration
}

// flight is a task that has been sent as one command.
type flight struct {
	task
	tag, cmdSN uint32
	opcode     scsi.Opcode
	expected   int
	sent       time.Duration
	aborting   bool
	// Once it is answered, it waits only for the datamover to let go of its buffer.
	answered bool
	err      error
}

// reserve takes a slot for a command, if the session may send one.
func (s *session) reserve() (iscsi.Slot, bool) {
	if s.inFlight >= s.capacity.Commands || !s.windowOpen() || s.leaving || s.starved {
		return iscsi.NoSlot, false
	}
	return s.mover.Reserve(iscsi.OpCommand)
}

// sendFirst sends as much of the first task as there is room for, and reports whether any. What is
// left goes to the back, so that a long request does not hold up the others.
func (s *session) sendFirst(from *fifo.Queue[task]) bool {
	slot, ok := s.reserve()
	if !ok {
		return false
	}
	for t := from.Pop(); ; {
		length := s.send(slot, t)
		if length == t.length {
			return true
		}
		t.request.tasks++
		t.offset, t.length = t.offset+length, t.length-length
		if slot, ok = s.reserve(); !ok {
			from.Push(t)
			return true
		}
	}
}

// send makes a command of the start of a task, and returns how much of it that covers.
func (s *session) send(slot iscsi.Slot, t task) int64 {
	q := s.path.queue
	cdb, data, direction := s.encode(slot, &t)
	s.uses++
	s.inFlight++
	s.used, s.unflushed = true, true
	s.flights[slot] = flight{task: t, tag: slot.Tag(s.uses), cmdSN: s.cmdSN, opcode: cdb.Opcode(), expected: len(data), sent: q.now}
	if s.options.Timestamps && t.request.Sent == 0 {
		t.request.Sent = q.clock.Now()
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
		s.cmdSN-- // Nothing was sent.
		s.starved = true
		s.answer(&s.flights[slot], err)
	} else if err != nil {
		s.failure = err
	}
	return t.length
}

// encode shortens a task to what one command can do, and returns that command.
func (s *session) encode(slot iscsi.Slot, t *task) (cdb scsi.CDB, data []byte, direction iscsi.Flags) {
	r, d, q := t.request, s.disk, s.path.queue
	switch t.op {
	case OpCommand:
		return r.Command.encode()
	case OpFlush:
		return scsi.SynchronizeCache(), nil, 0
	}
	blockSize := int64(d.BlockSize)
	lba := uint64(t.offset / blockSize)
	cut := func(limit int64) uint32 {
		t.length = min(t.length, limit)
		return uint32(t.length / blockSize)
	}
	fua := r.FUA && t.op == OpWrite && d.takesFUA
	r.flushAfter = r.flushAfter || r.FUA && !fua && t.op != OpRead && d.WriteCache

	switch {
	case t.op == OpRead:
		cdb = scsi.Read(lba, cut(int64(d.MaxTransfer)))
		return cdb, r.Data[t.offset-r.Offset:][:t.length], iscsi.Reads
	case t.op == OpWrite:
		cdb = scsi.Write(lba, cut(int64(d.MaxTransfer)), fua)
		return cdb, r.Data[t.offset-r.Offset:][:t.length], iscsi.Writes
	case t.op == OpDiscard && d.takesUnmap:
		list := s.path.lists[int(slot)*scsi.UnmapListLength:]
		return scsi.Unmap(scsi.UnmapListLength), scsi.AppendUnmapList(list[:0], lba, cut(d.maxUnmap)), iscsi.Writes
	case t.op == OpDiscard:
		return scsi.WriteSame16(lba, cut(d.maxWriteSame), true), q.zeros[:blockSize], iscsi.Writes
	case d.WriteSame && !s.path.lacksWriteSame:
		return scsi.WriteSame16(lba, cut(d.maxWriteSame), d.ZeroingFrees && !r.KeepAllocated), q.zeros[:blockSize], iscsi.Writes
	}
	cdb = scsi.Write(lba, cut(int64(min(d.MaxTransfer, len(q.zeros)))), false)
	return cdb, q.zeros[:t.length], iscsi.Writes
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

// flightOf returns the unanswered command with the tag, or nil.
func (s *session) flightOf(tag uint32) *flight {
	if slot := int(iscsi.SlotOf(tag)); slot < len(s.flights) {
		if f := &s.flights[slot]; f.request != nil && f.tag == tag && !f.answered {
			return f
		}
	}
	return nil
}

var errTargetFailure = errors.New("the target could not carry the command out")

func (s *session) receiveStatus(pdu iscsi.PDU) error {
	f := s.flightOf(pdu.Get(iscsi.TaskTag))
	if f == nil {
		return iscsi.Violation("a status for tag %#x, which is no command in flight", pdu.Get(iscsi.TaskTag))
	}
	if s.options.Timestamps {
		f.request.Completed = s.arrival()
	}
	moved := int64(f.expected)
	if pdu.Has(iscsi.Underflow) {
		moved = max(moved-int64(pdu.Get(iscsi.Residual)), 0)
	}
	if f.op == OpCommand {
		f.request.Transferred = int(moved)
	}
	var err error
	switch status := scsi.Status(pdu.Status()); {
	case pdu.Opcode() == iscsi.OpResponse && pdu.Response() != iscsi.CommandCompleted:
		err = errTargetFailure
	case status != scsi.StatusGood && status != scsi.StatusConditionMet:
		err = newSCSIError(f.opcode, status, senseIn(pdu.Data))
	case f.op == OpCommand:
	case status != scsi.StatusGood:
		return iscsi.Violation("command %#02x got %v", byte(f.opcode), status)
	case (f.op == OpRead || f.opcode == scsi.OpWrite10 || f.opcode == scsi.OpWrite16) && (moved < int64(f.expected) || pdu.Has(iscsi.Overflow)):
		err = fmt.Errorf("the target answered GOOD to a transfer of %d bytes, but with a residual of %d; see its log", f.expected, pdu.Get(iscsi.Residual))
	}
	s.answer(f, err)
	return nil
}

func (s *session) arrival() time.Duration {
	if s.terms.Arrival != nil {
		return s.terms.Arrival()
	}
	return s.path.queue.clock.Now()
}

// senseIn returns the sense data in a response's data segment.
func senseIn(segment []byte) []byte {
	const lengthSize = 2
	if len(segment) < lengthSize {
		return nil
	}
	return segment[lengthSize:min(len(segment), lengthSize+int(binary.BigEndian.Uint16(segment)))]
}

func (s *session) answer(f *flight, err error) {
	f.answered, f.err = true, err
	s.mover.Release(iscsi.SlotOf(f.tag))
}

// Released implements [iscsi.Events]. Only now may a buffer go back to its caller.
func (s *session) Released(slot iscsi.Slot) {
	if int(slot) >= len(s.flights) || s.flights[slot].request == nil {
		return
	}
	f := &s.flights[slot]
	t := f.task
	f.request = nil
	s.inFlight--
	s.starved = s.starved && s.inFlight > 0 && errors.Is(f.err, verbs.ErrLockedMemory)
	s.path.queue.settle(s, t, f.err)
}
