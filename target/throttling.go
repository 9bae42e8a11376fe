package target

import (
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/throttle"
)

// A command waits for its limits after it has entered the task set and before it borrows a buffer. So an
// abort finds it, and it holds no buffer, lock or worker that a hold, a fence or another session waits for.
// A unit's commands pass in order. The session's own turns ask for them, so no timer or goroutine is involved.
//
// A write can bring data unasked, which must be kept while it waits. Once the server keeps maxThrottledSpill
// of that, a further write runs at once, and its answer waits in its place. Its initiator is slowed just
// as much, and no write has to be refused for want of memory.

// sessionLimits is the limits that apply to all of a session's units, and the state of its waiting.
type sessionLimits struct {
	host, rule *throttle.Limiter // Either may be nil.
	ruleKey    ruleKey
	waiting    []*unit // Those that may have unpaid tasks.
}

// findLimits looks up the limits of the session's host and of its rule.
func (s *session) findLimits() {
	var key ruleKey
	if s.grant.Limit != (Limit{}) {
		key = ruleKey{target: s.key.target, initiator: s.key.initiator, rule: s.grant.index, limit: s.grant.Limit}
	}
	s.setRuleKey(key)
	s.limits.host = nil
	if h := s.server.hostOf(s.caller.name); h != nil {
		s.limits.host = h.limiter
	}
}

func (s *session) setRuleKey(key ruleKey) {
	if l := &s.limits; key != l.ruleKey {
		l.rule, l.ruleKey = s.server.ruleLimiters.move(l.ruleKey, key), key
	}
}

// limit puts a unit under the limits of its disk and of the session. A server that is stopping has none,
// so that initiators can finish their commands and log out.
func (s *session) limit(u *unit, d *disk) {
	if !s.leaveBy.IsZero() {
		u.liftLimits()
		return
	}
	u.flow.Follow(d.limiter, s.limits.host, s.limits.rule)
	u.retry = time.Time{}
}

// limited reports whether a new task must go through throttle. It still must while older ones are
// leaving the queue of a limit that has been lifted.
func (u *unit) limited() bool { return u.flow.Limited() || u.throttling }

func (u *unit) liftLimits() {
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
	op := operationOf(opcode)
	return op == opRead || op == opWrite
}

// pay charges a task to its unit's limits. If they do not allow it yet, it notes when to try again.
func (s *session) pay(t *task) (paid bool) {
	if !isCharged(t.CDB.Opcode()) {
		return true
	}
	wait := t.unit.flow.Pass(s.now, min(t.Length, t.OfferedIn+t.OfferedOut))
	t.unit.retry = s.now.Add(wait)
	return wait == 0
}

// throttle reports whether a new task of a unit with limits must wait before it borrows a buffer.
func (s *session) throttle(t *task, hasData bool) (waits bool) {
	u := t.unit
	switch {
	case u.unpaid.Len() == 0:
		if s.pay(t) {
			return false
		}
	case !isCharged(t.CDB.Opcode()) && !t.HeldBack():
		// One that is held back waits in line, or it would keep a buffer that an older one may need.
		return false
	}
	t.unpaid = true
	u.unpaid.Push(t)
	u.meters[operationOf(t.CDB.Opcode())].throttled.Add(1)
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
		for u.unpaid.Len() > 0 && !s.now.Before(u.retry) && s.pay(u.unpaid.Front()) {
			s.resume(u.unpaid.Pop())
			passed = true
		}
		u.throttling = u.unpaid.Len() > 0
		if u.throttling && (s.retry.IsZero() || u.retry.Before(s.retry)) {
			s.retry = u.retry
		}
	}
	s.limits.waiting = slices.DeleteFunc(s.limits.waiting, func(u *unit) bool { return !u.throttling })
	return passed
}

// resume moves on a task that has been paid for. One that is still running needs nothing.
func (s *session) resume(t *task) {
	t.unpaid = false
	switch {
	case t.stage == withheld:
		s.finish(t)
	case t.stage == throttled && t.need == 0:
		s.fetch(t)
	case t.stage == throttled:
		s.awaitBuffer(t)
	}
}

// withhold reports whether the answer to an unpaid task must wait. A failure or an abort never does.
func (s *session) withhold(t *task) bool {
	u := t.unit
	if t.Status == scsi.StatusGood && !t.Silent {
		t.enter(withheld)
		s.dropSpill(t)
		if mover, ok := s.mover.(iscsi.Recaller); ok {
			mover.Recall(t.slot())
		} else {
			s.returnData(t)
		}
		return true
	}
	if u.unpaid.Front() == t {
		u.flow.StopWaiting()
		u.retry = time.Time{}
	}
	t.unpaid = false
	u.unpaid.DeleteFunc(func(other *task) bool { return other == t })
	return false
}

// leaveLimits gives an ended session's share of every limit to others.
func (s *session) leaveLimits() {
	for _, u := range s.limits.waiting {
		u.liftLimits()
	}
	s.setRuleKey(ruleKey{})
}
