package inventory

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/config"
)

// Reload is a change of configuration that the inventory has accepted. One at a time is in progress, and it
// ends with Commit or Abandon. Until then, nothing is created in a pool that it drops or moves, and no new export
// gets a LUN of either configuration.
type Reload struct {
	inv     *Inventory
	file    fileObjects
	leaving []*poolState
	joining []config.Pool
	// Changes has a line for each difference in the pools.
	Changes []string
}

// BeginReload refuses a plan that would take a pool from its disks. Unless it is forced, it also refuses one
// that would put a disk behind a LUN which a logged-in host has had as an export.
func (inv *Inventory) BeginReload(plan *config.Plan, force bool) (*Reload, error) {
	r, kept := &Reload{inv: inv, file: newFileObjects(plan)}, map[string]bool{}
	sessions := inv.server.Sessions()
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if err := inv.checkFreedLUNs(r.file, sessions); err != nil && !force {
		return nil, err
	}
	for i, c := range plan.Pools {
		kept[c.Name] = true
		switch p := inv.pools[c.Name]; {
		case p == nil || p.conn == nil:
			r.joining, r.Changes = append(r.joining, c), append(r.Changes, fmt.Sprintf("added the pool %q", c.Name))
		case p.conn.config == c:
		case p.isInUse():
			return nil, plan.Explain(config.Key{"pool", i, "path"}.Errorf("the pool %q has disks, so its place and settings cannot change while the server runs; put them back, or restart", c.Name))
		default:
			r.leaving, r.joining = append(r.leaving, p), append(r.joining, c)
			r.Changes = append(r.Changes, fmt.Sprintf("changed the pool %q", c.Name))
		}
	}
	for _, name := range inv.configuredPools() {
		switch p := inv.pools[name]; {
		case kept[name]:
		case len(p.images) > 0:
			return nil, fmt.Errorf("the pool %q still has disks or snapshots; put it back in the configuration, or delete those first", name)
		default:
			r.leaving, r.Changes = append(r.leaving, p), append(r.Changes, fmt.Sprintf("removed the pool %q", name))
		}
	}
	for _, p := range r.leaving {
		p.changing = true
	}
	inv.nextFile = &r.file
	return r, nil
}

// isInUse reports whether a pool has disks, and they can be found at its configured path. If they cannot, a reload
// may correct the path. The caller must hold mu.
func (p *poolState) isInUse() bool {
	return p.conn.open.Load() > 0 || len(p.images) > 0 && p.outage() == nil && len(p.unfinished) == 0
}

// Abandon leaves the pools as they are.
func (r *Reload) Abandon() {
	r.inv.mu.Lock()
	defer r.inv.mu.Unlock()
	r.inv.nextFile = nil
	for _, p := range r.leaving {
		p.changing = false
	}
}

// Commit applies the change once the server has accepted the plan. It returns a warning for each pool that needs
// attention.
func (r *Reload) Commit(ctx context.Context) (warnings []string) {
	inv, file := r.inv, r.file
	var conns []*poolConn
	inv.mu.Lock()
	sameRules := slices.EqualFunc(inv.file.exportTarget.Access, file.exportTarget.Access, showsTheSame)
	for lun := range inv.file.luns {
		if !file.luns[lun] || !sameRules { // Under other rules, some host may have lost a LUN that others keep.
			inv.freed.forAll[lun] = time.Now()
		}
	}
	inv.file, inv.nextFile = file, nil
	for _, p := range r.leaving {
		p.conn.drop()
		p.conn, p.changing = nil, false
	}
	for _, c := range r.joining {
		conns = append(conns, inv.connect(c))
	}
	inv.mu.Unlock()
	inv.awaitRestored(ctx, conns)

	inv.mu.Lock()
	for _, name := range inv.configuredPools() {
		if _, warning := inv.pools[name].conn.condition(time.Now()); warning != "" {
			warnings = append(warnings, fmt.Sprintf("the pool %q: %s", name, warning))
		}
	}
	inv.mu.Unlock()
	return append(warnings, inv.missingPoolWarnings()...)
}

// missingPoolWarnings returns a warning for each pool that has disks and is not in the configuration.
func (inv *Inventory) missingPoolWarnings() (warnings []string) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(inv.pools)) {
		if p := inv.pools[name]; p.conn == nil && len(p.images) > 0 {
			warnings = append(warnings, fmt.Sprintf("the configuration has no pool %q, and %d disks and snapshots are in it; add it again, and reload", name, len(p.images)))
		}
	}
	return warnings
}
