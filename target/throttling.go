package target

import (
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/throttle"
)

// A command waits for its rate limits after it has entered the task set and before it borrows a buffer. So an
// abort finds it, and it holds no buffer, lock or worker that a hold, a fence or another session waits for. A
// session's commands to one LUN pass in order. The session retries them in its own turns, so no timer or
// goroutine is involved.
//
// A write can bring unsolicited data, which must be kept while it waits. Once the server keeps maxThrottledSpill
// of that, a further write runs at once, and its response waits instead. Its initiator is slowed just as much,
// and no write has to be refused for lack of memory.

// sessionLimits is the limits that apply to all of a session's LUNs, and the state of its waiting.
type sessionLimits struct {
	host, rule *throttle.Limiter // Either may be nil.
	ruleKey    ruleKey
	waiting    []*unitState // The LUNs that may have throttled tasks.
}

// findLimits looks up the limits of the session's host and of its rule.
func (s *session) findLimits() {
	var key ruleKey
	if s.grant.Limit != (Limit{}) {
		key = ruleKey{target: s.key.target, initiator: s.key.initiator, rule: s.grant.index, limit: s.grant.Limit}
	}
	s.setRuleKey(key)
	s.limits.host = nil
	if h := s.server.hostOf(s.peer.name); h != nil {
		s.limits.host = h.limiter
	}
}

func (s *session) setRuleKey(key ruleKey) {
	if l := &s.limits; key != l.ruleKey {
		l.rule, l.ruleKey = s.server.ruleLimiters.move(l.ruleKey, key), key
	}
}

// applyLimits puts a LUN under the limits of its disk and of the session. A server that is stopping has none,
// so that initiators can finish their commands and log out.
func (s *session) applyLimits(u *unitState, d *disk) {
	if !s.logoutDeadline.IsZero() {
		u.liftLimits()
		return
	}
	u.flow.Follow(d.limiter, s.limits.host, s.limits.rule)
	u.retry = time.Time{}
}

// limited reports whether a new task must go through throttle. It still must while older ones are
// leaving the queue of a limit that has been lifted.
func (u *unitState) limited() bool { return u.flow.Limited() || u.throttling }

func (u *unitState) liftLimits() {
	u.flow.Follow()
	u.retry = time.Time{}
}

// isCharged reports whether limits count a kind of command. The others are those by which initiators
// test paths, reserve disks and make their writes durable.
func isCharged(opcode scsi.Opcode) bool {
	switch opcode {
	case scsi.OpVerify10, scsi.OpVerify12, scsi.OpVerify16, scsi.OpWriteAndVerify10, scsi.OpWriteAndVerify12, scsi.OpWriteAndVerify16,
		scsi.OpCompareAndWrite, scsi.OpORWrite16, scsi.OpPrefetch10, scsi.OpPrefetch16,
		scsi.OpWriteSame10, scsi.OpWriteSame16, scsi.OpUnmap, scsi.OpExtendedCopy:
		return true
	}
	kind := kindOf(opcode)
	return kind == kindRead || kind == kindWrite
}

// charge counts a task against its LUN's limits. If they do not allow it yet, it notes when to try again.
func (s *session) charge(t *task) (allowed bool) {
	if !isCharged(t.CDB.Opcode()) {
		return true
	}
	wait := t.unit.flow.Pass(s.now, min(t.Length, t.OfferedIn+t.OfferedOut))
	t.unit.retry = s.now.Add(wait)
	return wait == 0
}

// throttle reports whether a new task of a LUN with limits must wait before it borrows a buffer.
func (s *session) throttle(t *task, hasData bool) (waits bool) {
	u := t.unit
	switch {
	case u.throttleQueue.Len() == 0:
		if s.charge(t) {
			return false
		}
	case !isCharged(t.CDB.Opcode()) && !t.HeldBack():
		// A command that task attributes hold back does queue here, or it would take a buffer that an older one
		// may need.
		return false
	}
	t.inThrottleQueue = true
	u.throttleQueue.Push(t)
	u.meters[kindOf(t.CDB.Opcode())].throttled.Add(1)
	if !u.throttling {
		u.throttling, s.limits.waiting = true, append(s.limits.waiting, u)
	}
	if t.Direction == scsi.DataOut && hasData && !s.reserveSpill(t, maxThrottledSpill) && !t.HeldBack() {
		return false
	}
	t.enter(throttled)
	return true
}

// passThrottled moves on the tasks that their limits now allow, and reports whether there were any. It
// sets the time of the turn that will try again.
func (s *session) passThrottled() (passed bool) {
	s.retry = time.Time{}
	for _, u := range s.limits.waiting {
		for u.throttleQueue.Len() > 0 && !s.now.Before(u.retry) && s.charge(u.throttleQueue.Front()) {
			s.resumeThrottled(u.throttleQueue.Pop())
			passed = true
		}
		u.throttling = u.throttleQueue.Len() > 0
		if u.throttling && (s.retry.IsZero() || u.retry.Before(s.retry)) {
			s.retry = u.retry
		}
	}
	s.limits.waiting = slices.DeleteFunc(s.limits.waiting, func(u *unitState) bool { return !u.throttling })
	return passed
}

// resumeThrottled moves on a task that its limits now allow. One that ran ahead and is still running needs
// nothing.
func (s *session) resumeThrottled(t *task) {
	t.inThrottleQueue = false
	switch {
	case t.stage == responseThrottled:
		s.respond(t)
	case t.stage == throttled && t.bufferSize == 0:
		s.solicitData(t)
	case t.stage == throttled:
		s.awaitBuffer(t)
	}
}

// delayResponse makes the response of a task in the throttle queue wait for its limits, and reports whether it
// did. A task that has failed or was aborted leaves the queue instead, and is answered at once.
func (s *session) delayResponse(t *task) bool {
	u := t.unit
	if t.Status == scsi.StatusGood && !t.Silent {
		t.enter(responseThrottled)
		s.dropSpill(t)
		if mover, ok := s.mover.(iscsi.Recaller); ok {
			mover.Recall(t.slot())
		} else {
			s.returnData(t)
		}
		return true
	}
	if u.throttleQueue.Front() == t {
		u.flow.StopWaiting()
		u.retry = time.Time{}
	}
	t.inThrottleQueue = false
	u.throttleQueue.DeleteFunc(func(other *task) bool { return other == t })
	return false
}

// leaveLimits gives an ended session's share of every limit to others.
func (s *session) leaveLimits() {
	for _, u := range s.limits.waiting {
		u.liftLimits()
	}
	s.setRuleKey(ruleKey{})
}

// Recalled implements [iscsi.RecallEvents].
func (c *connection) Recalled(slot iscsi.Slot) { c.session.returnData(c.session.tasks[slot]) }
