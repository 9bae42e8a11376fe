package target

import (
	"slices"
	"time"

	"github.com/goiser/goiser/internal/arena"
)

// borrow gives a new task its buffer, or queues it for one and returns false.
func (s *session) borrow(t *task) bool {
	u := t.unit
	if t.bufferSize == 0 || s.takeEarlyLoan(t) || u.bufferQueue.Len() == 0 && s.lendTo(t) {
		return true
	}
	s.awaitBuffer(t)
	return false
}

// awaitBuffer queues a task for lendToWaiting.
func (s *session) awaitBuffer(t *task) {
	u := t.unit
	t.enter(awaitingBuffer)
	u.bufferQueue.Push(t)
	if !u.needsBuffer {
		u.setNeedsBuffer(true)
		s.needingBuffers = append(s.needingBuffers, u)
	}
}

func (u *unitState) setNeedsBuffer(needs bool) {
	switch {
	case u.needsBuffer == needs || u.storage == nil:
	case needs:
		u.storage.queue.CountBufferWaiters(1)
	default:
		u.storage.queue.CountBufferWaiters(-1)
	}
	u.needsBuffer = needs
}

// lendTo tries to give a task its buffer.
func (s *session) lendTo(t *task) bool {
	t.Data = s.lend(t.unit, t.bufferSize)
	return t.Data != nil
}

// lend returns a buffer, or nil if the task must wait. Even when the session is over its quota, each LUN may
// hold as much as the largest buffer, because the LUNs that hold the rest may be stalled.
func (s *session) lend(u *unitState, size int) []byte {
	if s.lent+size > 2*s.quota && u.account.Lent()+size > arena.MaxBuffer {
		u.account.StopWaiting()
		return nil
	}
	buffer := u.account.Get(size)
	s.lent += cap(buffer)
	return buffer
}

// lendToWaiting lends buffers to the tasks that wait for them, oldest first, and reports whether any got one.
func (s *session) lendToWaiting() (lent bool) {
	for _, u := range s.needingBuffers {
		for u.bufferQueue.Len() > 0 && s.lendTo(u.bufferQueue.Front()) {
			t := u.bufferQueue.Pop()
			copy(t.Data, t.spill)
			s.solicitData(t)
			lent = true
		}
		u.setNeedsBuffer(u.bufferQueue.Len() > 0)
	}
	s.needingBuffers = slices.DeleteFunc(s.needingBuffers, func(u *unitState) bool { return !u.needsBuffer })
	if lent && len(s.needingBuffers) > 1 { // Rotate the LUNs, so that each gets its share of the session's quota.
		first := s.needingBuffers[0]
		s.needingBuffers = append(slices.Delete(s.needingBuffers, 0, 1), first)
	}
	return lent
}

// leaveBufferQueue takes a task out of its LUN's queue, if it is there.
func (s *session) leaveBufferQueue(t *task) {
	if u := t.unit; t.stage == awaitingBuffer {
		u.bufferQueue.DeleteFunc(func(other *task) bool { return other == t })
		if u.bufferQueue.Len() == 0 {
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

func (s *session) giveBack(u *unitState, buffer []byte) {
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
