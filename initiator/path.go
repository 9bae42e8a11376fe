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
	// redialEvery is short, so that I/O resumes well within a second of the return of a target.
	redialEvery = 200 * time.Millisecond
	// probeTimeout is how long a silent portal gets before it is probed, and how long each probe waits.
	probeTimeout = 600 * time.Millisecond
	// inspectEvery paces the inspections of a path that is logged in but takes no I/O.
	inspectEvery = 500 * time.Millisecond
)

// path is one route to the disk: a URL and an ISID, with a session whenever it can have one. It has a
// goroutine, which logs in, inspects the disk, and posts the results to the queue's owner.
type path struct {
	dialer
	shared *shared
	rank   int // Its URL's place in the order of preference.
	lun    uint64

	unmapLists []byte      // An UNMAP parameter list for each slot.
	scratch    chan []byte // This has the buffer for [session.run] while nobody uses it.

	registered atomic.Pointer[registration] // The latest registration that the path has made.

	// Only the owner may use the remaining fields.
	session        *session
	state          PathState
	since          time.Time
	err            error // Why it does not work.
	tried          bool  // Whether its first attempt has ended.
	worked         bool  // Whether any session has led to the disk.
	reconnects     int
	unfenced       *unfencedSession // Nil unless the writes of a lost session may still land.
	lacksWriteSame bool             // Whether the target has refused WRITE SAME, which it had advertised.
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

// supervise is the path's goroutine. It logs in again whenever the path has no session, until ctx ends.
func (p *path) supervise(ctx context.Context) {
	first := p.dialer
	first.diagnose = true
	dial := first.dial
	for {
		began := time.Now()
		s, err := dial(ctx)
		if err == nil {
			p.serve(ctx, s)
		} else if !errors.Is(err, context.Canceled) {
			p.shared.mailbox.post(func(o *owner) { o.paths.setState(p, PathConnecting, err) })
		}
		dial = p.redial
		if p.url.Transport == ISER && errors.Is(err, ErrRefused) && !errors.Is(err, ErrTimeout) {
			// The target may be starting, so it gets no probe. tgt crashes if a connection request is withdrawn
			// while it pins its buffers.
			dial = p.dial
		}
		if !pause(ctx, redialEvery-time.Since(began)) {
			return
		}
	}
}

// redial is dial for a portal that may be unreachable. A connection that was begun while the network dropped
// packets is slow to notice its return, so redial probes the portal on other connections meanwhile. If a probe
// is answered and the login is not, redial gives up, and the caller dials afresh. A portal that is merely slow
// gets the whole login timeout.
func (p *path) redial(ctx context.Context) (*session, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	silence, heard := context.WithCancel(ctx)
	defer heard()
	p.shared.goroutines.Go(func() {
		for wait := probeTimeout; pause(silence, wait); {
			began := time.Now()
			// The first connection has a moment to catch up, since the portal may only have been slow.
			if p.probe(silence) && pause(silence, redialEvery/2) {
				giveUp()
			}
			wait = redialEvery - time.Since(began)
		}
	})
	d := p.dialer
	d.heard = heard
	return d.dial(ctx)
}

// pause sleeps for d or until ctx ends, and reports whether ctx is still live.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// probe reports whether the portal answers the start of a discovery login, which disturbs no session.
func (p *path) probe(ctx context.Context) (answered bool) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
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
	mailbox := &p.shared.mailbox
	s.path = p
	if !mailbox.post(func(o *owner) { o.paths.adopt(s) }) {
		s.close()
		return
	}
	var known *description
	for ctx.Err() == nil {
		found, covered, err := s.inspect(ctx, known)
		if err == nil {
			known = found
			// A standby path needs its registration in order to take over, but may refuse it while on standby.
			// So a failure counts only on a path that serves I/O.
			failure := s.registerIfMissed(ctx)
			if found.state.serves() {
				err = failure
			}
		}
		mailbox.post(func(o *owner) { o.paths.inspected(s, found, covered, err) })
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
