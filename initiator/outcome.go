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
	// The first retries of a task are at once, and are made however short FailAfter is.
	promptRetries = 3
	firstBackoff  = time.Millisecond
	maxBackoff    = 256 * time.Millisecond
	// maxFaultRetries bounds the retries of failures that need not ever pass.
	maxFaultRetries = 5
	// maxPinRetries gives the other queues of the process half a second to unpin some memory.
	maxPinRetries = 12
)

// settle decides what becomes of a task whose command has ended.
func (q *Queue) settle(s *session, t task, err error) {
	if err == nil {
		q.end(t, nil)
		return
	}
	e, answered := errors.AsType[*SCSIError](err)
	switch {
	case answered:
		q.settleAnswer(s, t, e)
	case errors.Is(err, verbs.ErrLockedMemory) && s.starved && t.request.Err == nil:
		q.enqueue(t)
	case errors.Is(err, verbs.ErrLockedMemory) && t.attempts < maxPinRetries:
		q.retry(t, err)
	case errors.Is(err, errAborted):
		q.reissue(t, fmt.Errorf("%w: it was aborted; check whether it took effect", ErrInterrupted), err)
	case errors.Is(err, errTargetFailure) && t.repeatable() && t.attempts < maxFaultRetries:
		q.retry(t, err)
	default:
		q.end(t, err)
	}
}

func (q *Queue) settleAnswer(s *session, t task, e *SCSIError) {
	switch {
	case e.Status == scsi.StatusBusy, e.Status == scsi.StatusTaskSetFull:
		q.retry(t, e)
	case e.Status == scsi.StatusTaskAborted: // It may have run before another host aborted it.
		q.reissue(t, fmt.Errorf("%w: the target aborted it (%w); check whether it took effect", ErrInterrupted, e), e)
	case e.deferred():
		// It tells of an earlier write, and this command has not run.
		q.lostWrite = e
		q.retry(t, e)
	case e.Key == scsi.KeyUnitAttention:
		s.doubt()
		q.retry(t, e)
	case e.blamesPath() && t.request == &s.poke:
		s.doubt()
		q.end(t, e)
	case e.blamesPath() && t.request.pinned == nil:
		s.doubt()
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

// reissue retries a task that may have run or, if that is not safe, ends it as interrupted.
func (q *Queue) reissue(t task, interrupted, cause error) {
	if t.repeatable() {
		q.retry(t, cause)
	} else {
		q.end(t, interrupted)
	}
}

func (q *Queue) retry(t task, cause error) {
	if t.attempts++; t.attempts == 1 {
		t.troubled = q.now
	}
	patience := q.options.FailAfter
	if t.request.pinned != nil {
		patience = min(patience, q.options.LoginTimeout)
	}
	switch troubled := q.now - t.troubled; {
	case q.closed:
		q.end(t, ErrClosed)
		return
	case t.request.Err != nil:
		q.end(t, t.request.Err)
		return
	case troubled >= patience && (t.attempts > promptRetries || troubled >= q.options.CommandTimeout):
		q.end(t, fmt.Errorf("%w after %d attempts in %v: %w", ErrTimeout, t.attempts, troubled.Round(time.Millisecond), cause))
		return
	}
	if t.request.pinned == nil {
		q.count(&q.status.stats.Retries)
	}
	if t.attempts <= promptRetries {
		q.enqueue(t)
		return
	}
	const maxDoublings = 16
	backoff := min(firstBackoff<<min(t.attempts-promptRetries-1, maxDoublings), maxBackoff)
	t.notBefore = q.now + backoff
	q.delayed = append(q.delayed, t)
	q.soon(backoff)
}

// resumeDelayed queues the tasks whose back-off is over.
func (q *Queue) resumeDelayed() {
	q.delayed = slices.DeleteFunc(q.delayed, func(t task) bool {
		if t.notBefore > q.now {
			q.soon(t.notBefore - q.now)
			return false
		}
		q.enqueue(t)
		return true
	})
}

// end closes the account of a task, and that of its request with the last.
func (q *Queue) end(t task, err error) {
	r := t.request
	if err != nil && r.Err == nil {
		if r.Err = err; r.tasks > 1 {
			q.failWaiting(func(other task) bool { return other.request == r }, err)
		}
	}
	if r.tasks == 1 && r.flushAfter && r.Err == nil {
		r.flushAfter = false
		q.enqueue(task{request: r, op: OpFlush})
		return
	}
	if r.tasks--; r.tasks > 0 {
		return
	}
	if r.Op == OpFlush && r.Err == nil && q.lostWrite != nil {
		r.Err, q.lostWrite = fmt.Errorf("an earlier write was lost: %w", q.lostWrite), nil
	}
	switch {
	case r.abandoned != nil:
		if r.mutates() {
			q.strays--
		}
		r.abandoned()
	case r.done != nil:
		q.signalled = true
		r.done <- struct{}{}
	case r.pinned == nil: // Otherwise it is a poke, which nobody waits for.
		q.finished = append(q.finished, r)
	}
}

// failWaiting ends those of the tasks not in flight that match.
func (q *Queue) failWaiting(match func(task) bool, err error) {
	var failed []task
	take := func(t task) bool {
		if match(t) {
			failed = append(failed, t)
		}
		return match(t)
	}
	q.waiting.DeleteFunc(take)
	q.delayed = slices.DeleteFunc(q.delayed, take)
	for _, p := range q.paths {
		if p.session != nil {
			p.session.pinned.DeleteFunc(take)
		}
	}
	for _, t := range failed {
		q.end(t, err)
	}
}
