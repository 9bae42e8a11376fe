package initiator

import (
	"context"
	"time"

	"github.com/goiser/goiser/internal/fifo"
)

// A READ or a WRITE passes through these stages, all in the owner's goroutine:
//
//  1. submit checks the request, and queues one task that covers all of it (this file).
//  2. dispatch gives waiting tasks to the least busy of the selected sessions (this file).
//  3. The session cuts each task into SCSI commands, and hands them to its datamover (command.go). The
//     datamover moves the data, straight from or to the request's buffer.
//  4. The session receives a command's status, and waits until the datamover has released the buffer (response.go).
//  5. settle ends the command's task, or queues it for a retry (outcome.go).
//  6. Poll or Wait returns the request once all of its tasks have ended (driver.go).

// ioQueue keeps the requests that have been submitted and are not in flight. Only the owner uses it.
type ioQueue struct {
	owner  *owner
	memory *queueMemory

	waiting fifo.Queue[task] // These wait for a session that has room.
	delayed []task           // These wait for their back-off to pass.

	// abandonedWrites counts the writes in flight whose callers have given up on them. Later writes wait for
	// those, since an old write must not land on top of a new one.
	abandonedWrites int
	// deferredError is the failure of a write that had been answered with GOOD. The next flush returns it.
	deferredError error
}

// task is a part of a request that has yet to succeed. The session that sends it cuts it to its own
// limits, so one task can become several.
type task struct {
	request        *Request
	op             Op // This is the request's, except in the flush that stands in for FUA.
	offset, length int64
	attempts       int
	firstFailed    time.Duration
	notBefore      time.Duration // When its back-off ends.
}

func (q *ioQueue) submit(r *Request) {
	if r.tasks > 0 {
		panic("initiator: a request was submitted while it was in the queue")
	}
	r.Err, r.Transferred, r.Times, r.progress = nil, 0, Times{}, progress{tasks: 1}
	if q.owner.options.Timestamps {
		r.Submitted = q.owner.clock.Now()
	}
	t := task{request: r, op: r.Op}
	switch r.Op {
	case OpRead, OpWrite:
		t.offset, t.length = r.Offset, int64(len(r.Data))
	case OpDiscard, OpWriteZeroes:
		t.offset, t.length = r.Offset, r.Length
	}
	switch err := q.check(r, t); {
	case err != nil:
		q.end(t, err)
	case t.length == 0 && r.Op != OpFlush && r.Op != OpCommand: // An empty range needs no command.
		q.end(t, nil)
	default:
		q.enqueue(t)
	}
}

// enqueue makes a task wait for any selected session or, if its request names one, for that session.
func (q *ioQueue) enqueue(t task) {
	q.owner.member.Schedule()
	switch s := t.request.session; {
	case s == nil:
		q.waiting.Push(t)
	case s.path.session == s:
		s.ownTasks.Push(t)
	default:
		q.end(t, errSessionLost)
	}
}

// dispatch hands the datamovers what they have room for. Each session's own PDUs and tasks go first.
func (q *ioQueue) dispatch() {
	paths := &q.owner.paths
	for _, p := range paths.all {
		if s := p.session; s != nil {
			s.sendControls()
			for s.ownTasks.Len() > 0 && !s.resetting() {
				if !s.sendFirst(&s.ownTasks) {
					break
				}
			}
		}
	}
	for paths.failure != nil && q.waiting.Len() > 0 {
		q.end(q.waiting.Pop(), paths.failure)
	}
	for q.waiting.Len() > 0 && (q.abandonedWrites == 0 || !q.waiting.Front().request.mutates()) {
		s := paths.leastBusy()
		if s == nil || !s.sendFirst(&q.waiting) {
			break
		}
	}
}

// hasWaiting reports whether any task waits for a selected session.
func (q *ioQueue) hasWaiting() bool { return q.waiting.Len()+len(q.delayed) > 0 }

// abandon cancels the tasks of an unfinished request that have not been sent. When the others have ended,
// the queue calls release in place of returning the request.
func (q *ioQueue) abandon(r *Request, release func()) {
	r.Err, r.abandoned = context.Canceled, release
	if r.mutates() {
		q.abandonedWrites++
	}
	q.failWaiting(func(t task) bool { return t.request == r }, r.Err)
}
