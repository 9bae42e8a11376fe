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

// recovery is the owner's view of the paths as a whole.
type recovery struct {
	opened, closed bool
	outage         time.Duration // Since when there has been no route, or zero.
	failure        error         // Set while I/O is to fail rather than wait.
	wanted         bool          // Whether something other than I/O waits for a route.
	takeover       takeover
}

// adopt takes over a session that has logged in. It gets no I/O before it has been inspected.
func (q *Queue) adopt(s *session) {
	if q.closed {
		s.close()
		return
	}
	poll := scsi.TestUnitReady()
	s.poke = Request{Op: OpCommand, Command: Command{CDB: poll[:]}, pinned: s}
	s.flights = make([]flight, maxSlots(q.options.Depth))
	s.lastHeard, s.lastUsed = q.now, q.now
	s.path.session = s
	q.loop.Add(s.member, s)
}

// inspected takes the outcome of an inspection that began after the given number of doubts.
func (q *Queue) inspected(s *session, found *description, doubts uint32, err error) {
	p := s.path
	if p.session != s {
		return
	}
	if err == nil && q.disk != nil && found.sized() {
		err = q.disk.checkShape(found, !q.opened)
	}
	if err != nil {
		q.setState(p, PathUnavailable, err)
		return
	}
	if s.disk == nil && p.worked {
		p.reconnects++
		q.count(&q.status.stats.Reconnects)
	}
	s.disk, s.resolved, p.worked = found, doubts, true
	if found.sized() && q.disk == nil {
		q.describe(found)
	}
	q.setState(p, found.state, nil)
}

// drop closes a session, and has its commands sent again once no write of its can land any more.
func (q *Queue) drop(s *session, cause error) {
	p := s.path
	if closedByPeer(cause) {
		cause = fmt.Errorf("the target closed the connection: %w", cause)
	}
	if !errors.Is(cause, errLoggedOut) {
		s.discardOutput()
	}
	s.close()
	q.failWaiting(func(t task) bool { return t.request.pinned == s }, errSessionLost)
	p.session = nil

	for i := range s.flights {
		f := &s.flights[i]
		switch {
		case f.request == nil:
		case f.answered:
			q.settle(s, f.task, f.err)
		case f.request.pinned != nil:
			q.end(f.task, errSessionLost)
		default:
			if f.request.mutates() {
				p.ghost = &ghost{since: q.now, port: s.port, disk: s.disk}
			}
			q.reissue(f.task, errSessionLost, cause)
		}
	}
	// Whatever took this path away may have changed the others' states.
	for _, other := range q.paths {
		if other.session != nil {
			other.session.doubt()
		}
	}
	q.setState(p, PathConnecting, cause)
}

func (q *Queue) setState(p *path, state PathState, err error) {
	changed, newError := state != p.state, err != nil && (p.err == nil || p.err.Error() != err.Error())
	if p.state, p.err, p.tried = state, err, true; changed {
		p.since = time.Now()
	}
	switch {
	case !q.opened || q.closed:
	case newError && (changed || isMistake(err)):
		p.logFailure()
	case changed && err == nil:
		p.log().Info("path is " + string(state))
	}
	q.reroute()
	q.publish()
}

// reroute picks the sessions that take I/O: those of the first URL among the best rated, and none
// while a lost session's writes may still land.
func (q *Queue) reroute() {
	q.route = q.route[:0]
	if q.closed {
		q.publish()
		return
	}
	if !q.fenceGhosts() {
		for _, p := range q.paths {
			if !p.verified() || !p.state.serves() {
				continue
			}
			if len(q.route) > 0 && p.state == PathActive && q.route[0].path.state != PathActive {
				q.route = q.route[:0]
			}
			if len(q.route) == 0 || p.rank == q.route[0].path.rank && p.state == q.route[0].path.state {
				q.route = append(q.route, p.session)
			}
		}
	}
	if len(q.route) > 0 {
		q.outage, q.failure, q.wanted = 0, nil, false
		if !q.route[0].inDoubt() {
			q.describe(q.route[0].disk)
		}
		return
	}
	q.outage = cmp.Or(q.outage, q.now)
	q.seekTakeover()
	q.failure = q.outageFailure()
}

// outageFailure returns what I/O fails with while there is no route, or nil if it is to wait.
func (q *Queue) outageFailure() error {
	mayReturn := func(p *path) bool {
		// A target that is starting may take logins before it has its disks.
		removed := errors.Is(p.err, ErrNoLUN) && p.session != nil && p.session.disk != nil
		return !removed && !errors.Is(p.err, ErrIdentityChanged)
	}
	switch {
	case !slices.ContainsFunc(q.paths, mayReturn):
		return q.lastFailure()
	case q.now-q.outage < q.options.FailAfter:
		return nil
	case q.failure == nil && q.opened:
		q.options.Logger.Error("no path works, so I/O now fails", zap.Duration("waited", q.options.FailAfter))
	}
	return fmt.Errorf("%w after %v with no working path: %w", ErrTimeout, q.options.FailAfter, q.lastFailure())
}

func (q *Queue) lastFailure() error {
	for _, p := range q.paths {
		if p.err != nil {
			return p.failure()
		}
	}
	return fmt.Errorf("%v is %s; see the target's log", q.paths[0].url, q.paths[0].state)
}
