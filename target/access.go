package target

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// A caller can get disks in two ways: by a target's rules, and as a host, by its exports. Each way has
// its own credentials. The session sees the disks of those ways that its login has satisfied.

// grantsFor returns all that a caller may log in to a target under. It accepts a nil target.
func (s *Server) grantsFor(t *servedTarget, who caller) []*grant {
	return slices.Concat(s.exportsAt(t, who), t.grantsFor(who))
}

func (s *Server) exportsAt(t *servedTarget, who caller) []*grant {
	if t == nil || !t.Exports {
		return nil
	}
	return s.hostOf(who.name).grantsFor(who)
}

// admit returns what a caller that has authenticated sees of a target, or nil if it may not log in.
func (s *Server) admit(t *servedTarget, who caller) *grant {
	ruled, exported := t.admit(who), firstProved(s.exportsAt(t, who), who)
	switch {
	case exported == nil:
		return ruled
	case ruled == nil:
		return exported
	}
	both := &grant{Rule: ruled.Rule, index: ruled.index, host: exported.host, entries: maps.Clone(ruled.entries), disks: maps.Clone(ruled.disks), readOnly: map[uint16]bool{}}
	maps.Copy(both.readOnly, ruled.readOnly)
	for number, d := range exported.entries {
		both.entries[number], both.disks[number], both.readOnly[number] = d, d.Disk, exported.readOnly[number]
	}
	return both
}

// follower tells a session that its access may have changed, and others when it has followed that.
type follower struct {
	stale   atomic.Bool
	mu      sync.Mutex
	waiting []chan struct{}
}

// recheckAccess makes the session look up its grant before its next request. The channel is closed
// once that grant is in force, unless the session ends instead. Any goroutine may call it.
func (s *session) recheckAccess() <-chan struct{} {
	f, followed := &s.follower, make(chan struct{})
	f.mu.Lock()
	f.waiting = append(f.waiting, followed)
	f.stale.Store(true)
	f.mu.Unlock()
	s.member.Wake()
	return followed
}

// take returns the channels to close after the look-up that is about to begin.
func (f *follower) take() (waiting []chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stale.Store(false)
	waiting, f.waiting = f.waiting, nil
	return waiting
}

// followAccess applies the latest reload and the latest change to the caller's host, if there were any.
func (c *connection) followAccess() error {
	s := c.session
	if c.server.catalog.Load() == c.catalog && (s == nil || !s.follower.stale.Load()) {
		return nil
	}
	var waiting []chan struct{}
	if s != nil {
		waiting = s.follower.take()
	}
	c.catalog = c.server.catalog.Load()
	switch {
	case c.catalog.serving(c.transport, c.local) == nil, s == nil && c.login == nil && !c.catalog.allowsDiscovery(c.caller):
		return errRevoked
	case s == nil:
		return nil
	}
	if err := s.regrant(c.server.admit(c.catalog.byName[c.key.target], c.caller)); err != nil {
		return err
	}
	for _, followed := range waiting {
		close(followed)
	}
	return nil
}

// awaitAccess returns once each session has the access that the server gives it now, or has ended. The
// commands that it has lost are then aborted, so that a fence of their volume waits for them.
func awaitAccess(ctx context.Context, sessions []*session) error {
	for _, s := range sessions {
		select {
		case <-s.recheckAccess():
		case <-s.gone:
		case <-ctx.Done():
			return fmt.Errorf("a session of %s has yet to follow the change: %w", s.caller.name, context.Cause(ctx))
		}
	}
	return nil
}
