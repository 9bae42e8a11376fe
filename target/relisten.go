package target

import (
	"slices"
	"time"

	"go.uber.org/zap"
)

// relistenInterval is the time between attempts to open the portals that have a fault.
const relistenInterval = time.Second

// retryPortals runs until no portal has a fault. Only Start can leave one with a new fault.
func (s *Server) retryPortals() {
	for slices.ContainsFunc(s.catalog.Load().configured, func(p *portal) bool { return p.fault != nil }) {
		select {
		case <-s.changeable.Done():
			return
		case <-time.After(relistenInterval):
			s.relisten()
		}
	}
}

// relisten replaces the catalog with one that differs only in its portals, if any of them has changed.
func (s *Server) relisten() {
	old := s.catalog.Load()
	portals := make([]*portal, len(old.configured))
	for i, was := range old.configured {
		portals[i] = new(*was)
		if !was.addr.IsValid() { // A slow name server must not hold up a reload, so this comes before the lock.
			if err := portals[i].resolve(s.changeable); err != nil {
				portals[i].fault = err
			}
		}
	}
	select {
	case s.changing <- struct{}{}:
		defer func() { <-s.changing }()
	case <-s.changeable.Done():
		return
	}
	if s.catalog.Load() != old || s.changeable.Err() != nil {
		return
	}
	changed, ipv4 := false, ipv4Ports(portals)
	for i, p := range portals {
		was := old.configured[i]
		if was.fault == nil || !p.addr.IsValid() {
			continue
		}
		s.listen(p, ipv4)
		if p.fault == nil {
			s.log.Info("a portal has come right, and listens now", zap.Stringer("portal", p.addr))
		}
		changed = changed || p.fault == nil || p.addr != was.addr || p.tcp != was.tcp || p.fault.Error() != was.fault.Error()
	}
	if !changed {
		return
	}
	next := *old
	next.portalSet = newPortalSet(portals)
	s.registerBuffers()
	s.mu.Lock()
	s.catalog.Store(&next)
	s.mu.Unlock()
	for _, l := range next.listeners() {
		s.startAccepting(l)
	}
}
