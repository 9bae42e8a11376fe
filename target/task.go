package target

import (
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// stage says where a task is on the way that command.go describes. A command passes through the stages in this
// order, and skips those that it does not need. Between the pieces of a long command, it goes back from running
// to awaitingSolicited or sendingPiece. Code compares stages by their order.
type stage byte

const (
	idle                stage = iota
	throttled                 // It waits for its rate limits.
	awaitingBuffer            // It waits for a data buffer.
	awaitingUnsolicited       // The initiator has more unsolicited data to send.
	awaitingSolicited         // The datamover is fetching the rest of its data.
	sendingPiece              // The datamover is sending one piece of a long read.
	running                   // Its disk has it.
	discardingData            // It has ended, but may respond only after the last unsolicited data.
	responseThrottled         // It ran ahead of its rate limits, so its response waits for them.
	responding                // The datamover is sending its response.

	managementAwaitingDisks // A task management function waits until the disks have stopped its tasks.
	managementAwaitingTasks // It, or a logout, waits until the affected tasks are freed.
)

// task is the state of a command, a task management function or a logout, from its arrival until its response
// has been sent. Each of the datamover's slots has one task, which is reused.
type task struct {
	lun.Command
	stage           stage
	ticks           int    // How often housekeeping has found it in this stage.
	uses            uint32 // How many requests it has finished. This tells one use of the slot from the next.
	tag             uint32
	immediate       bool
	inThrottleQueue bool // Whether its rate limits have yet to allow it.
	unit            *unitState
	arrived         time.Time // Zero unless its latency is being sampled.

	bufferSize      int    // The size of the buffer that it needs.
	received        int    // How many bytes of unsolicited data have come.
	moreUnsolicited bool   // Whether the initiator will send more of them.
	dataSN          uint32 // The DataSN of the next unsolicited Data-Out.
	spill           []byte // The unsolicited data, while the task has no buffer.
}

func (t *task) slot() iscsi.Slot { return iscsi.Slot(t.Slot) }

func (t *task) enter(next stage) { t.stage, t.ticks = next, 0 }

// withdrawable reports whether the task is in the task set but not running on its disk, so that the session can
// end it at once.
func (t *task) withdrawable() bool { return throttled <= t.stage && t.stage <= sendingPiece }

// awaitsPeer reports whether it is up to the initiator how long the task stays in its stage.
func (t *task) awaitsPeer() bool {
	return t.stage == awaitingUnsolicited || t.stage == awaitingSolicited || t.stage == sendingPiece || t.stage == discardingData || t.stage == responding
}

// newTask returns a slot's task, for a request that has just arrived.
func (s *session) newTask(slot iscsi.Slot, pdu iscsi.PDU) *task {
	for len(s.tasks) <= int(slot) {
		s.tasks = append(s.tasks, nil)
	}
	if s.tasks[slot] == nil {
		s.tasks[slot] = &task{Command: lun.Command{Slot: int(slot)}}
	}
	s.inFlight++
	t := s.tasks[slot]
	t.LUN, t.tag, t.immediate, t.unit = pdu.LUN(), pdu.Get(iscsi.TaskTag), pdu.Immediate(), s.unitOf(pdu.LUN())
	return t
}

// eachTask yields the tasks that have been made, whether they are in use or idle.
func (s *session) eachTask(yield func(*task) bool) {
	for _, t := range s.tasks {
		if t != nil && !yield(t) {
			return
		}
	}
}

// dropTasks frees the tasks of a session that has none in flight.
func (s *session) dropTasks() {
	for t := range s.eachTask {
		s.dropSpill(t)
	}
	s.tasks = nil
}
