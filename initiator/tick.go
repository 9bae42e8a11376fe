package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
)

const (
	minTick = time.Millisecond
	maxTick = 250 * time.Millisecond
	// ticksPerLimit is how finely the time limits are kept.
	ticksPerLimit = 16
	// drainTime is how long commands get to finish once the target has asked for a logout.
	drainTime = 3 * time.Second
)

// soon brings the next tick forward.
func (q *Queue) soon(in time.Duration) { q.tickAt(min(q.due, q.now+in)) }

func (q *Queue) tickAt(due time.Duration) {
	q.due = due
	q.member.SetDeadline(q.clock.Time(due))
}

// tick does all that depends on time, so that no I/O needs a timer of its own.
func (q *Queue) tick() {
	o := &q.options
	q.tickAt(q.now + min(max(min(o.PingInterval, o.CommandTimeout, o.FailAfter)/ticksPerLimit, minTick), maxTick))
	q.resumeDelayed()
	q.dropFailed(func(s *session) error {
		// The owner may have been away while the answers waited, so they are read before any is missed.
		progress, err := s.exchange()
		if err != nil {
			return err
		}
		if progress {
			s.member.Schedule()
		}
		if s.leaving {
			return s.leave(q.now)
		}
		return cmp.Or(s.checkSilence(q.now), s.checkCommands(q.now))
	})
	if len(q.route) == 0 {
		q.reroute()
	}
}

// leave logs out once nothing is in flight.
func (s *session) leave(now time.Duration) error {
	q := s.path.queue
	if s.left == 0 {
		s.left = now
		q.reroute()
	}
	if s.inFlight == 0 && !s.logout {
		s.requestLogout()
	}
	if now-s.left > drainTime {
		return errors.New("the target asked for a logout, and did not let it finish")
	}
	q.soon(minTick)
	return nil
}

func (s *session) checkSilence(now time.Duration) error {
	interval := s.options.PingInterval
	switch {
	case s.heard:
		s.heard, s.lastHeard, s.pinged = false, now, 0
	case s.pinged == 0 && now-s.lastHeard >= interval:
		s.pinged = now
		s.sendNOP(pingTag, iscsi.NoTag, 0)
	case s.pinged != 0 && now-s.pinged >= interval:
		return fmt.Errorf("no answer to a ping within %v; check the network and the target", interval)
	}
	return nil
}

func (s *session) checkCommands(now time.Duration) error {
	q, timeout := s.path.queue, s.options.CommandTimeout
	for _, m := range s.managing {
		if now-m.sent >= timeout || m.result == nil && now-m.sent >= maxAbortTime {
			return errors.New("the target did not answer an abort or a reset; see its log")
		}
	}
	for i := range s.flights {
		f := &s.flights[i]
		switch {
		case f.request == nil || now-f.sent < timeout:
		case f.answered && now-f.sent-timeout >= timeout+maxAbortTime:
			return errors.New("the target answers commands but does not take their data")
		case !f.answered && !f.aborting && len(s.managing) == 0: // Targets take few immediate requests at once.
			q.count(&q.status.stats.Timeouts)
			s.manage(iscsi.AbortTask, f, nil)
		}
	}

	if s.windowOpen() || s.inFlight > 0 {
		s.shut = 0
	} else if s.shut = cmp.Or(s.shut, now); now-s.shut >= timeout {
		return fmt.Errorf("the target has taken no command for %v; see its log", timeout)
	}

	if s.used {
		s.used, s.lastUsed = false, now
	} else if now-s.lastUsed >= s.options.PingInterval && s.inFlight == 0 && s.poke.tasks == 0 && s.path.state.serves() {
		q.Submit(&s.poke)
	}
	return nil
}
