package iscsi

import (
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/socket"
)

// largeReply is the size of a large reply. Such a reply is copied to the heap, so it must be sent before another
// request is taken. Otherwise an initiator that does not read could fill the heap.
const largeReply = 512

// tcpTarget is the target's datamover on TCP: it sends Data-In, and fetches writes with R2T.
type tcpTarget struct {
	tcpStream
	target        TargetEvents
	lender        Lender // The same, if it is one.
	sequence      *Sequence
	buffers       *arena.Arena
	tasks         []targetTransfer
	pieces        fifo.Queue[markedSlot]
	r2ts          uint64
	incomingSlot  Slot        // That of a command whose immediate data is being placed.
	largeReplyEnd socket.Mark // Of the last bulky reply.
}

// targetTransfer is a command's data phase.
type targetTransfer struct {
	lun     uint64
	taskTag uint32
	r2tSN   uint32
	dataIns uint32 // How many have been sent.
	moved   int    // The bytes of earlier pieces.
	sending bool   // Whether a piece waits for its PieceSent.

	// The burst that has been asked for, while data is not nil.
	data           []byte
	have, burstEnd int
	transferTag    uint32
	dataSN         uint32
	gap            bool // Whether a Data-Out is missing from it.
}

// NewTCPTarget returns a target's datamover, which owns conn.
func NewTCPTarget(conn *socket.Conn, commands int, buffers *arena.Arena) TargetMover {
	t := &tcpTarget{buffers: buffers}
	t.init(conn, t, commands)
	return t
}

func (t *tcpTarget) Attach(events TargetEvents, sequence *Sequence) {
	t.events, t.target, t.above, t.sequence = events, events, BackloggerOf(events), sequence
	t.lender, _ = events.(Lender)
}

func (t *tcpTarget) Buffers() *arena.Arena { return t.buffers }

func (t *tcpTarget) Wish(w *Wishes) {
	t.tcpStream.Wish(w)
	w[HeaderDigest], w[DataDigest] = Yes, Yes
}

func (t *tcpTarget) deliver(pdu PDU) (bool, error) {
	slot, ok := t.admit(pdu.Header)
	if !ok {
		return false, nil
	}
	return true, t.events.Received(slot, pdu)
}

// admit takes a slot for a request, unless it must wait.
func (t *tcpTarget) admit(h *Header) (Slot, bool) {
	if t.socket.Sent() < t.largeReplyEnd {
		return NoSlot, false
	}
	slot, ok := t.Reserve(h.Opcode())
	if ok {
		*entry(&t.tasks, slot) = targetTransfer{lun: h.LUN(), taskTag: h.Get(TaskTag)}
	}
	return slot, ok
}

// placeImmediate returns a place for a command's immediate data, or nil if it is to be delivered whole.
func (t *tcpTarget) placeImmediate(h *Header) []byte {
	if h.DataLength() < socket.LongPayload || h.AHSLength() > 0 || t.lender == nil || t.stalled {
		return nil
	}
	slot, ok := t.admit(h)
	if !ok {
		return nil
	}
	place := t.lender.LendEarly(h)
	if place == nil {
		t.free = append(t.free, slot)
	}
	t.incomingSlot = slot
	return place
}

func (t *tcpTarget) SendControl(slot Slot, h *Header, data []byte) {
	t.sequence.Stamp(h)
	t.send(h, data, false)
	if len(data) >= largeReply {
		t.largeReplyEnd = t.socket.Queued()
	}
	t.end(slot)
}

func (t *tcpTarget) Release(slot Slot) {
	t.cancelTransfer(slot)
	t.end(slot)
}

func (t *tcpTarget) cancelTransfer(slot Slot) {
	task := entry(&t.tasks, slot)
	task.sending = false
	if task.data != nil {
		task.data = nil
		t.dropIncoming(slot, TransferTag)
	}
}

func (t *tcpTarget) PutPiece(slot Slot, data []byte) {
	t.sendDataIn(&t.tasks[slot], data, nil)
	t.tasks[slot].sending = true
	t.pieces.Push(markedSlot{slot, t.socket.Queued()})
}

func (t *tcpTarget) PutData(slot Slot, data []byte, response *Header, sense []byte) {
	t.cancelTransfer(slot)
	task := &t.tasks[slot]
	// RFC 7143 allows status in the last Data-In only if the command has no exception.
	if len(data) > 0 && response.Status() == 0 {
		t.sendDataIn(task, data, response)
		t.end(slot)
		return
	}
	t.sendDataIn(task, data, nil)
	response.Set(ExpDataSN, task.dataIns+task.r2tSN)
	t.SendControl(slot, response, sense)
}

// sendDataIn queues a task's next bytes, as whole sequences. The last PDU carries the status, unless that is nil.
func (t *tcpTarget) sendDataIn(task *targetTransfer, data []byte, status *Header) {
	for offset := 0; offset < len(data); task.dataIns++ {
		burstEnd := min(len(data), (offset/t.params.MaxBurst+1)*t.params.MaxBurst)
		end := min(burstEnd, offset+t.params.MaxSend)
		h := NewHeader(OpDataIn, 0, task.taskTag)
		h.Set(TransferTag, NoTag)
		h.Set(DataSN, task.dataIns)
		h.Set(BufferOffset, uint32(task.moved+offset))
		if end == burstEnd {
			h.Raise(Final)
		}
		if end == len(data) && status != nil {
			h.Raise(HasStatus | status.Flags())
			h.Set(Residual, status.Get(Residual))
		}
		t.sequence.Stamp(&h)
		t.send(&h, data[offset:end], true)
		offset = end
	}
	task.moved += len(data)
}

func (t *tcpTarget) Flush() (released bool, err error) {
	released, err = t.tcpStream.Flush()
	for err == nil && t.pieces.Len() > 0 && t.pieces.Front().mark <= t.socket.Sent() {
		if slot := t.pieces.Pop().slot; t.tasks[slot].sending {
			t.tasks[slot].sending, released = false, true
			t.target.(PieceEvents).PieceSent(slot)
		}
	}
	return released, err
}

func (t *tcpTarget) Relocate(data, buffer []byte) { t.socket.MoveLoan(data, buffer) }

func (t *tcpTarget) GetData(slot Slot, data []byte, have int) {
	t.tasks[slot].data, t.tasks[slot].have = data, have
	t.solicit(slot)
}

// solicit asks for the next burst.
func (t *tcpTarget) solicit(slot Slot) {
	task := &t.tasks[slot]
	t.r2ts++
	task.transferTag, task.dataSN = slot.Tag(uint32(t.r2ts)), 0
	task.burstEnd = min(len(task.data), task.have+t.params.MaxBurst)

	h := NewHeader(OpR2T, Final, task.taskTag)
	h.SetLUN(task.lun)
	h.Set(TransferTag, task.transferTag)
	h.Set(R2TSN, task.r2tSN)
	h.Set(BufferOffset, uint32(task.moved+task.have))
	h.Set(DesiredLength, uint32(task.burstEnd-task.have))
	task.r2tSN++
	t.sequence.Stamp(&h)
	t.send(&h, nil, false)
}

func (t *tcpTarget) place(h *Header) ([]byte, bool, error) {
	if h.Opcode() == OpCommand {
		place := t.placeImmediate(h)
		return place, place != nil, nil
	}
	tag := h.Get(TransferTag)
	if h.Opcode() != OpDataOut || tag == NoTag {
		return nil, false, nil
	}
	slot := SlotOf(tag)
	if t.r2ts == 0 || int(slot) >= len(t.tasks) {
		return nil, false, Violation("Data-Out with a transfer tag that was never given")
	}
	task := &t.tasks[slot]
	if task.data == nil || task.transferTag != tag {
		return nil, true, nil // Its task was aborted.
	}
	end := task.have + h.DataLength()
	switch {
	case h.Get(TaskTag) != task.taskTag:
		return nil, false, Violation("Data-Out with another task's transfer tag")
	case task.gap || h.Get(DataSN) != task.dataSN:
		// Only the task fails, once its burst is over (RFC 7143 sections 7.8 and 7.9).
		task.gap = true
		if h.Has(Final) {
			task.data = nil
			t.target.DataLost(slot)
		}
		return nil, true, nil
	case h.Get(BufferOffset) != uint32(task.moved+task.have):
		return nil, false, Violation("Data-Out for offset %d came in place of %d", h.Get(BufferOffset), task.moved+task.have)
	case end > task.burstEnd || h.Has(Final) && end < task.burstEnd:
		return nil, false, Violation("Data-Out ends at byte %d, but its R2T at %d", task.moved+end, task.moved+task.burstEnd)
	}
	return task.data[task.have:end], true, nil
}

func (t *tcpTarget) placed(h *Header, payload []byte) error {
	if h.Opcode() == OpCommand {
		return t.events.Received(t.incomingSlot, PDU{Header: h, Data: payload})
	}
	slot := SlotOf(h.Get(TransferTag))
	task := &t.tasks[slot]
	task.have += h.DataLength()
	task.dataSN++
	switch task.have {
	case len(task.data):
		task.moved += task.have
		task.data = nil
		t.target.DataReceived(slot)
	case task.burstEnd:
		t.solicit(slot)
	}
	return nil
}
