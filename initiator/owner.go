package initiator

import (
	"time"

	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/reactor"
)

// owner is the part of a queue that only the owner's goroutine may use, so none of it has a lock. It keeps
// the time and the open or closed state for four parts, each of which has one job.
type owner struct {
	io       ioQueue  // This sends requests, and retries or finishes them.
	paths    pathSet  // This tracks the sessions, and selects those that carry I/O.
	fencer   fencer   // This makes sure that a lost session's writes cannot land late.
	takeover takeover // This asks a standby path to become active.

	options *Options
	shared  *shared
	driver  *driver
	member  *reactor.Member // The queue's own place in the driver's loop. Each session has another.

	clock            monotonic.Clock
	now              time.Duration // The clock is read once in each turn.
	nextHousekeeping time.Duration
	opened, closed   bool
}

// Turn implements [reactor.Handler]. The queue gets a turn for a new request, a message or housekeeping.
func (o *owner) Turn(time.Time) reactor.Outcome {
	o.now = o.clock.Now()
	progress := o.readMailbox()
	if o.now >= o.nextHousekeeping {
		o.housekeeping()
		progress = true
	}
	return o.endTurn(progress)
}

// Arm implements [reactor.Handler]. A queue has no descriptor to watch.
func (*owner) Arm() {}

// Rest implements [reactor.Handler].
func (*owner) Rest() {}

// readMailbox handles what other goroutines have sent, and reports whether there was anything.
func (o *owner) readMailbox() bool {
	messages := o.shared.mailbox.take()
	for _, m := range messages {
		if m.request != nil {
			o.io.submit(m.request)
		} else {
			m.run(o)
		}
	}
	clear(messages)
	return len(messages) > 0
}

// endTurn ends a turn of the queue or of one of its sessions. It hands the sessions the commands that
// they now have room for, and has each send all of its new PDUs at once.
func (o *owner) endTurn(progress bool) reactor.Outcome {
	o.io.dispatch()
	// Polling pays only if a response, or a caller's next request, is likely to come soon.
	expectsMore := o.driver.signalled || len(o.driver.finished) > 0
	for _, p := range o.paths.all {
		s := p.session
		if s == nil {
			continue
		}
		expectsMore = expectsMore || s.inFlight > s.idleCheck.tasks
		if !s.unflushed {
			continue
		}
		s.unflushed, progress = false, true
		s.member.Schedule() // It may now have to wait for room in its socket, or for a completion.
		released, err := s.flush()
		if err != nil {
			o.paths.drop(s, err)
		}
		if released || err != nil {
			o.member.Schedule()
		}
	}
	switch {
	case !progress:
		return reactor.Idle
	case expectsMore:
		return reactor.Worked
	}
	return reactor.Served
}
