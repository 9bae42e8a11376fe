package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
)

const (
	// Housekeeping runs checksPerTimeout times within the shortest timeout, at an interval within these bounds.
	checksPerTimeout        = 16
	minHousekeepingInterval = time.Millisecond
	maxHousekeepingInterval = 250 * time.Millisecond
	// drainTimeout is how long commands get to finish once the target has asked for a logout.
	drainTimeout = 3 * time.Second
)

// housekeepingWithin makes sure that housekeeping runs no later than d from now.
func (o *owner) housekeepingWithin(d time.Duration) {
	o.housekeepingAt(min(o.nextHousekeeping, o.now+d))
}

func (o *owner) housekeepingAt(due time.Duration) {
	o.nextHousekeeping = due
	o.member.SetDeadline(o.clock.Time(due))
}

// housekeeping does all that depends on time, so that no I/O needs a timer of its own.
func (o *owner) housekeeping() {
	shortest := min(o.options.PingInterval, o.options.CommandTimeout, o.options.FailAfter)
	interval := min(max(shortest/checksPerTimeout, minHousekeepingInterval), maxHousekeepingInterval)
	// All queues use the same multiples of the interval. Many idle ones then wake their thread, and the target that
	// they probe, once for all instead of once each.
	o.housekeepingAt(o.now.Truncate(interval) + interval)
	o.io.resumeDelayed()
	o.paths.dropFailed(func(s *session) error {
		// The owner may not have polled for a while. Read the responses that are waiting, so that none of them
		// counts as a timeout.
		progress, err := s.exchange()
		if err != nil {
			return err
		}
		if progress {
			s.member.Schedule()
		}
		if s.leaving {
			return s.leave(o.now)
		}
		return cmp.Or(s.checkSilence(o.now), s.checkCommands(o.now))
	})
	if len(o.paths.selected) == 0 {
		o.paths.reselect()
	}
}

// leave logs out once nothing is in flight.
func (s *session) leave(now time.Duration) error {
	o := s.owner
	if s.leavingSince == 0 {
		s.leavingSince = now
		o.paths.reselect()
	}
	if s.inFlight == 0 && !s.logout {
		s.requestLogout()
	}
	if now-s.leavingSince > drainTimeout {
		return errors.New("the target asked for a logout, and did not let it finish")
	}
	o.housekeepingWithin(minHousekeepingInterval)
	return nil
}

// checkSilence sends a NOP-Out to a target that has been silent, and fails if that gets no answer in time.
func (s *session) checkSilence(now time.Duration) error {
	interval := s.options.PingInterval
	switch {
	case s.heard:
		s.heard, s.lastHeard, s.pingSent = false, now, 0
	case s.pingSent == 0 && now-s.lastHeard >= interval:
		s.pingSent = now
		s.sendNOP(pingTag, iscsi.NoTag, 0)
	case s.pingSent != 0 && now-s.pingSent >= interval:
		return fmt.Errorf("no answer to a ping within %v; check the network and the target", interval)
	}
	return nil
}

// checkCommands aborts a command that has timed out, and sends the idle check of a session that has had no
// command for a while. It fails if the target has stopped making progress.
func (s *session) checkCommands(now time.Duration) error {
	o, timeout := s.owner, s.options.CommandTimeout
	for _, m := range s.managing {
		if now-m.sent >= timeout || m.result == nil && now-m.sent >= abortTimeout {
			return errors.New("the target did not answer an abort or a reset; see its log")
		}
	}
	for i := range s.commands {
		c := &s.commands[i]
		switch {
		case c.request == nil || now-c.sent < timeout:
		case c.answered && now-c.sent-timeout >= timeout+abortTimeout:
			return errors.New("the target answers commands but does not take their data")
		case !c.answered && !c.aborting && len(s.managing) == 0: // Targets take few immediate requests at once.
			o.shared.status.count(Stats{Timeouts: 1})
			s.manage(iscsi.AbortTask, c, nil)
		}
	}

	if s.windowOpen() || s.inFlight > 0 {
		s.windowClosedSince = 0
	} else {
		s.windowClosedSince = cmp.Or(s.windowClosedSince, now)
		if now-s.windowClosedSince >= timeout {
			return fmt.Errorf("the target has taken no command for %v; see its log", timeout)
		}
	}

	if s.used {
		s.used, s.lastUsed = false, now
	} else if now-s.lastUsed >= s.options.PingInterval && s.inFlight == 0 && s.idleCheck.tasks == 0 && s.path.state.serves() {
		o.io.submit(&s.idleCheck)
	}
	return nil
}
