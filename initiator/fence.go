package initiator

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
)

// targetPort is the scope of an ISID: a login there ends any session with the same one.
type targetPort struct {
	name, tag string // The target's, and the portal group's.
}

// ghost stands for the writes that a lost session had in flight. They may still be in the network or
// the target, so no other I/O is sent until it is laid.
type ghost struct {
	since time.Duration
	port  targetPort
	// disk is nil if the session was an earlier process's. Of its port only the name is then known.
	disk *description

	fencing bool
	failed  time.Duration // When a fence last failed.
}

// reinstatedAt reports whether a login at the port ends the ghost's session.
func (g *ghost) reinstatedAt(port targetPort) bool {
	return g.port == port || g.disk == nil && g.port.name == port.name
}

// fenceGhosts lays the ghosts that it can, and reports whether any is left.
func (q *Queue) fenceGhosts() (haunted bool) {
	for _, p := range q.paths {
		switch g := p.ghost; {
		case g == nil:
			continue
		case g.fencing:
		case p.verified() && g.reinstatedAt(p.session.port), q.lockedOut(g):
			p.ghost = nil
		case q.now-g.since >= q.options.FenceAfter:
			p.ghost = nil
			p.log().Warn("could not end a lost session, so its writes are taken to have expired", zap.Duration("waited", q.options.FenceAfter))
		case (p.tried || q.opened) && q.now-g.failed >= redialEvery:
			if via := q.sibling(g); via != nil {
				q.fence(p, via)
			}
		}
		haunted = haunted || p.ghost != nil
	}
	return haunted
}

// lockedOut reports whether the target has since taken access away from the ghost's port group.
func (q *Queue) lockedOut(g *ghost) bool {
	return g.disk != nil && g.disk.alua && slices.ContainsFunc(q.paths, func(p *path) bool {
		return p.verified() && p.state.serves() && !p.session.inDoubt() &&
			p.session.disk.alua && !slices.Contains(p.session.disk.servingGroups, g.disk.group)
	})
}

// sibling returns a live session to the same target port as the ghost's, or nil.
func (q *Queue) sibling(g *ghost) *session {
	for _, p := range q.paths {
		s := p.session
		// Separate servers may share a name and a tag, but then number their ports apart.
		if p.verified() && !s.inDoubt() && g.reinstatedAt(s.port) && (g.disk == nil || g.disk.portNumbers == s.disk.portNumbers) {
			return s
		}
	}
	return nil
}

// fence logs in with a lost path's ISID through a live path's portal. The target answers only once
// the old session's commands have ended.
func (q *Queue) fence(p *path, via *session) {
	g := p.ghost
	g.fencing = true
	d := dialer{options: &q.options, url: via.path.url, isid: p.isid, depth: 1}
	ctx, cancel := context.WithCancel(q.background)
	q.helpers.Go(func() {
		select {
		case <-via.lost:
			cancel()
		case <-ctx.Done():
		}
	})
	q.helpers.Go(func() {
		defer cancel()
		s, err := d.dial(ctx)
		fenced := err == nil && s.port == via.port // A redirect may have led elsewhere.
		if err == nil {
			s.logOut(ctx)
		}
		q.post(func() {
			if g.fencing, g.failed = false, q.now; fenced {
				q.fenced(p)
			}
			q.reroute()
		})
	})
}

func (q *Queue) fenced(p *path) {
	p.ghost = nil
	q.count(&q.status.stats.Fences)
	p.log().Info("ended a lost session through another path")
	if p.session != nil {
		// The path came back meanwhile, and the fence may have ended that session too.
		q.drop(p.session, errLoggedOut)
	}
}
