package initiator

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
)

// findCommand returns the unanswered command with the tag, or nil.
func (s *session) findCommand(tag uint32) *sentCommand {
	if slot := int(iscsi.SlotOf(tag)); slot < len(s.commands) {
		if c := &s.commands[slot]; c.request != nil && c.tag == tag && !c.answered {
			return c
		}
	}
	return nil
}

var errTargetFailure = errors.New("the target could not carry the command out")

// receiveStatus takes the SCSI status from a SCSI Response PDU, or from the last Data-In PDU of a read.
func (s *session) receiveStatus(pdu iscsi.PDU) error {
	c := s.findCommand(pdu.Get(iscsi.TaskTag))
	if c == nil {
		return iscsi.Violation("a status for tag %#x, which is no command in flight", pdu.Get(iscsi.TaskTag))
	}
	if s.options.Timestamps {
		c.request.Completed = s.arrival()
	}
	moved := int64(c.expected)
	if pdu.Has(iscsi.Underflow) {
		moved = max(moved-int64(pdu.Get(iscsi.Residual)), 0)
	}
	if c.op == OpCommand {
		c.request.Transferred = int(moved)
	}
	var err error
	switch status := scsi.Status(pdu.Status()); {
	case pdu.Opcode() == iscsi.OpResponse && pdu.Response() != iscsi.CommandCompleted:
		err = errTargetFailure
	case status != scsi.StatusGood && status != scsi.StatusConditionMet:
		err = newSCSIError(c.opcode, status, senseIn(pdu.Data))
	case c.op == OpCommand:
	case status != scsi.StatusGood:
		return iscsi.Violation("command %#02x got %v", byte(c.opcode), status)
	case (c.op == OpRead || c.opcode == scsi.OpWrite10 || c.opcode == scsi.OpWrite16) && (moved < int64(c.expected) || pdu.Has(iscsi.Overflow)):
		err = fmt.Errorf("the target answered GOOD to a transfer of %d bytes, but with a residual of %d; see its log", c.expected, pdu.Get(iscsi.Residual))
	}
	s.answer(c, err)
	return nil
}

// arrival returns when the PDU that is being handled arrived, by the clock of the transport if it has one.
func (s *session) arrival() time.Duration {
	if s.terms.Arrival != nil {
		return s.terms.Arrival()
	}
	return s.owner.clock.Now()
}

// senseIn returns the sense data in a response's data segment.
func senseIn(segment []byte) []byte {
	const lengthSize = 2
	if len(segment) < lengthSize {
		return nil
	}
	return segment[lengthSize:min(len(segment), lengthSize+int(binary.BigEndian.Uint16(segment)))]
}

// answer records a command's outcome, and asks the datamover to release its slot. The datamover calls Released
// once neither it nor the target can reach the buffer.
func (s *session) answer(c *sentCommand, err error) {
	c.answered, c.err = true, err
	s.mover.Release(iscsi.SlotOf(c.tag))
}

// Released implements [iscsi.Events]. Only now may a buffer go back to its caller.
func (s *session) Released(slot iscsi.Slot) {
	if int(slot) >= len(s.commands) || s.commands[slot].request == nil {
		return
	}
	c := &s.commands[slot]
	t := c.task
	c.request = nil
	s.inFlight--
	s.outOfLockedMemory = s.outOfLockedMemory && s.inFlight > 0 && errors.Is(c.err, verbs.ErrLockedMemory)
	s.owner.io.settle(s, t, c.err)
}
