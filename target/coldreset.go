package target

// finishColdReset ends the other sessions that this session's cold reset concerns. The standard ends all of the
// target's, and so it is for an initiator that a rule admits. But all hosts of the API share one target, so a host
// that has only exports ends only the sessions that share a disk with it.
func (s *session) finishColdReset() {
	if len(s.grant.readOnly) > 0 {
		return // A read-only initiator must not end the writers' sessions.
	}
	byRule := s.catalog.byName[s.key.target].admit(s.peer) != nil
	disks := map[string]bool{}
	for _, d := range s.grant.entries {
		disks[d.config.Name] = true
	}
	s.server.endEach(errColdReset, func(other *connection) bool {
		return other.session != nil && other.key.target == s.key.target &&
			(byRule || s.server.hostOf(other.peer.name).hasAnyOf(disks))
	})
}

// hasAnyOf reports whether one of the named disks is exported to the host. It accepts nil, and needs the server's
// lock.
func (h *host) hasAnyOf(disks map[string]bool) bool {
	if h == nil {
		return false
	}
	for _, e := range h.exports {
		if disks[e.Disk] {
			return true
		}
	}
	return false
}
