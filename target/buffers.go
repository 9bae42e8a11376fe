package target

import (
	"maps"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/throttle"
)

// noNumber stands for a disk that has no LUN in the configuration.
const noNumber = -1

// unit is a session's dealings with one LUN and its volume. Its commands get their buffers in order,
// so one that waits for an older one never holds what that one needs. The arena bounds what all
// accounts of a volume hold, so a disk that stalls cannot take the buffers of the others.
type unit struct {
	key              diskKey
	storage          *storage
	account          *arena.Account
	waiting          fifo.Queue[*task]
	starved, caching bool               // Whether it is in the session's list of that name.
	meters           *[operations]meter // Nil if there is no disk.
	stopCounting     func()             // Stops crediting the meters to the disk's log pages.

	flow       throttle.Flow
	unpaid     fifo.Queue[*task] // The tasks that its limits have yet to allow, oldest first.
	retry      time.Time         // When the first of those next asks to pass.
	throttling bool              // Whether it is in the session's list of units with such tasks.
}

func (s *session) unitOf(address uint64) *unit {
	if s.lastUnit != nil && s.lastLUN == address {
		return s.lastUnit
	}
	seen, valid := scsi.DecodeLUN(address)
	d := s.grant.entries[seen]
	if !valid || d == nil {
		return &s.noUnit
	}
	key := s.grant.keyOf(seen)
	u := s.units[key]
	if u == nil {
		u = s.newUnit(key, d)
		s.units[key] = u
	}
	s.lastLUN, s.lastUnit = address, u
	return u
}

func (s *session) newUnit(key diskKey, d *disk) *unit {
	u := &unit{key: key, storage: d.storage}
	var owner arena.Owner
	owner.Disk, owner.Domain = u.storage.queue.IDs()
	u.account = s.buffers.Open(owner, s.quota, s.member.Wake)
	s.metersMu.Lock()
	u.meters = s.meters.of(meterKey{s.targetName, key, s.transport})
	s.metersMu.Unlock()
	u.stopCounting = d.CountTraffic(trafficOf(u.meters))
	s.limit(u, d)
	return u
}

// retireUnits follows a new grant. A LUN that has a new volume starts a new unit, so that it is not
// charged for what the old one still holds.
func (s *session) retireUnits() {
	if len(s.units)+len(s.former) == 0 {
		return
	}
	disks := make(map[diskKey]*disk, len(s.units))
	for seen, d := range s.grant.entries {
		if key := s.grant.keyOf(seen); s.units[key] != nil {
			disks[key] = d
		}
	}
	for key, u := range s.units {
		u.stopCounting() // The same volume may now be another logical unit.
		if d := disks[key]; d == nil || d.storage != u.storage {
			delete(s.units, key)
			s.former = append(s.former, u)
			u.liftLimits()
		} else {
			u.stopCounting = d.CountTraffic(trafficOf(u.meters))
			s.limit(u, d)
		}
	}
	s.former = slices.DeleteFunc(s.former, func(u *unit) bool {
		unused := u.account.Lent() == 0 && u.waiting.Len()+u.unpaid.Len() == 0
		if unused {
			u.account.Close()
		}
		return unused
	})
}

// borrow gives a new task its buffer, or queues it for one and returns false.
func (s *session) borrow(t *task) bool {
	u := t.unit
	if t.need == 0 || s.takeEarlyLoan(t) || u.waiting.Len() == 0 && s.lendTo(t) {
		return true
	}
	s.awaitBuffer(t)
	return false
}

// awaitBuffer queues a task for feedStarved.
func (s *session) awaitBuffer(t *task) {
	u := t.unit
	t.enter(starved)
	u.waiting.Push(t)
	if !u.starved {
		u.setStarved(true)
		s.starved = append(s.starved, u)
	}
}

func (u *unit) setStarved(starved bool) {
	switch {
	case u.starved == starved || u.storage == nil:
	case starved:
		u.storage.queue.CountStarved(1)
	default:
		u.storage.queue.CountStarved(-1)
	}
	u.starved = starved
}

// lendTo tries to give a task its buffer.
func (s *session) lendTo(t *task) bool {
	t.Data = s.lend(t.unit, t.need)
	return t.Data != nil
}

// lend returns a buffer, or nil. A unit may hold the largest buffer whatever the session's other units
// hold, since those may be stalled.
func (s *session) lend(u *unit, size int) []byte {
	if s.lent+size > 2*s.quota && u.account.Lent()+size > arena.MaxBuffer {
		u.account.StopWaiting()
		return nil
	}
	buffer := u.account.Get(size)
	s.lent += cap(buffer)
	return buffer
}

// feedStarved moves on the tasks that there now are buffers for, and reports whether there were any.
func (s *session) feedStarved() (fed bool) {
	for _, u := range s.starved {
		for u.waiting.Len() > 0 && s.lendTo(u.waiting.Front()) {
			t := u.waiting.Pop()
			copy(t.Data, t.spill)
			s.fetch(t)
			fed = true
		}
		u.setStarved(u.waiting.Len() > 0)
	}
	s.starved = slices.DeleteFunc(s.starved, func(u *unit) bool { return !u.starved })
	if fed && len(s.starved) > 1 { // Units take turns at the session's quota.
		first := s.starved[0]
		s.starved = append(slices.Delete(s.starved, 0, 1), first)
	}
	return fed
}

// stopWaiting takes a task out of its unit's queue, if it is there.
func (s *session) stopWaiting(t *task) {
	if u := t.unit; t.stage == starved {
		u.waiting.DeleteFunc(func(other *task) bool { return other == t })
		if u.waiting.Len() == 0 {
			u.account.StopWaiting()
		}
	}
}

// trimBuffers gives back the buffers that are kept for reuse.
func (s *session) trimBuffers() {
	for _, u := range s.caching {
		u.caching = false
		u.account.Trim()
	}
	s.caching = s.caching[:0]
}

// spillOver holds data for a task that has no buffer, unless the server holds too much already. The
// space stays with the slot until the session is idle, so steady traffic allocates nothing.
func (s *session) spillOver(t *task, data []byte) bool {
	if !s.reserveSpill(t, maxSpill) {
		return false
	}
	t.spill = append(t.spill, data...)
	return true
}

// reserveSpill makes room for all that a task may get unasked, unless the server would then hold more than bound.
func (s *session) reserveSpill(t *task, bound int64) bool {
	if size := min(t.OfferedOut, s.params.FirstBurst); size > cap(t.spill) {
		extra := int64(size - cap(t.spill))
		if s.server.spilled.Add(extra) > bound {
			s.server.spilled.Add(-extra)
			return false
		}
		t.spill = make([]byte, 0, size)
	}
	return true
}

func (s *session) giveBack(u *unit, buffer []byte) {
	s.lent -= cap(buffer)
	u.account.Put(buffer)
	if !u.caching {
		u.caching, s.caching = true, append(s.caching, u)
	}
}

func (s *session) returnData(t *task) {
	if t.Data != nil {
		s.giveBack(t.unit, t.Data)
		t.Data = nil
	}
}

func (s *session) returnBuffer(t *task) {
	s.returnData(t)
	if cap(t.spill) > 0 && s.server.spilled.Load() > t.unit.keptSpill() {
		s.dropSpill(t)
	}
	t.spill, t.arrived = t.spill[:0], time.Time{}
}

// keptSpill returns how much the server may hold for the unit's tasks to keep their space.
func (u *unit) keptSpill() int64 {
	if u.flow.Limited() {
		return maxThrottledSpill
	}
	return keptSpill
}

func (s *session) dropSpill(t *task) {
	s.server.spilled.Add(-int64(cap(t.spill)))
	t.spill = nil
}

// dropTasks frees the tasks of a session that has none in flight.
func (s *session) dropTasks() {
	for _, t := range s.tasks {
		s.dropSpill(t)
	}
	s.tasks = nil
}

// closeAccounts is the last step of a session, once every buffer is back.
func (s *session) closeAccounts() {
	for _, u := range s.units {
		u.stopCounting()
	}
	for _, u := range slices.AppendSeq(append(s.former, &s.noUnit), maps.Values(s.units)) {
		u.account.Close()
	}
}
