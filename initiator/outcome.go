package initiator

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
)

const (
	// promptRetries is how many retries of a task need no back-off. They are made however short FailAfter is.
	promptRetries = 3
	firstBackoff  = time.Millisecond
	maxBackoff    = 256 * time.Millisecond
	// maxFaultRetries bounds the retries after errors that may be permanent, such as ABORTED COMMAND.
	maxFaultRetries = 5
	// maxPinRetries gives the other queues of the process half a second to unpin some memory.
	maxPinRetries = 12
)

// settle ends or retries the task of a command that has ended with err, which is nil after a success.
func (q *ioQueue) settle(s *session, t task, err error) {
	if err == nil {
		q.end(t, nil)
		return
	}
	e, answered := errors.AsType[*SCSIError](err)
	switch {
	case answered:
		q.settleStatus(s, t, e)
	case errors.Is(err, verbs.ErrLockedMemory) && s.outOfLockedMemory && t.request.Err == nil:
		// This costs no attempt, since the session waits for another command to unpin its buffer.
		q.enqueue(t)
	case errors.Is(err, verbs.ErrLockedMemory) && t.attempts < maxPinRetries:
		q.retry(t, err)
	case errors.Is(err, errAborted):
		q.retryIfRepeatable(t, fmt.Errorf("%w: it was aborted; check whether it took effect", ErrInterrupted), err)
	case errors.Is(err, errTargetFailure) && t.repeatable() && t.attempts < maxFaultRetries:
		q.retry(t, err)
	default:
		q.end(t, err)
	}
}

// settleStatus is settle for a command whose SCSI status was not GOOD.
func (q *ioQueue) settleStatus(s *session, t task, e *SCSIError) {
	switch {
	case e.Status == scsi.StatusBusy, e.Status == scsi.StatusTaskSetFull:
		q.retry(t, e)
	case e.Status == scsi.StatusTaskAborted: // It may have run before another host aborted it.
		q.retryIfRepeatable(t, fmt.Errorf("%w: the target aborted it (%w); check whether it took effect", ErrInterrupted, e), e)
	case e.deferred():
		// A deferred error is about an earlier write. This command has not run, so it is sent again.
		q.deferredError = e
		q.retry(t, e)
	case e.Key == scsi.KeyUnitAttention:
		s.requestInspection()
		q.retry(t, e)
	case e.isPathError() && t.request == &s.idleCheck:
		s.requestInspection()
		q.end(t, e)
	case e.isPathError() && t.request.session == nil:
		s.requestInspection()
		q.retry(t, e)
	case e.Code == scsi.CodeBecomingReady:
		q.retry(t, e)
	case (e.Key == scsi.KeyAbortedCommand || e.Key == scsi.KeyRecoveredError) && t.repeatable() && t.attempts < maxFaultRetries:
		q.retry(t, e)
	case e.Key == scsi.KeyIllegalRequest && t.op == OpWriteZeroes && scsi.Opcode(e.Opcode) == scsi.OpWriteSame16 && e.Code != scsi.CodeLBAOutOfRange:
		s.path.lacksWriteSame = true
		q.retry(t, e)
	case e.Code == scsi.CodeInvalidOpcode && t.op == OpFlush && !s.disk.WriteCache:
		q.end(t, nil) // There is nothing to flush.
	default:
		q.end(t, e)
	}
}

// repeatable reports whether running the task twice is as good as once.
func (t *task) repeatable() bool { return t.op != OpCommand || len(t.request.Command.In) > 0 }

// retryIfRepeatable retries a task that may have run or, if that is not safe, ends it as interrupted.
func (q *ioQueue) retryIfRepeatable(t task, interrupted, cause error) {
	if t.repeatable() {
		q.retry(t, cause)
	} else {
		q.end(t, interrupted)
	}
}

// retry queues a task again, at once or after a back-off. It fails a task that has been failing for too long.
func (q *ioQueue) retry(t task, cause error) {
	t.attempts++
	if t.attempts == 1 {
		t.firstFailed = q.owner.now
	}
	timeout := q.owner.options.FailAfter
	if t.request.session != nil {
		timeout = min(timeout, q.owner.options.LoginTimeout)
	}
	switch elapsed := q.owner.now - t.firstFailed; {
	case q.owner.closed:
		q.end(t, ErrClosed)
		return
	case t.request.Err != nil:
		q.end(t, t.request.Err)
		return
	case elapsed >= timeout && (t.attempts > promptRetries || elapsed >= q.owner.options.CommandTimeout):
		q.end(t, fmt.Errorf("%w after %d attempts in %v: %w", ErrTimeout, t.attempts, elapsed.Round(time.Millisecond), cause))
		return
	}
	if t.request.session == nil {
		q.owner.shared.status.count(Stats{Retries: 1})
	}
	if t.attempts <= promptRetries {
		q.enqueue(t)
		return
	}
	const maxDoublings = 16
	backoff := min(firstBackoff<<min(t.attempts-promptRetries-1, maxDoublings), maxBackoff)
	t.notBefore = q.owner.now + backoff
	q.delayed = append(q.delayed, t)
	q.owner.housekeepingWithin(backoff)
}

// resumeDelayed queues the tasks whose back-off is over.
func (q *ioQueue) resumeDelayed() {
	q.delayed = slices.DeleteFunc(q.delayed, func(t task) bool {
		if t.notBefore > q.owner.now {
			q.owner.housekeepingWithin(t.notBefore - q.owner.now)
			return false
		}
		q.enqueue(t)
		return true
	})
}

// end ends a task. The first error fails the request, and cancels its other tasks that have not been sent. If
// a flush must stand in for FUA, that takes the place of the request's last task.
func (q *ioQueue) end(t task, err error) {
	r := t.request
	if err != nil && r.Err == nil {
		r.Err = err
		if r.tasks > 1 {
			q.failWaiting(func(other task) bool { return other.request == r }, err)
		}
	}
	if r.tasks == 1 && r.flushAfter && r.Err == nil {
		r.flushAfter = false
		q.enqueue(task{request: r, op: OpFlush})
		return
	}
	r.tasks--
	if r.tasks == 0 {
		q.finish(r)
	}
}

// finish hands a request whose tasks have all ended to whoever waits for it.
func (q *ioQueue) finish(r *Request) {
	if r.Op == OpFlush && r.Err == nil && q.deferredError != nil {
		r.Err, q.deferredError = fmt.Errorf("an earlier write was lost: %w", q.deferredError), nil
	}
	switch {
	case r.abandoned != nil:
		if r.mutates() {
			q.abandonedWrites--
		}
		r.abandoned()
	case r.done != nil:
		q.owner.driver.signalled = true
		r.done <- struct{}{}
	case r.session == nil: // Otherwise it is a session's idle check, which nobody waits for.
		q.owner.driver.finished = append(q.owner.driver.finished, r)
	}
}

// failWaiting ends with err each task that matches and is not in flight.
func (q *ioQueue) failWaiting(match func(task) bool, err error) {
	var failed []task
	take := func(t task) bool {
		if match(t) {
			failed = append(failed, t)
		}
		return match(t)
	}
	q.waiting.DeleteFunc(take)
	q.delayed = slices.DeleteFunc(q.delayed, take)
	for _, p := range q.owner.paths.all {
		if p.session != nil {
			p.session.ownTasks.DeleteFunc(take)
		}
	}
	for _, t := range failed {
		q.end(t, err)
	}
}
