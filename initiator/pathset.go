package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/scsi"
)

// pathSet tracks a queue's paths, and selects the sessions that carry I/O. Only the owner uses it. The
// goroutine of each path (path.go) reports to it through the mailbox.
type pathSet struct {
	owner *owner
	all   []*path // These are in the order of their URLs.

	selected []*session   // These sessions carry I/O. There are none during an outage.
	disk     *description // This is nil until a path has described the disk.

	outageStart time.Duration // When the outage began, or zero if there is none.
	failure     error         // While this is set, I/O fails with it and does not wait.
	callerWaits bool          // Whether a reservation or a reset waits for the outage to end.
}

// adopt takes over a session that has logged in. It gets no I/O before it has been inspected.
func (ps *pathSet) adopt(s *session) {
	o := ps.owner
	if o.closed {
		s.close()
		return
	}
	cdb := scsi.TestUnitReady()
	s.owner = o
	s.idleCheck = Request{Op: OpCommand, Command: Command{CDB: cdb[:]}, session: s}
	s.commands = make([]sentCommand, maxSlots(o.options.Depth))
	s.lastHeard, s.lastUsed = o.now, o.now
	s.path.session = s
	o.driver.loop.Add(s.member, s)
}

// inspected takes the outcome of an inspection. When that began, the session's count of requests for an
// inspection stood at covered.
func (ps *pathSet) inspected(s *session, found *description, covered uint32, err error) {
	p := s.path
	if p.session != s {
		return
	}
	if err == nil && ps.disk != nil && found.sized() {
		err = ps.disk.checkGeometry(found, !ps.owner.opened)
	}
	if err != nil {
		ps.setState(p, PathUnavailable, err)
		return
	}
	if s.disk == nil && p.worked {
		p.reconnects++
		ps.owner.shared.status.count(Stats{Reconnects: 1})
	}
	s.disk, s.inspectionsCovered, p.worked = found, covered, true
	if found.sized() && ps.disk == nil {
		ps.setDisk(found)
	}
	ps.setState(p, found.state, nil)
}

func (ps *pathSet) setDisk(d *description) {
	ps.disk = d
	ps.owner.shared.status.info.Store(&d.Info)
}

// dropFailed runs a check on every session, and drops those on which it fails.
func (ps *pathSet) dropFailed(check func(*session) error) {
	for _, p := range ps.all {
		if s := p.session; s != nil {
			if err := check(s); err != nil {
				ps.drop(s, err)
			}
		}
	}
}

// drop closes a session, and queues its commands to be sent again. If any was a write, the session counts
// as unfenced, and no I/O is sent until the fencer has dealt with it.
func (ps *pathSet) drop(s *session, cause error) {
	p, io := s.path, &ps.owner.io
	if closedByPeer(cause) {
		cause = fmt.Errorf("the target closed the connection: %w", cause)
	}
	if !errors.Is(cause, errLoggedOut) {
		s.discardOutput()
	}
	s.close()
	io.failWaiting(func(t task) bool { return t.request.session == s }, errSessionLost)
	p.session = nil

	for i := range s.commands {
		c := &s.commands[i]
		switch {
		case c.request == nil:
		case c.answered:
			io.settle(s, c.task, c.err)
		case c.request.session != nil:
			io.end(c.task, errSessionLost)
		default:
			if c.request.mutates() {
				p.unfenced = &unfencedSession{since: ps.owner.now, port: s.port, disk: s.disk}
			}
			io.retryIfRepeatable(c.task, errSessionLost, cause)
		}
	}
	// Whatever took this path away may have changed the others' states.
	for _, other := range ps.all {
		if other.session != nil {
			other.session.requestInspection()
		}
	}
	ps.setState(p, PathConnecting, cause)
}

// setState records and logs what has become of a path, and selects the sessions again.
func (ps *pathSet) setState(p *path, state PathState, err error) {
	changed := state != p.state
	newError := err != nil && (p.err == nil || p.err.Error() != err.Error())
	p.state, p.err, p.tried = state, err, true
	if changed {
		p.since = time.Now()
	}
	switch {
	case !ps.owner.opened || ps.owner.closed:
	case newError && (changed || isPermanent(err)):
		p.logFailure()
	case changed && err == nil:
		p.log().Info("path is " + string(state))
	}
	ps.reselect()
	ps.publish()
}

// reselect selects the sessions that carry I/O, or none while a lost session is unfenced. If there are
// none, it decides whether I/O waits or fails.
func (ps *pathSet) reselect() {
	o := ps.owner
	ps.selected = ps.selected[:0]
	if o.closed {
		ps.publish()
		return
	}
	if awaitingFence := o.fencer.advance(); !awaitingFence {
		ps.selectBest()
	}
	if len(ps.selected) == 0 {
		ps.outageStart = cmp.Or(ps.outageStart, o.now)
		o.takeover.startIfNeeded()
		ps.failure = ps.outageFailure()
		return
	}
	ps.outageStart, ps.failure, ps.callerWaits = 0, nil, false
	if first := ps.selected[0]; !first.awaitsInspection() {
		ps.setDisk(first.disk)
	}
}

// selectBest selects the sessions of the first URL that has an active path or, if none has, of the first
// that has a non-optimized one.
func (ps *pathSet) selectBest() {
	for _, p := range ps.all {
		if !p.verified() || !p.state.serves() {
			continue
		}
		if len(ps.selected) > 0 && p.state == PathActive && ps.selected[0].path.state != PathActive {
			ps.selected = ps.selected[:0]
		}
		if len(ps.selected) == 0 || p.rank == ps.selected[0].path.rank && p.state == ps.selected[0].path.state {
			ps.selected = append(ps.selected, p.session)
		}
	}
}

// leastBusy returns the selected session with the fewest commands in flight among those that may send
// one now, or nil.
func (ps *pathSet) leastBusy() (best *session) {
	for _, s := range ps.selected {
		if (best == nil || s.inFlight < best.inFlight) && s.windowOpen() && !s.awaitsInspection() && !s.resetting() {
			best = s
		}
	}
	return best
}

// requestSessions returns the selected sessions, followed by the others that are known to lead to the disk.
// During an outage it returns nil and notes that a caller waits, which is a reason for a takeover.
func (ps *pathSet) requestSessions() []*session {
	if len(ps.selected) == 0 {
		ps.callerWaits = true
		return nil
	}
	sessions := slices.Clone(ps.selected)
	for _, p := range ps.all {
		if p.verified() && !slices.Contains(sessions, p.session) {
			sessions = append(sessions, p.session)
		}
	}
	return sessions
}

// allTried reports whether every path has finished its first attempt to reach the disk.
func (ps *pathSet) allTried() bool {
	return !slices.ContainsFunc(ps.all, func(p *path) bool { return !p.tried })
}

// outageFailure returns the error that I/O fails with during an outage, or nil if I/O is to wait.
func (ps *pathSet) outageFailure() error {
	o := ps.owner
	mayReturn := func(p *path) bool {
		// A target that is starting may take logins before it has its disks. So a LUN counts as removed only
		// if this same session has seen it.
		removed := errors.Is(p.err, ErrNoLUN) && p.session != nil && p.session.disk != nil
		return !removed && !errors.Is(p.err, ErrIdentityChanged)
	}
	switch {
	case !slices.ContainsFunc(ps.all, mayReturn):
		return ps.firstFailure()
	case o.now-ps.outageStart < o.options.FailAfter:
		return nil
	case ps.failure == nil && o.opened:
		o.options.Logger.Error("no path works, so I/O now fails", zap.Duration("waited", o.options.FailAfter))
	}
	return fmt.Errorf("%w after %v with no working path: %w", ErrTimeout, o.options.FailAfter, ps.firstFailure())
}

// firstFailure returns the error of the first path that has one, or else the state of the first path.
func (ps *pathSet) firstFailure() error {
	for _, p := range ps.all {
		if p.err != nil {
			return p.failure()
		}
	}
	return fmt.Errorf("%v is %s; see the target's log", ps.all[0].url, ps.all[0].state)
}

// publish shows the paths' states to other goroutines.
func (ps *pathSet) publish() {
	statuses := make([]PathStatus, len(ps.all))
	for i, p := range ps.all {
		statuses[i] = PathStatus{
			URL: p.url.String(), Transport: p.url.Transport, ISID: fmt.Sprintf("%x", p.isid),
			State: p.state, Since: p.since, Reconnects: p.reconnects,
		}
		if ps.owner.closed {
			statuses[i].State = PathClosed
		} else if p.err != nil {
			statuses[i].Error = p.err.Error()
		}
	}
	ps.owner.shared.status.setPaths(statuses)
}
