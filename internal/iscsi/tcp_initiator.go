package iscsi

import "github.com/goiser/goiser/internal/socket"

// tcpInitiator is the initiator's datamover on TCP: it places Data-In, and answers R2T.
type tcpInitiator struct {
	tcpStream
	tasks     []initiatorTransfer
	expStatSN uint32 // From the latest request, for the Data-Outs that follow it.
}

// initiatorTransfer is a command's data phase.
type initiatorTransfer struct {
	active, writes bool
	lun            uint64
	taskTag        uint32
	data           []byte
	moved          int    // Data goes in order, so this is also the next offset.
	nextSN         uint32 // Of a Data-In or an R2T.
}

// NewTCPInitiator returns an initiator's datamover, which owns conn.
func NewTCPInitiator(conn *socket.Conn, commands int) InitiatorMover {
	t := &tcpInitiator{}
	t.init(conn, t, commands)
	return t
}

func (t *tcpInitiator) Attach(events Events) { t.events = events }

func (t *tcpInitiator) Wish(w *Wishes) {
	t.tcpStream.Wish(w)
	w[FirstBurstLength] = tcpSegment
}

func (t *tcpInitiator) SendControl(slot Slot, h *Header, data []byte) {
	t.expStatSN = h.Get(ExpStatSN)
	t.send(h, data, false)
	t.end(slot)
}

func (t *tcpInitiator) Release(slot Slot) {
	*entry(&t.tasks, slot) = initiatorTransfer{}
	t.dropIncoming(slot, TaskTag)
	t.end(slot)
}

func (t *tcpInitiator) SendCommand(slot Slot, h *Header, data []byte) error {
	t.expStatSN = h.Get(ExpStatSN)
	task := entry(&t.tasks, slot)
	*task = initiatorTransfer{active: true, writes: h.Has(Writes), lun: h.LUN(), taskTag: h.Get(TaskTag), data: data}
	var immediate, unsolicited int
	if task.writes {
		immediate, unsolicited = t.params.Unsolicited(len(data))
	}
	if immediate == unsolicited {
		h.Raise(Final)
	}
	t.send(h, data[:immediate], true)
	task.moved = immediate
	t.sendBurst(task, NoTag, unsolicited)
	return nil
}

// sendBurst sends the task's next bytes, up to end.
func (t *tcpInitiator) sendBurst(task *initiatorTransfer, transferTag uint32, end int) {
	for dataSN := uint32(0); task.moved < end; dataSN++ {
		segment := task.data[task.moved:min(end, task.moved+t.params.MaxSend)]
		h := NewDataOut(task.lun, task.taskTag, transferTag, t.expStatSN)
		h.Set(DataSN, dataSN)
		h.Set(BufferOffset, uint32(task.moved))
		task.moved += len(segment)
		if task.moved == end {
			h.Raise(Final)
		}
		t.send(&h, segment, true)
	}
}

// NewDataOut returns the header of a burst's first Data-Out, without its offset and flags.
func NewDataOut(lun uint64, taskTag, transferTag, expStatSN uint32) Header {
	h := NewHeader(OpDataOut, 0, taskTag)
	if transferTag != NoTag {
		h.SetLUN(lun)
	}
	h.Set(TransferTag, transferTag)
	h.Set(ExpStatSN, expStatSN)
	return h
}

// taskOf returns the command in flight that a PDU is for, or nil.
func (t *tcpInitiator) taskOf(h *Header) *initiatorTransfer {
	tag := h.Get(TaskTag)
	if slot := SlotOf(tag); int(slot) < len(t.tasks) && t.tasks[slot].active && t.tasks[slot].taskTag == tag {
		return &t.tasks[slot]
	}
	return nil
}

func (t *tcpInitiator) place(h *Header) ([]byte, bool, error) {
	if h.Opcode() != OpDataIn {
		return nil, false, nil
	}
	task := t.taskOf(h)
	if task == nil || task.writes {
		return nil, false, Violation("Data-In for tag %#x, which is no read in flight", h.Get(TaskTag))
	}
	end := task.moved + h.DataLength()
	if h.Get(DataSN) != task.nextSN || h.Get(BufferOffset) != uint32(task.moved) || end > len(task.data) {
		return nil, false, Violation("Data-In %d has %d bytes for offset %d, after %d bytes of %d",
			h.Get(DataSN), h.DataLength(), h.Get(BufferOffset), task.moved, len(task.data))
	}
	if len(task.data) == 0 {
		return []byte{}, true, nil // Nil would drop the status.
	}
	return task.data[task.moved:end], true, nil
}

func (t *tcpInitiator) placed(h *Header, _ []byte) error {
	task := t.taskOf(h)
	task.moved += h.DataLength()
	task.nextSN++
	_, err := t.deliver(PDU{Header: h})
	return err
}

func (t *tcpInitiator) deliver(pdu PDU) (bool, error) {
	var err error
	switch op := pdu.Opcode(); {
	case op == OpR2T:
		err = t.answerR2T(pdu.Header)
	case op == OpResponse || op == OpDataIn && pdu.Has(HasStatus):
		err = t.checkMoved(pdu.Header)
	}
	if err != nil {
		return true, err
	}
	return true, t.events.Received(NoSlot, pdu)
}

func (t *tcpInitiator) answerR2T(h *Header) error {
	task := t.taskOf(h)
	if task == nil || !task.writes {
		return Violation("R2T for tag %#x, which is no write in flight", h.Get(TaskTag))
	}
	length := int64(h.Get(DesiredLength))
	if h.Get(TransferTag) == NoTag || h.Get(BufferOffset) != uint32(task.moved) || length == 0 || length > int64(len(task.data)-task.moved) {
		return Violation("R2T for %d bytes at offset %d, after %d bytes of %d", length, h.Get(BufferOffset), task.moved, len(task.data))
	}
	t.sendBurst(task, h.Get(TransferTag), task.moved+int(length))
	return nil
}

// checkMoved refuses a GOOD status for bytes that never crossed the wire.
func (t *tcpInitiator) checkMoved(h *Header) error {
	task := t.taskOf(h)
	if task == nil || h.Status() != 0 || h.Opcode() == OpResponse && h.Response() != CommandCompleted {
		return nil
	}
	claimed := int64(len(task.data))
	if h.Has(Underflow) {
		claimed -= int64(h.Get(Residual))
	}
	if claimed > int64(task.moved) {
		return Violation("GOOD status for %d bytes, of which %d were transferred", claimed, task.moved)
	}
	return nil
}
