package iser

import (
	"errors"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// Target is the target's end of a connection.
type Target = iscsi.TargetMover

const (
	loginReceives = 2
	// smallSegment is the most data that the receive buffers of Linux and libiscsi hold after login, whatever they
	// negotiated.
	smallSegment = 128
	// Poll returns once turnBytes of replies are queued, so that the peer can work on those while we handle the
	// remaining requests.
	turnBytes = 64 << 10
)

type target struct {
	link
	bufferDomain *bufferDomain
	target       iscsi.TargetEvents
	above        iscsi.Backlogger
	sequence     *iscsi.Sequence
	invalidates  bool

	tasks     []targetTask
	freeReads int // What is left of the peer's RDMA Read depth.
	toRead    fifo.Queue[*regpool.Slot]
	written   int // Bytes queued by this Poll.
}

// phase is what a slot does each time its requests have completed.
type phase byte

const (
	held       phase = iota // Nothing, until the layer above calls.
	fetching                // Read the next chunk, or report the data.
	sending                 // Write the next chunk of a piece, or report that it is sent.
	recalling               // Invalidate the key, and call Recalled.
	responding              // Write the next chunk, with the response after the last.
	ending                  // Invalidate the key, and release the slot.
)

type targetTask struct {
	phase           phase
	queued, reading bool         // Whether it waits in toRead, and whether it has an RDMA Read outstanding.
	keys            header       // The addresses advance with each piece of a long command.
	data            []byte       // What is left to move.
	remote          verbs.Remote // Where that is in the initiator.
	size            int          // Of the response in the slot's header.
	invalidate      verbs.Key    // The key that the response invalidates.
}

// take splits off the next chunk of the transfer.
func (task *targetTask) take(limit int) ([]byte, verbs.Remote) {
	chunk, remote := task.data[:min(len(task.data), limit)], task.remote
	task.data = task.data[len(chunk):]
	task.remote.Address += uint64(len(chunk))
	return chunk, remote
}

func (t *target) Attach(events iscsi.TargetEvents, sequence *iscsi.Sequence) {
	t.events, t.target, t.above, t.sequence = events, events, iscsi.BackloggerOf(events), sequence
}

func (t *target) Buffers() *arena.Arena { return t.bufferDomain.arena }

// Wish allows unsolicited Data-Out only where immediate data is refused, as it costs a receive per
// command. That also keeps it from libiscsi, which sends its Data-Outs empty.
func (t *target) Wish(w *iscsi.Wishes) {
	t.link.Wish(w)
	if t.plan.Unsolicited && w[iscsi.ImmediateData] == iscsi.No {
		w[iscsi.InitialR2T] = iscsi.No
	}
}

func (t *target) Enable(params *iscsi.Params) (err error) {
	slots, receives := t.plan.Spare, loginReceives
	var buffers *regpool.Memory
	if !params.Discovery {
		if buffers, err = t.bufferDomain.registered(); err != nil {
			return err
		}
		slots, receives = t.plan.Slots(), t.plan.Slots()
		if !params.InitialR2T {
			receives = t.plan.Receives
		}
		params.MaxSend = min(params.MaxSend, smallSegment)
	}
	if err := t.pool.Build(slots, buffers); err != nil {
		return err
	}
	t.tasks = append(t.tasks, make([]targetTask, slots)...)
	t.finished = append(make([]*regpool.Slot, 0, len(t.tasks)), t.finished...)
	t.toRead.Reserve(slots)
	return t.growRing(receives)
}

func (t *target) Reserve(op iscsi.Opcode) (iscsi.Slot, bool) {
	return t.take(op.CarriesText() || len(t.tasks) == 1)
}

func (t *target) Poll() (bool, error) {
	// Deliver the messages that the last Poll left. If none can get a slot, poll for completions, which free
	// slots.
	t.written = 0
	delivered, err := t.deliver()
	if delivered || err != nil {
		return true, err
	}
	progress, err := t.pollCompletions()
	if err != nil {
		return false, err
	}
	for slot := t.pool.Retire(); slot != nil; slot = t.pool.Retire() {
		t.advance(slot)
	}
	t.startReads()
	released := t.release()
	delivered, err = t.deliver()
	return progress || released || delivered, err
}

// deliver passes received messages to the layer above in order, each with a slot. A message may have to wait for
// one, because an initiator can see a response and send again before we see that Send complete.
func (t *target) deliver() (delivered bool, err error) {
	for t.arrived.Len() > 0 && t.written+t.above.Backlog() < turnBytes {
		a := t.arrived.Front()
		if a.invalidated != 0 {
			return false, iscsi.Violation("the initiator invalidated a key of the target's")
		}
		if ok, err := t.deliverOne(t.message(a)); !ok || err != nil {
			return delivered, err
		}
		t.repost(t.arrived.Pop().receive)
		delivered = true
	}
	return delivered, nil
}

func (t *target) deliverOne(message []byte) (bool, error) {
	if isHello(message) {
		return t.answerHello(), nil
	}
	keys, pdu, err := parse(message)
	if err != nil {
		return false, err
	}
	id, ok := t.Reserve(pdu.Opcode())
	if !ok {
		return false, nil
	}
	t.tasks[id] = targetTask{keys: keys}
	return true, t.events.Received(id, pdu)
}

func (t *target) answerHello() bool {
	id, ok := t.Reserve(iscsi.OpNOPIn)
	if ok {
		slot := t.pool.Slot(int(id))
		putHelloReply(slot.Header(), t.freeReads)
		slot.Send(headerSize, nil, 0)
		t.tasks[id] = targetTask{phase: ending}
	}
	return ok
}

func (t *target) SendControl(id iscsi.Slot, h *iscsi.Header, data []byte) {
	slot, task := t.enter(id, responding)
	task.size = compose(slot, h, data)
	task.data, task.invalidate = nil, 0
	t.advance(slot)
}

// stage makes data the next bytes to write to the initiator, and reports whether there is a key for them.
func (t *target) stage(task *targetTask, data []byte) bool {
	if len(data) > 0 && task.keys.read.Key == 0 {
		t.fail(iscsi.Violation("a read came without a key for its data"))
		return false
	}
	task.data, task.remote = data, task.keys.read
	task.keys.read.Address += uint64(len(data))
	t.written += len(data)
	return true
}

func (t *target) PutPiece(id iscsi.Slot, data []byte) {
	slot, task := t.enter(id, sending)
	if t.stage(task, data) {
		t.advance(slot)
	}
}

func (t *target) PutData(id iscsi.Slot, data []byte, response *iscsi.Header, sense []byte) {
	slot, task := t.enter(id, responding)
	if !t.stage(task, data) {
		return
	}
	task.size = compose(slot, response, sense)
	if t.invalidates {
		task.invalidate = task.keys.read.Key
		if task.invalidate == 0 {
			task.invalidate = task.keys.write.Key
		}
	}
	t.advance(slot)
}

func (t *target) GetData(id iscsi.Slot, data []byte, have int) {
	slot, task := t.enter(id, fetching)
	if task.keys.write.Key == 0 {
		t.fail(iscsi.Violation("a write came without a key for its data"))
		return
	}
	task.data, task.remote = data[have:], task.keys.write
	task.keys.write.Address += uint64(len(task.data))
	t.advance(slot)
	t.startReads()
}

func (t *target) Recall(id iscsi.Slot) {
	slot, _ := t.enter(id, recalling)
	t.advance(slot)
}

func (t *target) Release(id iscsi.Slot) {
	slot, _ := t.enter(id, ending)
	t.advance(slot)
}

// enter moves a slot to a new phase, giving up its place in the queue for Reads.
func (t *target) enter(id iscsi.Slot, next phase) (*regpool.Slot, *targetTask) {
	slot, task := t.pool.Slot(int(id)), &t.tasks[id]
	task.phase = next
	if task.queued {
		task.queued = false
		t.toRead.DeleteFunc(func(other *regpool.Slot) bool { return other == slot })
	}
	return slot, task
}

// advance starts a slot's next step, unless its previous step has not completed.
func (t *target) advance(slot *regpool.Slot) {
	if slot.Busy() {
		return
	}
	task := &t.tasks[slot.Index()]
	if task.reading {
		task.reading = false
		t.freeReads++
	}
	switch task.phase {
	case held:
	case fetching:
		if len(task.data) == 0 {
			task.phase = held
			t.target.DataReceived(iscsi.Slot(slot.Index()))
		} else if t.invalidateKey(slot) {
			task.queued = true
			t.toRead.Push(slot)
		}
	case sending:
		if len(task.data) == 0 {
			task.phase = held
			t.target.(iscsi.PieceEvents).PieceSent(iscsi.Slot(slot.Index()))
		} else {
			slot.Write(task.take(t.plan.Chunk))
		}
	case recalling:
		if t.invalidateKey(slot) {
			task.phase = held
			t.target.(iscsi.RecallEvents).Recalled(iscsi.Slot(slot.Index()))
		}
	case responding:
		t.respond(slot, task)
	case ending:
		if t.invalidateKey(slot) {
			task.phase = held
			t.finished = append(t.finished, slot)
		}
	}
}

// startReads posts waiting RDMA Reads, up to the peer's depth. A Read beyond that would delay every Send posted
// after it.
func (t *target) startReads() {
	for t.freeReads > 0 && t.toRead.Len() > 0 {
		slot := t.toRead.Pop()
		task := &t.tasks[slot.Index()]
		task.queued, task.reading = false, true
		t.freeReads--
		slot.Read(task.take(t.plan.Chunk))
	}
}

func (t *target) respond(slot *regpool.Slot, task *targetTask) {
	chunk, remote := task.take(t.plan.Chunk)
	if len(task.data) > 0 {
		slot.Write(chunk, remote)
		return
	}
	task.phase = ending
	t.sequence.Stamp((*iscsi.Header)(slot.Header()[headerSize:]))
	if len(chunk) > 0 {
		slot.WriteAndSend(chunk, remote, task.size, task.invalidate)
	} else {
		slot.Send(task.size, nil, task.invalidate)
	}
}

func (t *target) Close() error {
	return errors.Join(t.close(), t.bufferDomain.leave(), t.endpoint.Close())
}
