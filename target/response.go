package target

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// maxSenseSegment is the most sense data that fits in the receive buffers of iSER initiators.
const maxSenseSegment = 128

// respond sends the status of a task that has left the task set, with its data if it is a read. If the response
// has to wait for a rate limit or for unsolicited data, respond is called again after that.
func (s *session) respond(t *task) {
	if t.inThrottleQueue && s.delayResponse(t) {
		return
	}
	if t.moreUnsolicited && !t.Silent {
		t.enter(discardingData)
		return
	}
	t.enter(responding)
	s.leaveWindow(t.immediate)
	if t.Silent {
		s.stopExpectingData(t)
		s.mover.Release(t.slot())
		return
	}

	offered := t.OfferedIn + t.OfferedOut
	var data, sense []byte
	switch t.Direction {
	case scsi.DataIn:
		offered = t.OfferedIn
		data = t.View()
		prefetch(data)
		if data == nil {
			data = t.Data
		}
		data = data[:min(t.Length, offered)-t.Moved]
	case scsi.DataOut:
		offered = t.OfferedOut
	case scsi.NoData:
	}
	s.reply = iscsi.NewHeader(iscsi.OpResponse, iscsi.Final, t.tag)
	s.reply.SetStatus(byte(t.Status))
	if t.Length > offered {
		s.reply.Raise(iscsi.Overflow)
		s.reply.Set(iscsi.Residual, uint32(t.Length-offered))
	} else if t.Length < offered {
		s.reply.Raise(iscsi.Underflow)
		s.reply.Set(iscsi.Residual, uint32(offered-t.Length))
	}
	if t.Status == scsi.StatusCheckCondition {
		const lengthSize = 2
		sense = t.AppendSense(s.sense[:lengthSize])
		binary.BigEndian.PutUint16(sense, uint16(len(sense)-lengthSize))
	}
	t.count(min(t.Length, offered))
	s.mover.PutData(t.slot(), data, &s.reply, sense)
}

func (t *task) count(bytes int) {
	if t.unit.meters == nil {
		return
	}
	m := &t.unit.meters[kindOf(t.CDB.Opcode())]
	m.commands.Add(1)
	if t.Status == scsi.StatusGood || t.Status == scsi.StatusConditionMet {
		m.bytes.Add(uint64(bytes))
	} else {
		m.errors.Add(1)
	}
	if !t.arrived.IsZero() {
		m.sample(time.Since(t.arrived))
	}
}

// Released implements [iscsi.Events].
func (c *connection) Released(slot iscsi.Slot) {
	if slot == c.finalSlot {
		c.end(c.finalCause)
		if errors.Is(c.finalCause, errColdReset) {
			c.session.finishColdReset()
		}
	}
	if c.session != nil {
		c.session.released(slot)
	}
}

// released frees the task of a slot that the datamover has finished with, if it had one.
func (s *session) released(slot iscsi.Slot) {
	if int(slot) >= len(s.tasks) || s.tasks[slot] == nil || s.tasks[slot].stage == idle {
		return
	}
	t := s.tasks[slot]
	s.inFlight--
	t.uses++
	t.enter(idle)
	s.returnBuffer(t)
}
