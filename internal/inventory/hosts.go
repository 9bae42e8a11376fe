package inventory

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/api"
)

func errNoHost(name string) error {
	return api.NotFound.Errorf("there is no host %.120q; add it with `iser-target host add`", name)
}

func newHostRecord(s api.HostSettings) *hostRecord {
	return &hostRecord{
		Name: s.Name, Initiators: slices.Clone(s.Initiators), Networks: slices.Clone(s.Networks), Limit: storedLimit(s.Limit),
		CHAP: storedCredentials(s.CHAP), MutualCHAP: storedCredentials(s.MutualCHAP),
		PreviousCHAP: storedCredentials(s.PreviousCHAP), PreviousMutualCHAP: storedCredentials(s.PreviousMutualCHAP),
	}
}

// foldedInitiators returns the initiator names as they are compared, in order and once each. It accepts nil.
func (r *hostRecord) foldedInitiators() (names []string) {
	if r == nil {
		return nil
	}
	for _, name := range r.Initiators {
		names = append(names, iscsi.FoldName(name))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// satisfies reports whether the host already has the settings that a request to add it asks for. A request without
// a limit matches any limit.
func (r *hostRecord) satisfies(wanted *hostRecord) bool {
	networksOf := func(h *hostRecord) []netip.Prefix {
		return slices.Compact(slices.SortedFunc(slices.Values(h.Networks), netip.Prefix.Compare))
	}
	return slices.Equal(r.foldedInitiators(), wanted.foldedInitiators()) && slices.Equal(networksOf(r), networksOf(wanted)) &&
		r.CHAP == wanted.CHAP && r.MutualCHAP == wanted.MutualCHAP && r.PreviousCHAP == wanted.PreviousCHAP && r.PreviousMutualCHAP == wanted.PreviousMutualCHAP &&
		cmp.Or(wanted.Limit, r.Limit) == r.Limit
}

// AddHost adds a host, which may then log in to the target that has the exports.
func (inv *Inventory) AddHost(ctx context.Context, settings api.HostSettings) (api.Host, error) {
	return inv.editHost(ctx, settings.Name, func(old *hostRecord) (*hostRecord, error) {
		next := newHostRecord(settings)
		if old == nil {
			return next, nil
		}
		if err := next.Validate(); err != nil {
			return nil, err
		}
		if !old.satisfies(next) {
			return nil, api.Exists.Errorf("there is a host %q already, with other settings; change it with `iser-target host set`, or choose another name", old.Name)
		}
		return old, nil
	})
}

// SetHost replaces all settings of a host, and keeps its exports. Sessions that are no longer allowed end.
func (inv *Inventory) SetHost(ctx context.Context, settings api.HostSettings) (api.Host, error) {
	return inv.editHost(ctx, settings.Name, func(old *hostRecord) (*hostRecord, error) {
		if old == nil {
			return nil, errNoHost(settings.Name)
		}
		return newHostRecord(settings), nil
	})
}

// RemoveHost removes a host that has no exports, and ends its sessions.
func (inv *Inventory) RemoveHost(ctx context.Context, name string) error {
	if err := inv.checkOwnHost(name); err != nil {
		return err
	}
	_, err := changeLocked(ctx, inv, hostLock(name), func(ctx context.Context) (nothing, error) {
		old, err := inv.findHost(name)
		if err != nil || old == nil {
			return nothing{}, err
		}
		var disks []string
		for _, e := range inv.exportsTo(name) {
			disks = append(disks, e.Image)
		}
		if len(disks) > 0 {
			return nothing{}, api.InUse.Errorf("the host %q has exports of %s; remove those first", name, someOf(disks))
		}
		if err := inv.store.remove(old.id(), live); err != nil {
			return nothing{}, err
		}
		err = inv.server.RemoveHost(ctx, name)
		inv.replaceHost(name, old, nil)
		return nothing{}, err
	})
	return err
}

// findHost returns nil if there is no such host. It fails if the host's record could not be read.
func (inv *Inventory) findHost(name string) (*hostRecord, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return inv.hosts[name], inv.checkReadable(recordID{hostFolder, name})
}

// editHost calls edit with the host's record, or nil if there is none yet. It stores and serves the record that
// edit returns.
func (inv *Inventory) editHost(ctx context.Context, name string, edit func(old *hostRecord) (*hostRecord, error)) (api.Host, error) {
	if err := inv.checkOwnHost(name); err != nil {
		return api.Host{}, err
	}
	return changeLocked(ctx, inv, hostLock(name), func(ctx context.Context) (api.Host, error) {
		old, err := inv.findHost(name)
		if err != nil {
			return api.Host{}, err
		}
		next, err := edit(old)
		if err == nil && next != old {
			err = inv.saveHost(old, next)
		}
		if err != nil {
			return api.Host{}, err
		}
		err = inv.server.SetHost(ctx, next.served())
		inv.replaceHost(name, old, next) // Only now may another host take an initiator name that this one had.
		view := inv.view().host(next)
		view.Warnings = slices.Concat(next.Limit.warnings(), warnOfLostInitiators(old, next, len(view.Exports)))
		return view, err
	})
}

func warnOfLostInitiators(old, next *hostRecord, exports int) (warnings []string) {
	kept := next.foldedInitiators()
	for _, name := range old.foldedInitiators() {
		if exports > 0 && !slices.Contains(kept, name) {
			warnings = append(warnings, fmt.Sprintf("%s may still have devices for this host's LUNs; remove those before you give that name to another host", name))
		}
	}
	return warnings
}

// saveHost claims a host's initiator names and stores its record. It keeps the old names claimed.
func (inv *Inventory) saveHost(old, next *hostRecord) error {
	if err := next.Validate(); err != nil {
		return err
	}
	for _, e := range inv.exportsTo(next.Name) {
		if inv.server.RulesShowLUN(next.served(), e.LUN) && !inv.server.RulesShowLUN(old.served(), e.LUN) {
			return api.InUse.Errorf("the configuration shows a new initiator of the host %q a disk as LUN %d, which the export of %q would hide; remove that export first", next.Name, e.LUN, e.Image)
		}
	}
	var err error
	inv.mu.Lock()
	if old == nil && len(inv.hosts) >= maxHosts {
		err = api.TooLarge.Errorf("the server has %d hosts, which is its limit; remove some first", maxHosts)
	} else {
		err = inv.claimInitiators(next)
	}
	inv.mu.Unlock()
	if err != nil {
		return err
	}
	if old == nil {
		err = inv.store.add(next, live)
	} else {
		err = inv.store.save(next, live)
	}
	if err != nil {
		inv.replaceHost(next.Name, next, old)
	}
	return err
}

// claimInitiators gives a host all of its initiator names, or none. The caller holds mu.
func (inv *Inventory) claimInitiators(h *hostRecord) error {
	names := h.foldedInitiators()
	for _, name := range names {
		if other := inv.initiators[name]; other != "" && other != h.Name {
			return api.Exists.Errorf("the host %q has the initiator name %s, so %q cannot; give each machine its own name", other, name, h.Name)
		}
	}
	for _, name := range names {
		inv.initiators[name] = h.Name
	}
	return nil
}

// replaceHost changes a host in memory, and frees the initiator names that only old has. Either may be nil.
func (inv *Inventory) replaceHost(name string, old, next *hostRecord) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for _, initiator := range old.foldedInitiators() {
		delete(inv.initiators, initiator)
	}
	for _, initiator := range next.foldedInitiators() {
		inv.initiators[initiator] = name
	}
	if next == nil {
		delete(inv.hosts, name)
	} else {
		inv.hosts[name] = next
	}
}

// Hosts lists the hosts, and the initiators that the configuration's rules name.
func (inv *Inventory) Hosts(context.Context) ([]api.Host, error) {
	inv.mu.Lock()
	records, file := maps.Clone(inv.hosts), inv.file
	inv.mu.Unlock()
	hosts, view := []api.Host{}, inv.view()
	for _, h := range records {
		hosts = append(hosts, view.host(h))
	}
	for _, h := range file.hosts {
		if records[h.Name] == nil {
			hosts = append(hosts, h)
		}
	}
	slices.SortFunc(hosts, func(a, b api.Host) int { return cmp.Compare(a.Name, b.Name) })
	return hosts, nil
}

// Host describes one host.
func (inv *Inventory) Host(_ context.Context, name string) (api.Host, error) {
	h, err := inv.findHost(name)
	if h != nil {
		return inv.view().host(h), nil
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if fromFile, found := inv.file.hosts[iscsi.FoldName(name)]; found {
		return fromFile, nil
	}
	return api.Host{}, cmp.Or(err, checkName("host", name), errNoHost(name))
}
