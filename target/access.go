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

// recheckAccess makes the session look up its grant before its next request. The channel is closed
// once that grant is in force, unless the session ends instead. Any goroutine may call it.
func (s *session) recheckAccess() <-chan struct{} {
	f, followed := &s.accessUpdates, make(chan struct{})
	f.mu.Lock()
	f.waiting = append(f.waiting, followed)
	f.pending.Store(true)
	f.mu.Unlock()
	s.member.Wake()
	return followed
}

// take returns the channels to close after the look-up that is about to begin.
func (f *accessUpdates) take() (waiting []chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending.Store(false)
	waiting, f.waiting = f.waiting, nil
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
	for _, followed := range waiting {
		close(followed)
	}
	return nil
}

// awaitAccess returns once each session has applied its present access, or has ended. By then its commands to
// disks that it has lost are aborted, so fencing those volumes waits for them.
func awaitAccess(ctx context.Context, sessions []*session) error {
	for _, s := range sessions {
		select {
		case <-s.recheckAccess():
		case <-s.gone:
		case <-ctx.Done():
			return fmt.Errorf("a session of %s has yet to follow the change: %w", s.peer.name, context.Cause(ctx))
		}
	}
	return nil
}
