package target

import (
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// A write's data comes in two parts (RFC 7143 section 4.2.5.2). The initiator may send the first burst
// unsolicited, as immediate data and in Data-Out PDUs. The target solicits the rest once it has a buffer.

// wants reports whether the command has a use for the next unsolicited bytes. An initiator may send more
// than the CDB calls for.
func (t *task) wants(data []byte) bool {
	return t.Direction == scsi.DataOut && t.received < t.bufferSize && len(data) > 0
}

// storeUnsolicited puts the next unsolicited bytes in the task's buffer.
func (t *task) storeUnsolicited(data []byte) {
	if t.wants(data) {
		copy(t.Data[t.received:], data) // This costs nothing if an early loan has put them there.
	}
	t.received += len(data)
}

// spillUnsolicited keeps the next unsolicited bytes of a task that has no buffer yet. If the server has no
// room for them, the command ends with BUSY and the initiator sends it again.
func (s *session) spillUnsolicited(t *task, data []byte) {
	wanted := t.wants(data)
	t.received += len(data)
	if wanted && !s.spillOver(t, data) {
		t.Status = scsi.StatusBusy
		s.withdraw(t)
	}
}

// receiveDataOut takes in an unsolicited Data-Out PDU, and drops one whose task was aborted. The datamover
// handles solicited ones itself.
func (s *session) receiveDataOut(pdu iscsi.PDU) error {
	tag := pdu.Get(iscsi.TaskTag)
	i := slices.IndexFunc(s.expectingData, func(t *task) bool { return t.tag == tag })
	switch {
	case s.params.InitialR2T || pdu.Get(iscsi.TransferTag) != iscsi.NoTag:
		return iscsi.Violation("a Data-Out came that was neither asked for nor allowed by the login")
	case i < 0:
		return nil
	}
	t := s.expectingData[i]
	end, limit := t.received+len(pdu.Data), min(t.OfferedOut, s.params.FirstBurst)
	inSequence := pdu.Get(iscsi.DataSN) == t.dataSN && t.stage != discardingData
	if end > limit || inSequence && pdu.Get(iscsi.BufferOffset) != uint32(t.received) {
		return iscsi.Violation("an unsolicited Data-Out has %d bytes for offset %d, after %d bytes of %d",
			len(pdu.Data), pdu.Get(iscsi.BufferOffset), t.received, limit)
	}
	t.dataSN++
	t.moreUnsolicited = !pdu.Has(iscsi.Final) && end < limit
	if !t.moreUnsolicited {
		s.expectingData = slices.Delete(s.expectingData, i, i+1)
	}
	switch {
	case t.stage == discardingData:
		t.received = end
		s.respond(t)
	case !inSequence:
		t.received = end
		s.failForLostData(t)
	case t.stage == awaitingUnsolicited:
		t.storeUnsolicited(pdu.Data)
		s.solicitData(t)
	default:
		s.spillUnsolicited(t, pdu.Data)
	}
	return nil
}

// solicitData takes the next step for a task that has its buffer: it waits for more unsolicited data, solicits
// the rest, or starts the task if no data is missing.
func (s *session) solicitData(t *task) {
	switch {
	case t.moreUnsolicited:
		t.enter(awaitingUnsolicited)
	case t.Direction == scsi.DataOut && t.received < t.bufferSize:
		t.enter(awaitingSolicited)
		s.mover.GetData(t.slot(), t.Data, t.received)
	default:
		s.start(t)
	}
}

// DataReceived implements [iscsi.TargetEvents].
func (c *connection) DataReceived(slot iscsi.Slot) { c.session.start(c.session.tasks[slot]) }

// DataLost implements [iscsi.TargetEvents].
func (c *connection) DataLost(slot iscsi.Slot) { c.session.failForLostData(c.session.tasks[slot]) }

// failForLostData fails a task that has missed a Data-Out.
func (s *session) failForLostData(t *task) {
	t.Fail(scsi.Sense{Key: scsi.KeyAbortedCommand, Code: scsi.CodeProtocolCRCError})
	s.withdraw(t)
}

func (s *session) stopExpectingData(t *task) {
	if t.moreUnsolicited {
		t.moreUnsolicited = false
		s.expectingData = slices.DeleteFunc(s.expectingData, func(other *task) bool { return other == t })
	}
}
