package inventory

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// parseOwnSnapshot is parseSnapshot, with a refusal of its own for a disk of the configuration.
func (inv *Inventory) parseOwnSnapshot(name string) (pool.Image, error) {
	if at := strings.LastIndex(name, "@"); at >= 0 {
		if err := inv.checkOwnDisk(name[:at]); err != nil {
			return pool.Image{}, err
		}
	}
	return parseSnapshot(name)
}

// CreateSnapshots takes snapshots, each named DISK@NAME, at one instant: all of them or none. Each has every
// write that was acknowledged before the call.
func (inv *Inventory) CreateSnapshots(ctx context.Context, names []string) (api.TakenSnapshots, error) {
	ids, err := inv.parseGroup(names)
	if err != nil {
		return api.TakenSnapshots{}, err
	}
	return change(ctx, inv, func(ctx context.Context) (api.TakenSnapshots, error) {
		g := newGroup(inv, ids)
		defer g.finish(ctx)
		holding, cancel := context.WithTimeoutCause(ctx, holdTimeout, errNotHeld)
		defer cancel()
		if err := g.lock(holding); err != nil {
			return api.TakenSnapshots{}, err
		}
		if taken, err := inv.takenBefore(ids); err != nil || len(taken.Snapshots) > 0 {
			return taken, err
		}
		pause, err := g.take(ctx, holding)
		if errors.Is(err, errNoAnswer) {
			err = api.Unavailable.Errorf("a pool has not made its copies within %v, and I/O goes on; check its storage, and ask again", changeTimeout)
		}
		if err != nil {
			return api.TakenSnapshots{}, fmt.Errorf("no snapshot was taken: %w", err)
		}
		taken, view := api.TakenSnapshots{Pause: pause}, inv.view()
		for _, id := range ids {
			img, _ := inv.findAny(id)
			taken.Snapshots = append(taken.Snapshots, view.snapshot(img))
			taken.Warnings = append(taken.Warnings, inv.poolWarnings(img.pool)...)
		}
		slices.Sort(taken.Warnings)
		taken.Warnings = slices.Compact(taken.Warnings)
		return taken, nil
	})
}

func (inv *Inventory) parseGroup(names []string) (ids []pool.Image, err error) {
	switch {
	case len(names) == 0:
		return nil, api.Invalid.Errorf("the request names no snapshot; give at least one, as DISK@NAME")
	case len(names) > maxGroup:
		return nil, api.TooLarge.Errorf("%d snapshots cannot be taken at one instant; give at most %d", len(names), maxGroup)
	}
	for _, name := range names {
		id, err := inv.parseOwnSnapshot(name)
		if err != nil {
			return nil, err
		}
		if slices.Contains(ids, id) {
			return nil, api.Invalid.Errorf("the snapshot %q is named twice; name it once", name)
		}
		ids = append(ids, id)
	}
	return ids, nil
}

// takenBefore answers a request that is repeated. It returns no snapshots if none of them exists, and refuses
// a request for some that exist and are not all of one instant.
func (inv *Inventory) takenBefore(ids []pool.Image) (taken api.TakenSnapshots, err error) {
	var existing []*image
	for _, id := range ids {
		img, err := inv.findAny(id)
		if err != nil {
			return taken, err
		}
		if img != nil && img.phase == live {
			existing = append(existing, img)
		}
	}
	if len(existing) == 0 {
		return taken, nil
	}
	first := existing[0].record
	if len(existing) < len(ids) || slices.ContainsFunc(existing, func(img *image) bool { return img.record.Group != first.Group }) {
		return taken, api.Exists.Errorf("the snapshot %q exists already, from another instant than the others would have; choose another name", first.Name)
	}
	view := inv.view()
	for _, img := range existing {
		taken.Snapshots = append(taken.Snapshots, view.snapshot(img))
	}
	taken.Warnings = []string{fmt.Sprintf("no new snapshot was taken: %q exists already, from %s", first.Name, first.Created.Format(time.RFC3339))}
	return taken, nil
}

// DeleteSnapshot deletes a snapshot that has no exports. Its clones keep their data.
func (inv *Inventory) DeleteSnapshot(ctx context.Context, name string) error {
	id, err := inv.parseOwnSnapshot(name)
	if err != nil {
		return err
	}
	_, err = changeDisk(ctx, inv, id.Disk, func(ctx context.Context) (nothing, error) {
		img, err := inv.findAny(id)
		if err != nil || img == nil {
			return nothing{}, err
		}
		if err := inv.releaseSnapshot(ctx, id); err != nil {
			return nothing{}, err
		}
		return nothing{}, inv.deleteImage(ctx, img)
	})
	return err
}
