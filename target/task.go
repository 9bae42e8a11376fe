package target

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// stage is what a task waits for. A command passes through them in this order, skipping those that
// it does not need; the functions below follow it. Between the pieces of a long command, it goes back
// from running to fetching or to sending.
type stage byte

const (
	idle      stage = iota
	throttled       // Its limits.
	starved         // A buffer.
	gathering       // Data that the initiator sends unasked.
	fetching        // The rest of its data.
	sending         // The datamover, to send a piece of its data.
	running         // Its disk.
	draining        // Unsolicited data that it no longer wants, before it may answer.
	withheld        // Its limits, before it may answer, if it has run without waiting for them.
	ending          // The datamover, to send its answer.

	managing // A task management function waits for the disks,
	managed  // and then for the tasks that it has ended.
)

// maxSenseSegment is what fits in the receives of iSER initiators.
const maxSenseSegment = 128

// task is a request that outlives its PDU. Each slot has one.
type task struct {
	lun.Command
	stage     stage
	ticks     int    // How long it has been in this stage.
	uses      uint32 // Counts the requests that it has finished.
	tag       uint32
	immediate bool
	unpaid    bool // Whether it is in its unit's queue of that name.
	unit      *unit
	arrived   time.Time // Zero unless it is a sample of latency.

	need   int    // The size of its buffer.
	have   int    // The bytes of data-out that have come unasked,
	more   bool   // whether others will,
	dataSN uint32 // and the number of the next Data-Out.
	spill  []byte // Holds them until there is a buffer.
}

func (t *task) slot() iscsi.Slot { return iscsi.Slot(t.Slot) }

func (t *task) enter(next stage) { t.stage, t.ticks = next, 0 }

// withdrawable reports whether the task is admitted, and its disk does not have it now.
func (t *task) withdrawable() bool { return throttled <= t.stage && t.stage <= sending }

// awaitsPeer reports whether it is up to the initiator how long the task stays in its stage.
func (t *task) awaitsPeer() bool {
	return t.stage == gathering || t.stage == fetching || t.stage == sending || t.stage == draining || t.stage == ending
}

// command takes in a SCSI command.
func (s *session) command(slot iscsi.Slot, pdu iscsi.PDU) error {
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
	t.have, t.dataSN = 0, 0
	if t.more = !pdu.Has(iscsi.Final) && !s.params.InitialR2T && len(pdu.Data) < min(out, s.params.FirstBurst); t.more {
		s.gathering = append(s.gathering, t)
	}
	if !s.timed {
		t.arrived, s.timed = s.now, true
	}

	if s.nexus.Admit(&t.Command) {
		t.have = len(pdu.Data)
		s.finish(t)
		return nil
	}
	t.need = min(t.Length, lun.MaxTransfer)
	if t.Direction == scsi.DataOut {
		t.need = min(t.need, out)
	}
	waits := t.unit.limited() && s.throttle(t, t.more || len(pdu.Data) > 0)
	if !waits && s.borrow(t) {
		t.enter(gathering)
	}
	s.keep(t, pdu.Data)
	return nil
}

// dataOut takes in unsolicited data. That of an aborted task is dropped.
func (s *session) dataOut(pdu iscsi.PDU) error {
	tag := pdu.Get(iscsi.TaskTag)
	i := slices.IndexFunc(s.gathering, func(t *task) bool { return t.tag == tag })
	switch {
	case s.params.InitialR2T || pdu.Get(iscsi.TransferTag) != iscsi.NoTag:
		return iscsi.Violation("a Data-Out came that was neither asked for nor allowed by the login")
	case i < 0:
		return nil
	}
	t := s.gathering[i]
	end, limit := t.have+len(pdu.Data), min(t.OfferedOut, s.params.FirstBurst)
	inSequence := pdu.Get(iscsi.DataSN) == t.dataSN && t.stage != draining
	if end > limit || inSequence && pdu.Get(iscsi.BufferOffset) != uint32(t.have) {
		return iscsi.Violation("an unsolicited Data-Out has %d bytes for offset %d, after %d bytes of %d",
			len(pdu.Data), pdu.Get(iscsi.BufferOffset), t.have, limit)
	}
	t.dataSN++
	if t.more = !pdu.Has(iscsi.Final) && end < limit; !t.more {
		s.gathering = slices.Delete(s.gathering, i, i+1)
	}
	if !inSequence && t.stage != draining {
		t.have = end
		s.loseData(t)
		return nil
	}
	s.keep(t, pdu.Data)
	return nil
}

// loseData fails a task that has missed a Data-Out.
func (s *session) loseData(t *task) {
	t.Fail(scsi.Sense{Key: scsi.KeyAbortedCommand, Code: scsi.CodeProtocolCRCError})
	s.withdraw(t)
}

// keep stores the next unsolicited bytes, as far as the command wants them, and moves it on.
func (s *session) keep(t *task, data []byte) {
	offset := t.have
	if t.have += len(data); t.stage == draining {
		s.finish(t)
		return
	}
	if t.Direction == scsi.DataOut && offset < t.need && len(data) > 0 {
		if t.stage == gathering {
			copy(t.Data[offset:], data) // This costs nothing if an early loan has put them there.
		} else if !s.spillOver(t, data) {
			t.Status = scsi.StatusBusy
			s.withdraw(t)
			return
		}
	}
	if t.stage == gathering {
		s.fetch(t)
	}
}

// fetch moves on a task that has its buffer.
func (s *session) fetch(t *task) {
	switch {
	case t.more:
		t.enter(gathering)
	case t.Direction == scsi.DataOut && t.have < t.need:
		t.enter(fetching)
		s.mover.GetData(t.slot(), t.Data, t.have)
	default:
		s.start(t)
	}
}

func (s *session) start(t *task) {
	s.offerView(t)
	if t.enter(running); s.nexus.Start(&t.Command) {
		s.finish(t)
	}
}

// movePiece follows a piece of a long command that is not its last. The datamover's event starts the next.
func (s *session) movePiece(t *task) {
	if t.Direction == scsi.DataOut {
		t.enter(fetching)
		s.mover.GetData(t.slot(), t.Piece(), 0)
		return
	}
	t.enter(sending)
	s.mover.(iscsi.PieceSender).PutPiece(t.slot(), t.Data)
}

// withdraw ends a task that its disk does not have.
func (s *session) withdraw(t *task) {
	s.stopWaiting(t)
	s.nexus.Withdraw(&t.Command)
	s.finish(t)
}

// finish answers a task that its disk is done with.
func (s *session) finish(t *task) {
	if t.unpaid && s.withhold(t) {
		return
	}
	if t.more && !t.Silent {
		t.enter(draining)
		return
	}
	t.enter(ending)
	s.finished(t.immediate)
	if t.Silent {
		s.stopGathering(t)
		s.mover.Release(t.slot())
		return
	}

	offered := t.OfferedIn + t.OfferedOut
	var data, sense []byte
	switch t.Direction {
	case scsi.DataIn:
		offered = t.OfferedIn
		if data = t.View(); data == nil {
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

func (s *session) stopGathering(t *task) {
	if t.more {
		t.more = false
		s.gathering = slices.DeleteFunc(s.gathering, func(other *task) bool { return other == t })
	}
}

func (t *task) count(bytes int) {
	if t.unit.meters == nil {
		return
	}
	m := &t.unit.meters[operationOf(t.CDB.Opcode())]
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
