package target

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// An initiator can get disks in two ways: through a target's access rules, and through the exports of the host
// that it belongs to. Each way has its own credentials. A session sees the disks of each way whose credentials
// its login has satisfied.

// grantsFor returns all grants under which a peer may log in to a target. The target may be nil.
func (s *Server) grantsFor(t *servedTarget, who peer) []*grant {
	return slices.Concat(s.exportsAt(t, who), t.grantsFor(who))
}

func (s *Server) exportsAt(t *servedTarget, who peer) []*grant {
	if t == nil || !t.Exports {
		return nil
	}
	return s.hostOf(who.name).grantsFor(who)
}

// admit returns what a peer that has authenticated sees of a target, or nil if it may not log in.
func (s *Server) admit(t *servedTarget, who peer) *grant {
	ruled, exported := t.admit(who), firstProved(s.exportsAt(t, who), who)
	switch {
	case exported == nil:
		return ruled
	case ruled == nil:
		return exported
	}
	both := &grant{Rule: ruled.Rule, index: ruled.index, entries: maps.Clone(ruled.entries), disks: maps.Clone(ruled.disks), readOnly: map[uint16]bool{}}
	maps.Copy(both.readOnly, ruled.readOnly)
	for number, d := range exported.entries {
		both.entries[number], both.disks[number] = d, d.Disk
		delete(both.readOnly, number) // An export hides the rule's disk of that number.
	}
	maps.Copy(both.readOnly, exported.readOnly)
	return both
}

// accessUpdates lets other goroutines tell a session that its access may have changed, and wait until the
// session has applied the change.
type accessUpdates struct {
	pending atomic.Bool
	mu      sync.Mutex
	waiting []chan struct{}
}

// accessCheck is one request that a session look up its grant again.
type accessCheck struct {
	initiator string
	applied   <-chan struct{} // Closed once that grant is in force.
	gone      <-chan struct{} // Closed if the session ends instead.
}

func (c accessCheck) done() bool {
	select {
	case <-c.applied:
	case <-c.gone:
	default:
		return false
	}
	return true
}

// recheckAccess makes the session look up its grant before its next request. Any goroutine may call it.
func (s *session) recheckAccess() accessCheck {
	u, applied := &s.accessUpdates, make(chan struct{})
	u.mu.Lock()
	u.waiting = append(u.waiting, applied)
	u.pending.Store(true)
	u.mu.Unlock()
	s.member.Wake()
	return accessCheck{initiator: s.peer.name, applied: applied, gone: s.gone}
}

// recheckSessionsOf calls recheckAccess on the sessions of some folded initiator names. It needs the server's
// lock.
func (s *Server) recheckSessionsOf(initiators []string) (checks []accessCheck) {
	named := make(map[string]bool, len(initiators))
	for _, initiator := range initiators {
		named[initiator] = true
	}
	for key, c := range s.sessions {
		if named[key.initiator] {
			checks = append(checks, c.session.recheckAccess())
		}
	}
	return checks
}

// take returns the channels to close after the look-up that is about to begin.
func (u *accessUpdates) take() (waiting []chan struct{}) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.pending.Store(false)
	waiting, u.waiting = u.waiting, nil
	return waiting
}

// applyAccessChanges applies the latest reload and the latest change to the initiator's host, if there were any.
func (c *connection) applyAccessChanges() error {
	s := c.session
	if c.server.catalog.Load() == c.catalog && (s == nil || !s.accessUpdates.pending.Load()) {
		return nil
	}
	var waiting []chan struct{}
	if s != nil {
		waiting = s.accessUpdates.take()
	}
	c.catalog = c.server.catalog.Load()
	switch {
	case c.catalog.serving(c.transport, c.local) == nil, s == nil && c.login == nil && !c.catalog.allowsDiscovery(c.peer):
		return errRevoked
	case s == nil:
		return nil
	}
	if err := s.applyGrant(c.server.admit(c.catalog.byName[c.key.target], c.peer)); err != nil {
		return err
	}
	for _, applied := range waiting {
		close(applied)
	}
	return nil
}

// awaitAccess returns once the session of each check has applied its access, or has ended. By then its commands
// to disks that it has lost are aborted, so fencing those volumes waits for them.
func awaitAccess(ctx context.Context, checks []accessCheck) error {
	for _, check := range checks {
		select {
		case <-check.applied:
		case <-check.gone:
		case <-ctx.Done():
			return fmt.Errorf("a session of %s has yet to follow the change: %w", check.initiator, context.Cause(ctx))
		}
	}
	return nil
}
