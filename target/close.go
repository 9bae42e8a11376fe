package target

import (
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
)

// close ends a connection that no reactor serves any longer. It frees the transport at once, and each buffer as
// soon as its disk has finished with it, so a stalled disk keeps only its own buffers.
func (c *connection) close() {
	defer c.server.running.Done()
	if c.finalSlot != iscsi.NoSlot {
		c.cause = c.finalCause // The initiator may hang up first, which must not hide the real cause.
	}
	s := c.session
	if s != nil {
		s.nexus.Close()
	}
	err := c.mover.Close()
	if err != nil {
		c.log(zap.ErrorLevel, "a connection did not close cleanly, so its buffers will not be used again", zap.Error(err))
	}
	if s != nil {
		s.buffersExposed = err != nil
		s.endEarlyLoan()
		s.leaveLimits()
		s.dropUnstarted()
		s.awaitDisks(time.Now().Add(closeTimeout))
	}
	c.server.remove(c, c.cause)
	if s != nil {
		s.awaitDisks(time.Time{})
		s.closeAccounts()
	}
}

// dropUnstarted frees the tasks that no disk has, once the datamover is closed.
func (s *session) dropUnstarted() {
	for t := range s.eachTask {
		if t.withdrawable() {
			s.leaveBufferQueue(t)
			s.nexus.Withdraw(&t.Command)
		}
		if t.stage != running {
			s.dropTask(t)
		}
	}
	for _, u := range s.needingBuffers {
		u.setNeedsBuffer(false)
	}
}

// awaitDisks frees the running tasks as their disks finish them, until none is left or the deadline passes. With
// a zero deadline it waits for all.
func (s *session) awaitDisks(deadline time.Time) {
	for {
		done, _ := s.nexus.Collect()
		for _, c := range done {
			s.dropTask(s.tasks[c.Slot])
		}
		s.trimBuffers()
		s.nexus.Channel().SubmitAll()
		if !s.hasRunningTask() || !deadline.IsZero() && time.Now().After(deadline) {
			return
		}
		s.member.Await(deadline)
	}
}

func (s *session) hasRunningTask() bool {
	for t := range s.eachTask {
		if t.stage == running {
			return true
		}
	}
	return false
}

func (s *session) dropTask(t *task) {
	t.enter(idle)
	t.EndView()
	if s.buffersExposed && t.Data != nil {
		t.unit.account.Forfeit(t.Data)
		t.Data = nil
	}
	s.returnBuffer(t)
	s.dropSpill(t)
}
