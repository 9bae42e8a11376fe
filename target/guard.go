package target

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A host keeps using a LUN by its number. If a reload puts another disk behind that number, the host
// writes its cached blocks onto that disk. This file finds such swaps before they happen.

// maxSwapsNamed bounds the length of a refusal.
const maxSwapsNamed = 10

// swap is a LUN that would lead a logged-in host to another disk.
type swap struct {
	initiator, target string
	lun               uint16 // The initiator's number.
	from, to          string
}

func (s swap) String() string {
	to := strconv.Quote(s.to)
	if s.to == s.from {
		to = "a new disk of that name"
	}
	return fmt.Sprintf("LUN %d of %s, which %s is logged in to, from %q to %s", s.lun, s.target, s.initiator, s.from, to)
}

// knownDisk tells one disk from another, even after it has been closed.
type knownDisk struct {
	name string
	// serial is the stored one, which changes when a file is created anew under the same name. It is empty
	// if that is not known, or if the disk has never been served.
	serial string
}

func (d *disk) known() knownDisk {
	if d.defaults.BlockSize == 0 {
		return knownDisk{name: d.config.Name}
	}
	return knownDisk{d.config.Name, d.defaults.Serial}
}

func (k knownDisk) differsFrom(other knownDisk) bool {
	return k.name != other.name || k.serial != "" && other.serial != "" && k.serial != other.serial
}

// lostLUNs has the disks that reloads have taken from one session, by the initiator's numbers. The
// host may still have a device, and a mounted filesystem, for each of them.
type lostLUNs map[uint16]knownDisk

// swapSearch compares what logged-in hosts know with what the next catalog would show them.
type swapSearch struct {
	old, next *catalog
	examined  map[*connection]bool
	compared  map[[2]*grant]comparison // Many sessions share a pair of grants.
	swaps     []swap
	lost      map[sessionKey]lostLUNs // As they will be under the next catalog.
	protected map[*disk][]*session    // The sessions that will no longer write to each disk.
	ended     []string                // A line for each session that no rule will admit.
}

// comparison is what becomes of the LUNs that one session knows.
type comparison struct {
	swaps     []swap // Without the names of the initiator and the target.
	lost      lostLUNs
	protected []*disk // Those that become read-only to it.
}

func newSwapSearch(old, next *catalog) *swapSearch {
	return &swapSearch{
		old: old, next: next, examined: map[*connection]bool{}, compared: map[[2]*grant]comparison{}, lost: map[sessionKey]lostLUNs{},
		protected: map[*disk][]*session{},
	}
}

// searchSwaps examines the sessions that exist now, and holds the server's lock only to list them.
func (s *Server) searchSwaps(old, next *catalog) *swapSearch {
	s.mu.Lock()
	sessions, lost := maps.Clone(s.sessions), maps.Clone(s.lostLUNs)
	s.mu.Unlock()
	search := newSwapSearch(old, next)
	search.examine(sessions, lost)
	return search
}

// examine looks at the sessions that it has not seen yet.
func (s *swapSearch) examine(sessions map[sessionKey]*connection, lost map[sessionKey]lostLUNs) {
	for key, c := range sessions {
		if s.examined[c] {
			continue
		}
		s.examined[c] = true
		was := s.old.byName[key.target].admit(c.peer)
		if was == nil { // An earlier reload has revoked it, and it is about to end.
			continue
		}
		grants, stays := s.next.byName[key.target].grantsAfterReload(c.peer)
		if !stays && c.server.admit(s.next.byName[key.target], c.peer) == nil {
			s.ended = append(s.ended, fmt.Sprintf("ended the sessions of %s with %s", c.peer.name, s.old.byName[key.target].Name))
		}
		for _, next := range grants {
			found := s.compare(was, next, lost[key])
			for _, swapped := range found.swaps {
				swapped.initiator, swapped.target = c.peer.name, s.next.byName[key.target].Name
				s.swaps = append(s.swaps, swapped)
			}
			for _, d := range found.protected {
				s.protected[d] = append(s.protected[d], c.session)
			}
			if len(found.lost) > 0 {
				s.lost[key] = found.lost
			}
		}
	}
}

// grantsAfterReload returns the grant that a logged-in peer keeps in this target of the next catalog. If its
// CHAP secret is no longer accepted, so that its session ends, it returns the grants that the host could get by
// logging in again at once.
func (t *servedTarget) grantsAfterReload(who peer) (grants []*grant, stays bool) {
	if g := t.admit(who); g != nil {
		return []*grant{g}, true
	}
	return slices.DeleteFunc(t.grantsFor(who), func(g *grant) bool { return who.proved.User != "" && g.CHAP.User != who.proved.User }), false
}

func (s *swapSearch) compare(was, next *grant, lost lostLUNs) comparison {
	found, done := s.compared[[2]*grant{was, next}]
	if done && len(lost) == 0 {
		return found
	}
	found = comparison{lost: lostLUNs{}}
	follow := func(lun uint16, known knownDisk) {
		switch d := next.entries[lun]; {
		case d != nil && d.known().differsFrom(known):
			found.swaps = append(found.swaps, swap{lun: lun, from: known.name, to: d.config.Name})
		case d == nil || d.known().serial == "": // Nothing shows yet that the same disk is back.
			found.lost[lun] = known
		}
	}
	for lun, d := range was.entries {
		if _, isLost := lost[lun]; !isLost && d.mayBeInUse() {
			follow(lun, d.known())
		}
		if next.entries[lun] == d && next.readOnly[lun] && !was.readOnly[lun] && d.config.Backend != nil {
			found.protected = append(found.protected, d)
		}
	}
	for lun, known := range lost {
		follow(lun, known)
	}
	if len(lost) == 0 {
		s.compared[[2]*grant{was, next}] = found
	}
	return found
}

// mayBeInUse reports whether a host can have read from the disk, even before a restart or from another server. A
// disk whose file has never been opened, because of a mistyped name for example, can be corrected freely.
func (d *disk) mayBeInUse() bool {
	return d.config.Backend != nil || d.known().serial != "" || d.config.hasIdentity() || d.fault != nil
}

// lines describes each swap once, however many sessions a host has.
func (s *swapSearch) lines() (lines []string) {
	slices.SortFunc(s.swaps, func(a, b swap) int {
		return cmp.Or(cmp.Compare(a.target, b.target), cmp.Compare(a.initiator, b.initiator), cmp.Compare(a.lun, b.lun), cmp.Compare(a.to, b.to))
	})
	for _, swapped := range slices.Compact(slices.Clone(s.swaps)) {
		lines = append(lines, swapped.String())
	}
	return lines
}

// report adds what the search has found to a change.
func (s *swapSearch) report(change *Change) {
	slices.Sort(s.ended)
	change.Swaps, change.Ended = s.lines(), slices.Compact(s.ended)
}

// refusal returns an error if there are swaps and the next configuration forbids them.
func (s *swapSearch) refusal() error {
	if len(s.swaps) == 0 || !s.next.config.GuardLUNs {
		return nil
	}
	lines := s.lines()
	if more := len(lines) - maxSwapsNamed; more > 0 {
		lines = append(lines[:maxSwapsNamed], fmt.Sprintf("%d more", more))
	}
	return fmt.Errorf("%w: this would switch %s", ErrLUNInUse, strings.Join(lines, "; and "))
}
