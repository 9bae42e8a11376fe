package target

import (
	"time"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/scsi"
)

// unit is a session's dealings with one disk. Its commands get their buffers in order, so one that
// waits for an older one never holds what that one needs.
type unit struct {
	reserved int
	waiting  fifo.Queue[*task]
	meters   *[operations]meter // Nil if there is no disk.
}

func (s *session) unitOf(address uint64) *unit {
	if s.lastUnit != nil && s.lastLUN == address {
		return s.lastUnit
	}
	seen, valid := scsi.DecodeLUN(address)
	number, exists := s.grant.number(seen)
	if !valid || !exists {
		return &s.noUnit
	}
	u := s.units[number]
	if u == nil {
		s.metersMu.Lock()
		u = &unit{meters: s.meters.of(meterKey{s.targetName, number, s.transport})}
		s.metersMu.Unlock()
		s.units[number] = u
	}
	s.lastLUN, s.lastUnit = address, u
	return u
}

// borrow gives a new task its buffer, or queues it for one and returns false.
func (s *session) borrow(t *task) bool {
	u := t.unit
	switch {
	case t.need == 0:
		return true
	case u.waiting.Len() > 0 || u.reserved+t.need > s.quota:
		t.enter(overQuota)
		u.waiting.Push(t)
		return false
	}
	t.reserve()
	if s.starved.Len() == 0 {
		if t.Data = s.account.Get(t.need); t.Data != nil {
			return true
		}
	}
	t.enter(starved)
	s.starved.Push(t)
	return false
}

func (t *task) reserve() {
	t.reserved = t.need
	t.unit.reserved += t.need
}

// promote lets in the tasks that a unit's quota now has room for.
func (s *session) promote(u *unit) {
	for u.waiting.Len() > 0 && u.reserved+u.waiting.Front().need <= s.quota {
		t := u.waiting.Pop()
		t.reserve()
		t.enter(starved)
		s.starved.Push(t)
	}
}

// feedStarved moves on the tasks that the arena now has buffers for, and reports whether there were any.
func (s *session) feedStarved() (fed bool) {
	for s.starved.Len() > 0 {
		t := s.starved.Front()
		if t.Data = s.account.Get(t.need); t.Data == nil {
			break
		}
		s.starved.Pop()
		copy(t.Data, t.spill)
		s.fetch(t)
		fed = true
	}
	return fed
}

// stopWaiting takes a task out of the queue that it is in, if any.
func (s *session) stopWaiting(t *task) {
	same := func(other *task) bool { return other == t }
	switch t.stage {
	case overQuota:
		t.unit.waiting.DeleteFunc(same)
	case starved:
		if s.starved.DeleteFunc(same); s.starved.Len() == 0 {
			s.account.StopWaiting()
		}
	default:
	}
}

// spillOver holds data for a task that has no buffer, unless the server holds too much already. The
// space stays with the slot until the session is idle, so steady traffic allocates nothing.
func (s *session) spillOver(t *task, data []byte) bool {
	if size := min(t.OfferedOut, s.params.FirstBurst); size > cap(t.spill) {
		extra := int64(size - cap(t.spill))
		if s.server.spilled.Add(extra) > maxSpill {
			s.server.spilled.Add(-extra)
			return false
		}
		t.spill = make([]byte, 0, size)
	}
	t.spill = append(t.spill, data...)
	return true
}

func (s *session) returnBuffer(t *task) {
	if t.Data != nil {
		s.account.Put(t.Data)
	}
	if cap(t.spill) > 0 && s.server.spilled.Load() > maxSpill/2 {
		s.dropSpill(t)
	}
	t.unit.reserved -= t.reserved
	t.Data, t.spill, t.reserved, t.arrived = nil, t.spill[:0], 0, time.Time{}
	s.promote(t.unit)
}

func (s *session) dropSpill(t *task) {
	s.server.spilled.Add(-int64(cap(t.spill)))
	t.spill = nil
}

// dropTasks frees every task, with its buffer. Neither a disk nor the datamover may have any.
func (s *session) dropTasks() {
	for _, t := range s.tasks {
		if t.Data != nil {
			s.account.Put(t.Data)
		}
		s.dropSpill(t)
	}
	s.tasks = nil
}
