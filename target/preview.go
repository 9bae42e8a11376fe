package target

import (
	"cmp"
	"context"
	"slices"
)

// Preview returns what [Server.Apply] would report for a configuration, and changes nothing. It
// opens no disk and no portal, so Apply can still fail on one of those.
func (s *Server) Preview(ctx context.Context, config Config) (Change, error) {
	return s.withReloadLock(ctx, config, func(ctx context.Context, r *reload) error {
		if err := r.checkSettings(); err != nil {
			return err
		}
		r.next, r.entries = r.outline()
		search := r.searchSwaps(r.old, r.next)
		r.mu.Lock()
		err := cmp.Or(search.refusal(), r.checkExports(r.old, r.next))
		r.mu.Unlock()
		if err != nil {
			return err
		}
		if err := r.checkSizes(ctx); err != nil {
			return err
		}
		if err := r.outlinePortals(); err != nil {
			return err
		}
		r.change.Lines = describeChanges(r.old, r.next, r.sizes)
		search.report(&r.change)
		return nil
	})
}

// outline builds the targets of the next catalog without opening anything, so the result is only for comparing
// and must never be served. It also returns those of its disks whose storage is open already.
func (r *reload) outline() (outline *catalog, open []configuredDisk) {
	outline = newCatalog(r.next.config)
	for i, config := range outline.config.Targets {
		disks := map[uint16]*disk{}
		for j, entry := range config.Disks {
			entry = entry.withDefaults(config.Name)
			if outline.disks[entry.Name] == nil {
				d := outlineDisk(entry, r.old.disks[entry.Name])
				outline.disks[entry.Name] = d
				if d.storage != nil {
					open = append(open, configuredDisk{disk: d, entry: entry, target: i, index: j})
				}
			}
			disks[entry.LUN] = outline.disks[entry.Name]
		}
		outline.addTarget(newServedTarget(config, disks))
	}
	return outline, open
}

func outlineDisk(entry Disk, old *disk) *disk {
	switch {
	case old == nil || !same(old.config.Backend, entry.Backend):
		return &disk{config: entry}
	case old.matches(entry):
		return old
	}
	changed := *old
	changed.config = entry
	return &changed
}

// outlinePortals gives the next catalog its portals, and opens no listener.
func (r *reload) outlinePortals() error {
	portals, err := planPortals(r.next, r.old)
	for _, p := range portals {
		if was := p.predecessor; was != nil && slices.Equal(was.Transports, p.Transports) {
			p.transports, p.fault = was.transports, was.fault
		} else if was == nil || was.fault == nil {
			p.transports = p.wantedTransports()
		}
	}
	r.next.portalSet = newPortalSet(portals)
	return err
}
