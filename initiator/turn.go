package initiator

import (
	"time"

	"github.com/goiser/goiser/internal/reactor"
)

// queueHandler is a Queue as its loop sees it. It gets a turn for a new request, mail or a tick.
type queueHandler Queue

// Turn implements [reactor.Handler].
func (h *queueHandler) Turn(time.Time) reactor.Outcome {
	q := (*Queue)(h)
	q.now = q.clock.Now()
	progress := q.readMail()
	if q.now >= q.due {
		q.tick()
		progress = true
	}
	return q.endTurn(progress)
}

// Arm implements [reactor.Handler]. A queue has no descriptor.
func (*queueHandler) Arm() {}

// Rest implements [reactor.Handler].
func (*queueHandler) Rest() {}

// Turn implements [reactor.Handler] for a session that a queue has adopted.
func (s *session) Turn(time.Time) reactor.Outcome {
	q := s.path.queue
	q.now = q.clock.Now()
	progress, err := s.exchange()
	if err != nil {
		q.drop(s, err)
	} else if !progress {
		return reactor.Idle
	}
	return q.endTurn(true)
}

// Arm implements [reactor.Handler]. The turn that follows finds a failure.
func (s *session) Arm() {
	interest, err := s.mover.Arm()
	if err == nil {
		err = s.member.Watch(interest)
	}
	if s.failure == nil {
		s.failure = err
	}
}

// Rest implements [reactor.Handler].
func (*session) Rest() {}

// endTurn sends what the turn has made possible.
func (q *Queue) endTurn(progress bool) reactor.Outcome {
	q.dispatch()
	expecting := q.signalled || len(q.finished) > 0
	for _, p := range q.paths {
		s := p.session
		if s == nil {
			continue
		}
		expecting = expecting || s.inFlight > s.poke.tasks
		if !s.unflushed {
			continue
		}
		s.unflushed, progress = false, true
		s.member.Schedule() // It may now have to wait for room in its socket, or for a completion.
		released, err := s.flush()
		if err != nil {
			q.drop(s, err)
		}
		if released || err != nil {
			q.member.Schedule()
		}
	}
	switch {
	case !progress:
		return reactor.Idle
	case expecting:
		return reactor.Worked
	}
	return reactor.Served
}
