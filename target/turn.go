package target

import (
	"time"

	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/target/internal/ioq"
)

// A connection is the handler of its own member until it has a session with a target. It then leaves
// its private loop, and the session becomes the handler in a reactor.

// Turn implements [reactor.Handler] for a login or a discovery session. It may block.
func (c *connection) Turn(now time.Time) reactor.Outcome {
	worked, err := c.receive(now)
	if err == nil {
		worked, err = c.send(worked)
	}
	c.cause = err
	if err != nil || c.session != nil {
		c.member.Leave()
	}
	if worked {
		return reactor.Worked
	}
	return reactor.Idle
}

// Turn implements [reactor.Handler]. It takes a batch of requests, runs what is not expected to block,
// collects what has finished elsewhere, and sends all the replies at once.
func (s *session) Turn(now time.Time) reactor.Outcome {
	worked, err := s.receive(now)
	if err == nil {
		ran, relieved := s.member.Companion().(*ioq.Runner).Run(s.nexus.Channel())
		if relieved {
			return reactor.TakenOver
		}
		worked, err = s.send(s.advance() || ran || worked)
		s.endView()
		if int(s.shownInFlight.Load()) != s.inFlight {
			s.shownInFlight.Store(int32(s.inFlight))
		}
	}
	switch {
	case err != nil:
		s.cause = err
		s.member.Leave()
		go s.close()
		return reactor.Served
	case !worked:
		return reactor.Idle
	case s.resting || s.nexus.Channel().AwaitsWorkers():
		return reactor.Served
	}
	return reactor.Worked
}

// receive begins a turn, and reports whether anything has come.
func (c *connection) receive(now time.Time) (bool, error) {
	c.now = now
	err := c.heed()
	if err == nil && !now.Before(c.deadline) {
		err = c.chores()
	}
	if err != nil {
		return false, err
	}
	return c.mover.Poll()
}

// send ends a turn, and reports whether that has done anything.
func (c *connection) send(worked bool) (bool, error) {
	deadline := c.deadline
	if !c.retry.IsZero() && c.retry.Before(deadline) {
		deadline = c.retry
	}
	c.member.SetDeadline(deadline)
	released, err := c.mover.Flush()
	return worked || released, err
}

// Arm implements [reactor.Handler]. The turn that follows finds a failure.
func (c *connection) Arm() {
	interest, err := c.mover.Arm()
	if err == nil {
		err = c.member.Watch(interest)
	}
	if err != nil {
		c.end(err)
	}
}

// Rest implements [reactor.Handler].
func (c *connection) Rest() {
	if c.session != nil {
		c.session.trimBuffers()
	}
}
