package initiator

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	// redialEvery keeps the pause after a target's return well under a second.
	redialEvery = 200 * time.Millisecond
	// knockTimeout is the wait for a sign of life from a portal that has been silent.
	knockTimeout = 600 * time.Millisecond
	// inspectEvery paces the inspections of a path that is logged in but takes no I/O.
	inspectEvery = 500 * time.Millisecond
)

// path is one way to the disk: a URL and an ISID, with a session whenever it can have one. Its
// supervisor makes the sessions and inspects them, and tells the queue's owner.
type path struct {
	dialer
	queue *Queue
	rank  int // Its URL's place in the order of preference.
	lun   uint64

	lists   []byte      // An UNMAP parameter list for each slot.
	scratch chan []byte // Holds the buffer for pinned commands while it is free.

	registered atomic.Pointer[registration] // The latest that it has made.

	// The rest is the owner's.
	session        *session
	state          PathState
	since          time.Time
	err            error // Why it does not work.
	tried          bool  // Whether its first attempt has ended.
	worked         bool  // Whether any session has led to the disk.
	reconnects     int
	ghost          *ghost
	lacksWriteSame bool
}

// verified reports whether the path has a session that is known to lead to the disk.
func (p *path) verified() bool {
	return p.session != nil && p.session.disk != nil && p.err == nil && !p.session.leaving
}

func (p *path) failure() error { return fmt.Errorf("%v: %w", p.url, p.err) }

func (p *path) log() *zap.Logger {
	return p.options.Logger.With(zap.Stringer("url", p.url), zap.String("isid", fmt.Sprintf("%x", p.isid)))
}

func (p *path) logFailure() { p.log().Warn("path failed", zap.String("error", p.err.Error())) }

func (p *path) supervise(ctx context.Context) {
	first := p.dialer
	first.diagnose = true
	for dial := first.dial; ; {
		began := time.Now()
		s, err := dial(ctx)
		if err == nil {
			p.serve(ctx, s)
		} else if !errors.Is(err, context.Canceled) {
			p.queue.post(func() { p.queue.setState(p, PathConnecting, err) })
		}
		if dial = p.redial; p.url.Transport == ISER && errors.Is(err, ErrRefused) && !errors.Is(err, ErrTimeout) {
			// A target that is starting gets no knock: tgt crashes if one is withdrawn while it pins its buffers.
			dial = p.dial
		}
		if !pause(ctx, redialEvery-time.Since(began)) {
			return
		}
	}
}

// redial is dial that gives up early on a connection made into a silent network, once a second one
// shows that the portal is back. A slow portal gets all of its time.
func (p *path) redial(ctx context.Context) (*session, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	silence, heard := context.WithCancel(ctx)
	defer heard()
	p.queue.helpers.Go(func() {
		for wait := knockTimeout; pause(silence, wait); {
			began := time.Now()
			// The first connection has a moment to catch up, since the portal may only have been slow.
			if p.knock(silence) && pause(silence, redialEvery/2) {
				giveUp()
			}
			wait = redialEvery - time.Since(began)
		}
	})
	d := p.dialer
	d.heard = heard
	return d.dial(ctx)
}

// pause sleeps, and reports whether ctx has outlasted that.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// knock reports whether the portal answers the start of a discovery login, which disturbs no session.
func (p *path) knock(ctx context.Context) (answered bool) {
	ctx, cancel := context.WithTimeout(ctx, knockTimeout)
	defer cancel()
	d := dialer{options: p.options, url: p.url.portal(), isid: NewISID(), depth: 1}
	d.heard = func() {
		answered = true
		cancel()
	}
	if s, err := d.dialPortal(ctx, d.url); err == nil {
		s.close()
	}
	return answered
}

// serve hands a session to the owner, and inspects it as needed until it is lost.
func (p *path) serve(ctx context.Context, s *session) {
	q := p.queue
	s.path = p
	if !q.post(func() { q.adopt(s) }) {
		s.close()
		return
	}
	var known *description
	for ctx.Err() == nil {
		found, doubts, err := s.inspect(ctx, known)
		if err == nil {
			known = found
			// A standby needs its registration to take over, but may not accept it before.
			if failure := s.catchUp(ctx); found.state.serves() {
				err = failure
			}
		}
		q.post(func() { q.inspected(s, found, doubts, err) })
		var again <-chan time.Time
		if err != nil || !found.state.serves() {
			again = time.After(inspectEvery)
		}
		select {
		case <-again:
		case <-s.recheck:
		case <-s.lost:
			return
		}
	}
}
