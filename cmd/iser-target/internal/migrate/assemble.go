package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/iscsi"
)

// assemble combines the imported targets into one server. Our server offers every target on every portal, so it
// listens only on the addresses that all of those targets had.
func (im *importer) assemble() {
	c := &im.result.Config
	var kept []export
	var listen portals
	named, served := make(map[string]bool), claims{}
	for _, e := range im.exports {
		shared := e.portals.shared(e.portals)
		if kept != nil {
			shared = listen.shared(e.portals)
		}
		switch {
		case named[iscsi.FoldName(e.name)]:
			im.note("%s: a second target of this name is left out", e.name)
		case len(e.portals) == 0:
			im.note("%s: left out, as it has no portal", e.name)
		case len(shared) == 0:
			im.note("%s: left out, as it shares no portal with %s; import it with --target, for a second server", e.name, kept[0].name)
		default:
			if t, ok := im.target(e, served); ok {
				c.Targets, kept, listen = append(c.Targets, t), append(kept, e), shared
				named[iscsi.FoldName(e.name)] = true
			}
		}
	}
	rdma := slices.ContainsFunc(kept, func(e export) bool { return e.rdma })
	for _, e := range kept {
		for _, portal := range e.portals {
			if !slices.ContainsFunc(listen, func(wide netip.AddrPort) bool { return covers(wide, portal) }) {
				im.note("%s: the portal %v is narrowed or left out, as it would expose other targets; see --target", e.name, portal)
			}
		}
		if rdma && !e.rdma {
			im.note("%s: now offered over iSER too, since the targets share their portals", e.name)
		}
	}
	for _, address := range listen {
		portal := config.Portal{Listen: address.String()}
		if !rdma {
			portal.Transports = []string{string(iscsi.TCP)}
			im.note("the portals serve only iSCSI on TCP, as before; remove their transports to add iSER")
		}
		c.Portals = append(c.Portals, portal)
	}
}

// target converts an imported target, and leaves out the disks and rules that our checks would refuse.
func (im *importer) target(e export, served claims) (config.Target, bool) {
	t := config.Target{Name: e.name}
	if err := verifyTarget(t); err != nil {
		im.note("%q: left out: %v", e.name, err)
		return t, false
	}
	luns, claimed := make(map[int]config.Disk), claims{}
	slices.SortStableFunc(e.disks, func(a, b config.Disk) int { return cmp.Compare(*a.LUN, *b.LUN) })
	for _, disk := range e.disks {
		err := cmp.Or(verifyTarget(config.Target{Name: e.name, Disks: []config.Disk{disk}}), served.check(disk), claimed.check(disk))
		if _, taken := luns[*disk.LUN]; taken {
			err = fmt.Errorf("%q has a number that is taken", disk.Path)
		}
		if err != nil {
			im.note("%s LUN %d: left out: %v", e.name, *disk.LUN, err)
			continue
		}
		claimed.add(disk)
		t.Disks, luns[*disk.LUN] = append(t.Disks, disk), disk
	}
	for _, g := range e.grants {
		if rule, ok := im.rule(e.name, g, luns); ok {
			t.Allow = append(t.Allow, im.protect(e.name, rule, g, luns))
		}
	}
	if len(t.Disks) == 0 || len(t.Allow) == 0 {
		im.note("%s: left out, as it has no disk, or admits nobody", e.name)
		return t, false
	}
	maps.Copy(served, claimed)
	return t, true
}

func (im *importer) rule(name string, g grant, disks map[int]config.Disk) (config.Rule, bool) {
	exists := func(lun int) bool { return disks[lun].LUN != nil }
	rule := g.Rule
	if g.luns != nil {
		rule.LUNs = []string{}
	}
	for _, seen := range slices.Sorted(maps.Keys(g.luns)) {
		switch lun := g.luns[seen]; {
		case !exists(lun):
		case lun == seen:
			rule.LUNs = append(rule.LUNs, fmt.Sprint(lun))
		default:
			rule.LUNs = append(rule.LUNs, fmt.Sprintf("%d=%d", seen, lun))
		}
	}
	verifyRule := func() error {
		t := config.Target{Name: name, Allow: []config.Rule{rule}}
		for _, lun := range slices.Compact(slices.Sorted(maps.Values(g.luns))) {
			if exists(lun) {
				t.Disks = append(t.Disks, config.Disk{LUN: &lun, Path: "null:1M"})
			}
		}
		return verifyTarget(t)
	}
	who := cmp.Or(rule.Initiator, rule.Network)
	err := verifyRule()
	if err != nil && rule.MutualUser+rule.MutualSecret != "" {
		rule.MutualUser, rule.MutualSecret = "", ""
		if verifyRule() == nil {
			im.note("%s: mutual CHAP with %q is left out: %v", name, who, err)
			return rule, true
		}
	}
	if err == nil {
		return rule, true
	}
	im.note("%s: %q gets no access: %v", name, who, err)
	// Keep a rule for this initiator, but with no disks. Otherwise a later, wider rule would admit it.
	rule, g.luns = config.Rule{Initiator: rule.Initiator, LUNs: []string{}}, nil
	return rule, !isWildcard(rule.Initiator) && verifyRule() == nil
}

// protect adds a grant's write protection to its rule.
func (im *importer) protect(name string, rule config.Rule, g grant, disks map[int]config.Disk) config.Rule {
	luns, all := g.protectedLUNs(disks)
	if len(luns) == 0 || rule.LUNs != nil && len(rule.LUNs) == 0 {
		return rule
	}
	im.note("%s: an initiator with read-only access can no longer reserve the disk, or change its mode pages", name)
	rule.ReadOnly = all
	if !all {
		for _, lun := range luns {
			rule.ReadOnlyLUNs = append(rule.ReadOnlyLUNs, fmt.Sprint(lun))
		}
	}
	return rule
}

// isWildcard reports whether a name that means one initiator to the other target would mean any initiator to us.
func isWildcard(initiator string) bool {
	initiator = iscsi.FoldName(strings.TrimSpace(initiator))
	return initiator == "" || initiator == config.Anyone
}
