package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/throttle"
)

// Host is a machine that disks can be exported to. It may log in to the target that has
// [Target.Exports], whatever that target's rules say, and sees its exports there.
type Host struct {
	Name string
	// Initiators are its initiator names, which no other host may have.
	Initiators []string
	// Networks, if there are any, are the only ones that it may come from.
	Networks []netip.Prefix
	// These are as in a [Rule].
	CHAP, MutualCHAP                 Credentials
	PreviousCHAP, PreviousMutualCHAP Credentials
	// Limit is shared by all sessions of its initiator names, with any target and any disk.
	Limit Limit
}

func (h Host) rule() Rule {
	return Rule{CHAP: h.CHAP, MutualCHAP: h.MutualCHAP, PreviousCHAP: h.PreviousCHAP, PreviousMutualCHAP: h.PreviousMutualCHAP}
}

// Check returns the first fault that the host has by itself.
func (h Host) Check() error {
	switch {
	case h.Name == "":
		return errors.New("a host has no name; give it one")
	case len(h.Initiators) == 0:
		return fmt.Errorf("the host %q has no initiator name; give at least one", h.Name)
	case slices.ContainsFunc(h.Networks, func(network netip.Prefix) bool { return !network.IsValid() }):
		return fmt.Errorf("a network of the host %q is not valid; use one like 192.0.2.0/24", h.Name)
	}
	for _, name := range h.Initiators {
		if err := iscsi.CheckName(name); err != nil {
			return err
		}
	}
	return cmp.Or(h.rule().checkCredentials(), h.Limit.Check())
}

// host is a Host with its exports. The server replaces it at each change, so sessions read it without a lock.
type host struct {
	Host
	grants []*grant // One for each secret that it may prove.

	// The host that replaces it takes these over. The server's lock guards exports and checks.
	limiter *throttle.Limiter
	exports map[uint16]Export
	checks  []accessCheck // What its latest change waits for.
}

// grantsFor returns what a peer with one of the host's initiator names may log in under. It accepts nil.
func (h *host) grantsFor(who peer) []*grant {
	if h == nil || len(h.Networks) > 0 && !slices.ContainsFunc(h.Networks, who.isIn) {
		return nil
	}
	return h.grants
}

// SetHost adds a host, or changes the one of that name and keeps its exports. The server keeps its slices. It
// returns once the host's sessions have applied the change, or ctx ends. The change is in force in both cases,
// so an error that wraps the cause of ctx does not mean that it was refused.
func (s *Server) SetHost(ctx context.Context, h Host) error {
	if err := h.Check(); err != nil {
		return err
	}
	return s.changeHost(ctx, h.Name, func(old *host) (*host, error) {
		for _, name := range h.Initiators {
			if other := s.hostOf(name); other != nil && other.Name != h.Name {
				return nil, fmt.Errorf("the host %q has the initiator name %s; give each host its own", other.Name, name)
			}
		}
		if old == nil {
			return s.newHost(h, map[uint16]Export{}), nil
		}
		return s.newHost(h, old.exports), nil
	})
}

// RemoveHost removes a host that has no exports, and waits for its sessions as SetHost does. It is no error if
// there is no such host.
func (s *Server) RemoveHost(ctx context.Context, name string) error {
	return s.changeHost(ctx, name, func(old *host) (*host, error) {
		if old != nil && len(old.exports) > 0 {
			return nil, fmt.Errorf("the host %q has exports; remove those first", name)
		}
		return nil, nil
	})
}

// changeHost replaces a host by what edit returns, and waits for its sessions. Nil stands for no host.
// The function edit runs under the server's lock.
func (s *Server) changeHost(ctx context.Context, name string, edit func(old *host) (*host, error)) error {
	s.mu.Lock()
	old := s.hosts[name]
	next, err := edit(old)
	if err != nil {
		s.mu.Unlock()
		return err
	}
	checks := s.recheckSessionsOf(s.replaceHost(name, next))
	if old != nil {
		// An earlier change may have taken an initiator name away. Its sessions use the host's disks until they
		// have applied that change, so wait for them too.
		checks = slices.DeleteFunc(append(checks, old.checks...), accessCheck.done)
	}
	if next != nil {
		next.checks = checks
	}
	s.mu.Unlock()
	return awaitAccess(ctx, checks)
}

// newHost returns a host with its grants. The caller holds the server's lock. Until Prepare has returned nobody
// can log in, so it leaves out the grants: building them after each restored export would take quadratic time.
func (s *Server) newHost(config Host, exports map[uint16]Export) *host {
	h := &host{Host: config, exports: exports, limiter: new(throttle.Limiter)}
	if old := s.hosts[config.Name]; old != nil {
		h.limiter, h.checks = old.limiter, old.checks
	}
	if !s.granting {
		return h
	}
	rule, disks := config.rule(), map[uint16]*disk{}
	for number, e := range exports {
		disks[number] = s.added[e.Disk].disk
		if e.ReadOnly {
			rule.ReadOnlyLUNs = append(rule.ReadOnlyLUNs, number)
		}
	}
	h.grants = newServedTarget(Target{Access: []Rule{rule}}, disks).grants
	return h
}

// answerLogins gives the hosts that Prepare has restored their grants, and lets logins go on.
func (s *Server) answerLogins() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.granting = true
	for name, h := range maps.Clone(s.hosts) {
		s.replaceHost(name, s.newHost(h.Host, h.exports)) // There are no sessions yet.
	}
	close(s.prepared)
}

// replaceHost puts a host in force, or with nil removes it. It returns the folded initiator names that the
// host has or had, whose sessions the caller must tell with recheckSessionsOf. It needs the server's lock.
func (s *Server) replaceHost(name string, next *host) (initiators []string) {
	owners := map[string]*host{}
	if old := s.hosts[name]; old != nil {
		for _, initiator := range old.Initiators {
			owners[iscsi.FoldName(initiator)] = nil
		}
	}
	delete(s.hosts, name)
	if next == nil {
		delete(s.hostTraffic, name)
	} else {
		s.hosts[name] = next
		next.Limit.applyTo(next.limiter)
		for _, initiator := range next.Initiators {
			owners[iscsi.FoldName(initiator)] = next
		}
	}
	for initiator, owner := range owners {
		if owner == nil {
			s.hostsByInitiator.Delete(initiator)
		} else {
			s.hostsByInitiator.Store(initiator, owner)
		}
	}
	return slices.Collect(maps.Keys(owners))
}

// hostOf returns the host that has an initiator name, or nil. It takes no lock.
func (s *Server) hostOf(initiator string) *host {
	found, _ := s.hostsByInitiator.Load(iscsi.FoldName(initiator))
	h, _ := found.(*host)
	return h
}
