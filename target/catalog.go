package target

import (
	"cmp"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// catalog is a Config with its portals and disks open. It never changes: a reload replaces it.
type catalog struct {
	config Config
	portalSet
	targets   []*servedTarget
	byName    map[string]*servedTarget // By folded name.
	exports   *servedTarget            // The target that has the exports, or nil.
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
