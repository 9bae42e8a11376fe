package target

import (
	"cmp"
	"iter"
	"net/netip"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// catalog is a Config with its portals and disks open. It never changes: a reload replaces it.
type catalog struct {
	config Config
	portalSet
	targets   []*servedTarget
	byName    map[string]*servedTarget // By folded name.
	exports   *servedTarget            // The one that has the exports, or nil.
	disks     map[string]*disk         // By name.
	discovery []*grant
	named     map[string]Limit // The folded initiator names that rules have, with the first limit that any gives each.
}

// newCatalog returns a catalog with nothing open yet.
func newCatalog(config Config) *catalog {
	return &catalog{
		config: config, byName: map[string]*servedTarget{}, disks: map[string]*disk{}, named: map[string]Limit{},
		discovery: []*grant{{Rule: Rule{CHAP: config.DiscoveryCHAP, MutualCHAP: config.DiscoveryMutualCHAP}}},
	}
}

func (c *catalog) addTarget(t *servedTarget) {
	c.targets, c.byName[iscsi.FoldName(t.Name)] = append(c.targets, t), t
	if t.Exports {
		c.exports = t
	}
	for _, rule := range t.Access {
		if name := iscsi.FoldName(rule.Initiator); name != "" {
			c.named[name] = cmp.Or(c.named[name], rule.Limit)
		}
	}
}

type servedTarget struct {
	Target
	disks  map[uint16]*disk
	grants []*grant
	// byInitiator has indexes into grants, by folded name. Those for any initiator are under "".
	byInitiator map[string][]int
}

// grant is a rule, with the disks that it shows.
type grant struct {
	Rule
	index int   // Of the rule, in its target's Access.
	host  *host // Whose exports it has, or nil.
	// All are by the initiator's numbers.
	entries  map[uint16]*disk
	disks    map[uint16]*lun.Disk
	readOnly map[uint16]bool
}

// caller is who is at the other end of a connection.
type caller struct {
	name     string
	address  netip.Addr
	loopback bool        // Whether it came to a loopback address.
	proved   Credentials // By CHAP.
}

func newServedTarget(config Target, disks map[uint16]*disk) *servedTarget {
	t := &servedTarget{Target: config, disks: disks, byInitiator: map[string][]int{}}
	all := map[uint16]*lun.Disk{}
	for number, d := range disks {
		all[number] = d.Disk
	}
	rules := config.Access
	if len(rules) == 0 && !config.onlyExports() {
		rules = []Rule{{}}
	}
	var allReadOnly map[uint16]bool // The rules that show every disk read-only share it.
	for i, rule := range rules {
		g := &grant{Rule: rule, index: i, entries: disks, disks: all}
		if rule.LUNs != nil {
			g.entries, g.disks = map[uint16]*disk{}, map[uint16]*lun.Disk{}
			for seen, number := range rule.LUNs {
				g.entries[seen], g.disks[seen] = disks[number], all[number]
			}
		}
		if rule.ReadOnly && rule.LUNs == nil {
			if allReadOnly == nil {
				allReadOnly = g.readOnlyLUNs()
			}
			g.readOnly = allReadOnly
		} else {
			g.readOnly = g.readOnlyLUNs()
		}
		t.add(g)
		if rule.PreviousCHAP != (Credentials{}) {
			previous := *g
			previous.CHAP, previous.MutualCHAP = rule.previousCredentials()
			t.add(&previous)
		}
	}
	return t
}

func (t *servedTarget) add(g *grant) {
	name := iscsi.FoldName(g.Initiator)
	t.byInitiator[name] = append(t.byInitiator[name], len(t.grants))
	t.grants = append(t.grants, g)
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

// previousCredentials returns what each end proves when the initiator still has the previous secret.
func (r Rule) previousCredentials() (initiator, mutual Credentials) {
	return r.PreviousCHAP, cmp.Or(r.PreviousMutualCHAP, r.MutualCHAP)
}

// grantsFor returns the rules that a caller may log in under: nothing, one grant without CHAP, or any number
// with it. It accepts a nil target.
func (t *servedTarget) grantsFor(who caller) (grants []*grant) {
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

// admit returns the rule that admits a caller which has authenticated, or nil.
func (t *servedTarget) admit(who caller) *grant { return firstProved(t.grantsFor(who), who) }

func firstProved(grants []*grant, who caller) *grant {
	for _, g := range grants {
		if g.provedBy(who) {
			return g
		}
	}
	return nil
}

// allowsDiscovery reports whether a caller that has authenticated may list targets.
func (c *catalog) allowsDiscovery(who caller) bool { return c.discovery[0].provedBy(who) }

func (g *grant) provedBy(who caller) bool { return !g.needsCHAP() || g.CHAP == who.proved }

func (g *grant) needsCHAP() bool { return g.CHAP.User != "" }

func (g *grant) covers(who caller) bool { return !g.Network.IsValid() || who.isIn(g.Network) }

func (g *grant) names(initiator string) bool {
	return g.Initiator == "" || iscsi.FoldName(g.Initiator) == iscsi.FoldName(initiator)
}

func (who caller) isIn(network netip.Prefix) bool {
	address := who.address.WithZone("")
	return network.Contains(address) || network.Addr().Is4In6() && network.Contains(netip.AddrFrom16(address.As16()))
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
