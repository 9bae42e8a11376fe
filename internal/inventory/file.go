package inventory

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// fileObjects is what the API shows of the configuration. It is replaced, never changed.
type fileObjects struct {
	// exportTarget is the target that has the exports, or zero. luns has every LUN under which it shows a disk of
	// the configuration to any host.
	exportTarget target.Target
	luns         map[uint16]bool
	// disks are by name. Such a name has a slash or a colon, so no disk of a pool can have it.
	disks map[string]target.Disk
	// hosts are the initiators that rules name, by folded name.
	hosts map[string]api.Host
}

func newFileObjects(plan *config.Plan) fileObjects {
	f := fileObjects{luns: map[uint16]bool{}, disks: map[string]target.Disk{}, hosts: map[string]api.Host{}}
	fromAnywhere := map[string]bool{}
	for _, t := range plan.Server.Targets {
		for _, d := range t.Disks {
			f.disks[d.Name] = d
		}
		if t.Exports {
			f.addExportTarget(t)
		}
		for _, rule := range t.Access {
			if name := iscsi.FoldName(rule.Initiator); name != "" {
				fromAnywhere[name] = fromAnywhere[name] || !rule.Network.IsValid()
				f.hosts[name] = withRule(f.hosts[name], rule, fromAnywhere[name])
			}
		}
	}
	return f
}

func (f *fileObjects) addExportTarget(t target.Target) {
	f.exportTarget = t
	for _, d := range t.Disks {
		f.luns[d.LUN] = true
	}
	for _, rule := range t.Access {
		for lun := range rule.LUNs {
			f.luns[lun] = true
		}
	}
}

// mayShow reports whether the configuration's rules for the exports' target may show the initiator a disk under
// this LUN.
func (f *fileObjects) mayShow(initiator string, lun uint16) bool {
	if !f.luns[lun] {
		return false
	}
	t := f.exportTarget
	isOwn := slices.ContainsFunc(t.Disks, func(d target.Disk) bool { return d.LUN == lun })
	return len(t.Access) == 0 || slices.ContainsFunc(t.Access, func(rule target.Rule) bool {
		_, isMapped := rule.LUNs[lun]
		return (rule.Initiator == "" || iscsi.FoldName(rule.Initiator) == iscsi.FoldName(initiator)) && (isMapped || rule.LUNs == nil && isOwn)
	})
}

// showsTheSame reports whether two rules show the same initiators disks under the same LUNs.
func showsTheSame(a, b target.Rule) bool {
	return a.Initiator == b.Initiator && (a.LUNs == nil) == (b.LUNs == nil) && maps.Equal(a.LUNs, b.LUNs)
}

// withRule adds a rule to the host that stands for all rules which name one initiator.
func withRule(h api.Host, rule target.Rule, fromAnywhere bool) api.Host {
	if h.Name == "" {
		h = api.Host{Name: rule.Initiator, Owner: api.OwnerFile, Initiators: []string{rule.Initiator}, Exports: []api.Export{}}
	}
	h.CHAPUser, h.MutualCHAPUser = cmp.Or(h.CHAPUser, rule.CHAP.User), cmp.Or(h.MutualCHAPUser, rule.MutualCHAP.User)
	h.AcceptsPreviousSecret = h.AcceptsPreviousSecret || rule.PreviousCHAP.User != ""
	h.Limit = cmp.Or(h.Limit, api.Limit(rule.Limit))
	if fromAnywhere {
		h.Networks = []netip.Prefix{}
	} else if !slices.Contains(h.Networks, rule.Network) {
		h.Networks = append(h.Networks, rule.Network)
	}
	return h
}

// fileDisk returns a disk of the configuration.
func (inv *Inventory) fileDisk(name string) (_ target.Disk, found bool) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	d, found := inv.file.disks[name]
	return d, found
}

// checkOwnDisk refuses a name that is invalid for a pool's disk, or that belongs to a disk of the configuration.
func (inv *Inventory) checkOwnDisk(name string) error {
	if _, found := inv.fileDisk(name); found {
		return api.Forbidden.Errorf("the disk %q is one of the configuration's, which the API only shows; change that and reload, or use a disk of a pool", name)
	}
	return checkName("disk", name)
}

// checkOwnHost is checkOwnDisk for a host. If a reload has added a rule whose initiator has the name of an
// existing host, the name still means that host.
func (inv *Inventory) checkOwnHost(name string) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if _, found := inv.file.hosts[iscsi.FoldName(name)]; found && inv.hosts[name] == nil {
		return api.Forbidden.Errorf("%q is an initiator of the configuration's rules, which the API only shows; change those and reload, or add a host under another name", name)
	}
	return checkName("host", name)
}
