package initiator

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
)

// fencer keeps an old write from landing on top of a newer one. When a session is lost, the writes that it
// had in flight may still be in the network or in the target. So the queue sends no I/O until that session
// has been fenced, in one of these ways:
//
//   - Its path logs in again with the same ISID. That is session reinstatement (RFC 7143), and the target
//     ends the old session's commands before it answers the login.
//   - The fencer logs in with that ISID through another portal of the same portal group, which does the same.
//   - The target reports that the session's ALUA port group no longer serves I/O.
//   - [Options.FenceAfter] passes, and the writes are assumed to have expired.
//
// Only the owner uses a fencer. Each path keeps its own unfenced session, if it has one.
type fencer struct{ owner *owner }

// targetPort is a SCSI target port, which in iSCSI is a target's name and a portal group tag. A login there
// ends any session of the same initiator with the same ISID.
type targetPort struct {
	name, tag string
}

// unfencedSession is a lost session whose writes may still land.
type unfencedSession struct {
	since time.Duration
	port  targetPort
	// disk is nil if the session belonged to an earlier process. The tag of its port is then unknown.
	disk *description

	fencing     bool          // Whether a login to fence it is under way.
	lastAttempt time.Duration // When the last such login ended.
}

// reinstatedAt reports whether a login at the port, with the session's ISID, ends the session.
func (u *unfencedSession) reinstatedAt(port targetPort) bool {
	return u.port == port || u.disk == nil && u.port.name == port.name
}

// advance forgets the sessions that have been fenced, and starts to fence the others where it can. It
// reports whether any is still unfenced.
func (f *fencer) advance() (awaitingFence bool) {
	o := f.owner
	for _, p := range o.paths.all {
		switch u := p.unfenced; {
		case u == nil:
			continue
		case u.fencing:
		case p.verified() && u.reinstatedAt(p.session.port), f.groupLostAccess(u):
			p.unfenced = nil
		case o.now-u.since >= o.options.FenceAfter:
			p.unfenced = nil
			p.log().Warn("could not end a lost session, so its writes are taken to have expired", zap.Duration("waited", o.options.FenceAfter))
		case (p.tried || o.opened) && o.now-u.lastAttempt >= redialEvery:
			if via := f.sessionAtSamePort(u); via != nil {
				f.fence(p, via)
			}
		}
		awaitingFence = awaitingFence || p.unfenced != nil
	}
	return awaitingFence
}

// groupLostAccess reports whether a working path has found that the lost session's ALUA port group no longer
// serves I/O.
func (f *fencer) groupLostAccess(u *unfencedSession) bool {
	return u.disk != nil && u.disk.alua && slices.ContainsFunc(f.owner.paths.all, func(p *path) bool {
		return p.verified() && p.state.serves() && !p.session.awaitsInspection() &&
			p.session.disk.alua && !slices.Contains(p.session.disk.servingGroups, u.disk.group)
	})
}

// sessionAtSamePort returns a live session to the target port of the lost session, or nil.
func (f *fencer) sessionAtSamePort(u *unfencedSession) *session {
	for _, p := range f.owner.paths.all {
		s := p.session
		// Two servers may have the same target name and tag. Their relative port or port group then differs.
		if p.verified() && !s.awaitsInspection() && u.reinstatedAt(s.port) && (u.disk == nil || u.disk.portNumbers == s.disk.portNumbers) {
			return s
		}
	}
	return nil
}

// fence logs in with the ISID of p through the portal of the live session via, and logs out again. The
// target answers that login only once the lost session's commands have ended.
func (f *fencer) fence(p *path, via *session) {
	u, shared := p.unfenced, f.owner.shared
	u.fencing = true
	d := dialer{options: f.owner.options, url: via.path.url, isid: p.isid, depth: 1}
	ctx, cancel := context.WithCancel(shared.background)
	shared.goroutines.Go(func() {
		select {
		case <-via.lost:
			cancel()
		case <-ctx.Done():
		}
	})
	shared.goroutines.Go(func() {
		defer cancel()
		s, err := d.dial(ctx)
		fenced := err == nil && s.port == via.port // A redirect may have led to another target port.
		if err == nil {
			s.logOut(ctx)
		}
		shared.mailbox.post(func(o *owner) {
			u.fencing, u.lastAttempt = false, o.now
			if fenced {
				o.fencer.fenced(p)
			}
			o.paths.reselect()
		})
	})
}

// fenced records that a login through another path has ended the lost session of p.
func (f *fencer) fenced(p *path) {
	p.unfenced = nil
	f.owner.shared.status.count(Stats{Fences: 1})
	p.log().Info("ended a lost session through another path")
	if p.session != nil {
		// The path came back meanwhile, and the fence may have ended its new session too.
		f.owner.paths.drop(p.session, errLoggedOut)
	}
}
