package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/target"
)

// Start reads the records, and gives a server that answers no login yet its hosts and exports. It waits for
// the pools for as long as they make progress, or until ctx ends. A record, an image or a pool with a
// fault costs only what depends on it. Stop and Close must follow, even after an error.
func (inv *Inventory) Start(ctx context.Context, server *target.Server, plan *config.Plan) error {
	inv.server, inv.store = server, &store{stateDir: plan.Server.StateDir}
	inv.mu.Lock()
	inv.file = newFileObjects(plan)
	err := inv.load()
	inv.mu.Unlock()
	if err != nil {
		return config.Key{"state_dir"}.Errorf("%w", err)
	}
	if err := inv.announceAll(); err != nil {
		return err
	}
	var conns []*poolConn
	inv.mu.Lock()
	for _, c := range plan.Pools {
		conns = append(conns, inv.connect(c))
	}
	inv.started = true
	inv.mu.Unlock()
	inv.awaitRestored(ctx, conns)
	for _, warning := range inv.missingPoolWarnings() {
		inv.log.Error("disks are not served", zap.String("reason", warning))
	}
	return cmp.Or(context.Cause(ctx), inv.checkAnyPoolOpens(plan))
}

// load needs mu. Exports come last, since they refer to the others.
func (inv *Inventory) load() error {
	_ = diskstate.RemoveUnfinished(inv.store.stateDir) // They do no harm if they stay.
	for _, step := range []func() error{inv.loadImages, inv.loadHosts, inv.loadExports} {
		if err := step(); err != nil {
			return err
		}
	}
	for _, err := range inv.unreadable {
		inv.log.Error("a record cannot be used, and the server goes on without its object", zap.Error(err))
	}
	return nil
}

func (inv *Inventory) loadImages() error {
	all, err := loadAll[imageRecord](inv.store, imageFolder)
	if err != nil {
		return err
	}
	// The snapshots of a group become live one rename at a time. If a crash came before the last rename, the whole
	// group is deleted.
	unfinishedGroups, files := map[string]bool{}, map[recordID]int{}
	for _, one := range all {
		files[one.id]++
		if one.err == nil && one.phase == creating && one.record.Group != "" {
			unfinishedGroups[one.record.Group] = true
		}
	}
	for _, one := range all {
		// Trusting the record that is not live could delete a disk whose live record was restored from a backup.
		if files[one.id] > 1 {
			one.err = fmt.Errorf("%q has several records in %q: remove all but the right one", one.id.name, inv.store.dir(imageFolder))
		}
		if one.err != nil {
			inv.unreadable[one.id] = one.err
			continue
		}
		if one.phase == live && unfinishedGroups[one.record.Group] {
			if err := inv.store.rename(live, creating, one.id); err != nil {
				return err
			}
			one.phase = creating
		}
		id, _ := parseImage(one.record.Name) // The record has been validated.
		img := inv.insert(id, *one.record, one.phase)
		if img.phase != live || img.record.GrowTo != 0 || img.record.RevertTo != "" {
			img.pool.unfinished[img] = struct{}{}
		}
	}
	return nil
}

func (inv *Inventory) loadHosts() error {
	all, err := loadAll[hostRecord](inv.store, hostFolder)
	for _, one := range all {
		if one.err == nil {
			one.err = inv.claimInitiators(one.record)
		}
		if one.err != nil {
			inv.unreadable[one.id] = one.err
			continue
		}
		inv.hosts[one.record.Name] = one.record
	}
	return err
}

func (inv *Inventory) loadExports() error {
	all, err := loadAll[exportRecord](inv.store, exportFolder)
	for _, one := range all {
		switch r := *one.record; {
		case one.err != nil:
			inv.unreadable[one.id] = one.err
		case r.Freed.IsZero():
			err = errors.Join(err, inv.loadExport(r))
		default:
			inv.freed.add(r)
		}
	}
	return err
}

// loadExport keeps an export whose host or image cannot be read, since that record may be restored. It
// removes one whose host or image is gone, which must not pass to a later object of the same name.
func (inv *Inventory) loadExport(r exportRecord) error {
	id, _ := parseImage(r.Image) // The record has been validated.
	img := inv.lookUp(id)
	hasImage := img != nil && img.phase == live && img.record.Serial == r.Serial
	hasHost := inv.hosts[r.Host] != nil || inv.unreadable[recordID{hostFolder, r.Host}] != nil
	isRepeated := inv.exports.byImage[r.Image][r.Host] != nil
	if !hasHost || isRepeated || !hasImage && inv.unreadable[recordID{imageFolder, r.Image}] == nil {
		inv.log.Warn("an export is removed, because the record of its host or its disk is gone", zap.String("disk", r.Image), zap.String("host", r.Host))
		freed := freedRecord(r, inv.hosts[r.Host])
		inv.freed.add(freed)
		return inv.saveFreed(freed)
	}
	inv.exports.add(&export{exportRecord: r})
	if hasImage {
		img.pool.unfinished[img] = struct{}{}
	}
	return nil
}

// announceAll gives the server every host and export, with no storage yet. A host then keeps its LUNs
// whatever becomes of their pools. Nothing else changes the inventory meanwhile.
func (inv *Inventory) announceAll() error {
	for _, h := range inv.hosts {
		if err := inv.server.SetHost(inv.ctx, h.served()); err != nil {
			return fmt.Errorf("the host %q: %w", h.Name, err)
		}
	}
	for name, exports := range inv.exports.byImage {
		id, _ := parseImage(name) // The record has been validated.
		img := inv.lookUp(id)
		if img == nil {
			continue
		}
		if err := inv.announce(inv.ctx, img); err != nil {
			inv.log.Error("a disk needs attention, and the server goes on without it", zap.String("disk", name), zap.Error(inv.noteFault(img, err)))
		}
		for _, e := range exports {
			if h := inv.hosts[e.Host]; h != nil && inv.server.RulesShowLUN(h.served(), e.LUN) {
				inv.log.Warn("an export hides a disk of the configuration from its host; give that disk another LUN",
					zap.String("disk", name), zap.String("host", e.Host), zap.Uint16("lun", e.LUN))
			}
		}
	}
	return nil
}

// awaitRestored waits until the watchers have tried each image, or have tried none for openTimeout.
func (inv *Inventory) awaitRestored(ctx context.Context, conns []*poolConn) {
	check := time.NewTicker(openTimeout / 10)
	defer check.Stop()
	restored, since := inv.restored.Load(), time.Now()
	for len(conns) > 0 && time.Since(since) < openTimeout {
		select {
		case <-conns[0].restored:
			conns = conns[1:]
		case <-ctx.Done():
			return
		case now := <-check.C:
			if count := inv.restored.Load(); count != restored {
				restored, since = count, now
			}
		}
	}
}

// checkAnyPoolOpens refuses a command line that names only pools, none of which can be opened, since the paths are
// probably mistyped. If there are records of disks, the pools have worked before and may come back, so the server
// starts.
func (inv *Inventory) checkAnyPoolOpens(plan *config.Plan) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if !plan.FilesAsFound || len(plan.Stores) > 0 || inv.imageCount > 0 {
		return nil
	}
	var refusal error
	for i, c := range plan.Pools {
		fault := inv.pools[c.Name].conn.fault
		if fault == nil {
			return nil
		}
		refusal = cmp.Or(refusal, config.Key{"pool", i, "path"}.Errorf("%w", fault))
	}
	return refusal
}
