package target

import (
	"time"

	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/target/internal/ioq"
)

// One goroutine at a time serves a connection, in turns. During login and discovery the connection has a
// goroutine of its own, because login may block, and connection.Turn handles it. Once it has a session with a
// target it joins a shared reactor, and session.Turn takes over.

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
		ran, takenOver := s.member.Companion().(*ioq.Runner).Run(s.nexus.Channel())
		if takenOver {
			return reactor.TakenOver
		}
		worked, err = s.send(s.advance() || ran || worked)
		s.endView()
		if int(s.publishedInFlight.Load()) != s.inFlight {
			s.publishedInFlight.Store(int32(s.inFlight))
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
	err := c.checkForChanges()
	if err == nil && !now.Before(c.deadline) {
		err = c.housekeeping()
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

// Arm implements [reactor.Handler]. If it fails, the next turn reports the failure.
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

// advance is the part of a turn between taking requests and sending replies. It reports whether it
// did anything.
func (s *session) advance() (worked bool) {
	if s.buffers.Short() {
		s.trimBuffers()
	}
	if len(s.needingBuffers) > 0 {
		worked = s.lendToWaiting()
	}
	done, aborts := s.nexus.Collect()
	for _, c := range done {
		switch t := s.tasks[c.Slot]; {
		case t.stage == managementAwaitingDisks:
			t.stage = managementAwaitingTasks
		case t.Continues:
			s.movePiece(t)
		default:
			s.respond(t)
		}
	}
	if aborts {
		s.withdrawAborted()
	}
	if len(s.limits.waiting) > 0 {
		worked = s.passThrottled() || worked
	}
	if len(s.managementRequests) > 0 {
		worked = s.answerManagementRequests() || worked
	}
	s.nexus.Channel().Submit()
	s.latencySampled = false
	return worked || aborts || len(done) > 0
}
