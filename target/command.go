package target

import (
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// A SCSI command takes these steps, all on the goroutine that serves its session:
//
//  1. receiveCommand enters it in the task set, where package lun decodes it.
//  2. It waits for its rate limits, if it has any (throttling.go).
//  3. It borrows a buffer, or waits for one (buffers.go).
//  4. A write collects its data: first what the initiator sends unsolicited, and then the rest, which the
//     datamover asks for with R2T or fetches with RDMA Read (dataout.go).
//  5. start gives it to its disk. It comes back through session.advance (turn.go).
//  6. respond sends a read's data and the status. The datamover then releases its slot, which frees the
//     task and its buffer (response.go).
//
// A READ or WRITE of more than lun.MaxTransfer moves one piece at a time, and repeats step 5 for each.

// receiveCommand takes in a SCSI command, and takes it as far as it can go without waiting.
func (s *session) receiveCommand(slot iscsi.Slot, pdu iscsi.PDU) error {
	var in, out int
	if pdu.Has(iscsi.Writes) {
		out = int(pdu.Get(iscsi.ExpectedLength))
	} else if pdu.Has(iscsi.Reads) {
		in = int(pdu.Get(iscsi.ExpectedLength))
	}
	if n := len(pdu.Data); n > 0 && (!s.params.ImmediateData || n > min(out, s.params.FirstBurst)) {
		return iscsi.Violation("a command has %d bytes of immediate data, more than its length or the login allows", n)
	}
	t := s.newTask(slot, pdu)
	t.CDB, t.Attribute, t.OfferedIn, t.OfferedOut = *pdu.CDB(), scsi.TaskAttribute(pdu.Attribute()), in, out
	t.received, t.dataSN = 0, 0
	t.moreUnsolicited = !pdu.Has(iscsi.Final) && !s.params.InitialR2T && len(pdu.Data) < min(out, s.params.FirstBurst)
	if t.moreUnsolicited {
		s.expectingData = append(s.expectingData, t)
	}
	if !s.latencySampled {
		t.arrived, s.latencySampled = s.now, true
	}

	if s.nexus.Admit(&t.Command) {
		t.received = len(pdu.Data)
		s.respond(t)
		return nil
	}
	t.bufferSize = min(t.Length, lun.MaxTransfer)
	if t.Direction == scsi.DataOut {
		t.bufferSize = min(t.bufferSize, out)
	}
	mustWait := t.unit.limited() && s.throttle(t, t.moreUnsolicited || len(pdu.Data) > 0)
	if mustWait || !s.borrow(t) {
		s.spillUnsolicited(t, pdu.Data)
		return nil
	}
	t.storeUnsolicited(pdu.Data)
	s.solicitData(t)
	return nil
}

// start gives a task that has its buffer, and its data if it is a write, to its disk.
func (s *session) start(t *task) {
	s.offerView(t)
	t.enter(running)
	if s.nexus.Start(&t.Command) {
		s.respond(t)
	}
}

// movePiece sends the piece that a long read has just read, or solicits the next piece of a long write. When the
// datamover has done that, PieceSent or DataReceived starts the task again.
func (s *session) movePiece(t *task) {
	if t.Direction == scsi.DataOut {
		t.enter(awaitingSolicited)
		s.mover.GetData(t.slot(), t.Piece(), 0)
		return
	}
	t.enter(sendingPiece)
	s.mover.(iscsi.PieceSender).PutPiece(t.slot(), t.Data)
}

// withdraw takes a task that is not running out of the task set, and responds to it.
func (s *session) withdraw(t *task) {
	s.leaveBufferQueue(t)
	s.nexus.Withdraw(&t.Command)
	s.respond(t)
}

// PieceSent implements [iscsi.PieceEvents].
func (c *connection) PieceSent(slot iscsi.Slot) { c.session.start(c.session.tasks[slot]) }
