package target

import (
	"cmp"
	"iter"
	"net/netip"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// grant is a rule, with the disks that it shows.
type grant struct {
	Rule
	index int // The rule's index in its target's Access.
	// The keys of these maps are LUNs as the initiator sees them.
	entries  map[uint16]*disk
	disks    map[uint16]*lun.Disk
	readOnly map[uint16]bool // It has no false entries, so it is empty if every LUN is writable.
}

// peer is what the access rules know of the initiator at the other end of a connection.
type peer struct {
	name     string
	address  netip.Addr
	loopback bool        // Whether it came to a loopback address.
	proved   Credentials // The credentials that it has proved with CHAP.
}

func (who peer) isIn(network netip.Prefix) bool {
	address := who.address.WithZone("")
	return network.Contains(address) || network.Addr().Is4In6() && network.Contains(netip.AddrFrom16(address.As16()))
}

// grantsNaming yields, in order, the grants that are for an initiator or for any.
func (t *servedTarget) grantsNaming(initiator string) iter.Seq[*grant] {
	return func(yield func(*grant) bool) {
		named, unnamed := t.byInitiator[iscsi.FoldName(initiator)], t.byInitiator[""]
		if initiator == "" {
			named = nil
		}
		for len(named)+len(unnamed) > 0 {
			var next int
			if len(unnamed) == 0 || len(named) > 0 && named[0] < unnamed[0] {
				next, named = named[0], named[1:]
			} else {
				next, unnamed = unnamed[0], unnamed[1:]
			}
			if !yield(t.grants[next]) {
				return
			}
		}
	}
}

// grantsFor returns the rules that a peer may log in under. If the first rule that matches it has no CHAP, that
// is the only one. Otherwise they are all the matching rules that have CHAP. The target may be nil.
func (t *servedTarget) grantsFor(who peer) (grants []*grant) {
	if t == nil || len(t.Access) == 0 && !who.loopback {
		return nil
	}
	for g := range t.grantsNaming(who.name) {
		switch {
		case !g.covers(who):
		case g.needsCHAP():
			grants = append(grants, g)
		case len(grants) == 0:
			return []*grant{g}
		}
	}
	return grants
}

// admit returns the rule that admits a peer which has authenticated, or nil.
func (t *servedTarget) admit(who peer) *grant { return firstProved(t.grantsFor(who), who) }

func firstProved(grants []*grant, who peer) *grant {
	for _, g := range grants {
		if g.provedBy(who) {
			return g
		}
	}
	return nil
}

// allowsDiscovery reports whether a peer that has authenticated may list targets.
func (c *catalog) allowsDiscovery(who peer) bool { return c.discovery[0].provedBy(who) }

func (g *grant) provedBy(who peer) bool { return !g.needsCHAP() || g.CHAP == who.proved }

func (g *grant) needsCHAP() bool { return g.CHAP.User != "" }

func (g *grant) covers(who peer) bool { return !g.Network.IsValid() || who.isIn(g.Network) }

// previousCredentials returns what each end proves when the initiator still has the previous secret.
func (r Rule) previousCredentials() (initiator, mutual Credentials) {
	return r.PreviousCHAP, cmp.Or(r.PreviousMutualCHAP, r.MutualCHAP)
}

// diskKey names a disk that a session uses, in a way that outlasts changes to the disk.
type diskKey struct {
	number int    // The target's LUN for a disk of the configuration, and otherwise noNumber.
	added  string // The name of an added disk.
}

// keyOf returns the key of the disk that the initiator sees by a number.
func (g *grant) keyOf(seen uint16) diskKey {
	switch d := g.entries[seen]; {
	case d.added:
		return diskKey{number: noNumber, added: d.config.Name}
	case g.LUNs != nil:
		return diskKey{number: int(g.LUNs[seen])}
	}
	return diskKey{number: int(seen)}
}

// readOnlyLUNs returns the LUNs that a grant shows and does not let the initiator change.
func (g *grant) readOnlyLUNs() map[uint16]bool {
	if !g.ReadOnly && len(g.ReadOnlyLUNs) == 0 {
		return nil
	}
	luns := map[uint16]bool{}
	for _, number := range g.ReadOnlyLUNs {
		luns[number] = true
	}
	if g.ReadOnly {
		for number := range g.disks {
			luns[number] = true
		}
	}
	return luns
}
