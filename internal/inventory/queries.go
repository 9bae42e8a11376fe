package inventory

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// Disks lists the pools' disks and the configuration's. It makes no call into storage.
func (inv *Inventory) Disks(context.Context) ([]api.Disk, error) {
	var images []*image
	disks := []api.Disk{}
	inv.mu.Lock()
	file := inv.file
	for _, f := range inv.families {
		if f.disk != nil && f.disk.phase == live {
			images = append(images, f.disk)
		}
	}
	for id, err := range inv.unreadable {
		if id.folder == imageFolder && config.IsName(id.name) {
			disks = append(disks, api.Disk{Name: id.name, Owner: api.OwnerAPI, Health: string(target.HealthMissing), Reason: err.Error(), Exports: []api.Export{}})
		}
	}
	inv.mu.Unlock()
	view := inv.view()
	for _, img := range images {
		disks = append(disks, view.disk(img))
	}
	for _, entry := range file.disks {
		disks = append(disks, view.fileDisk(entry))
	}
	slices.SortFunc(disks, func(a, b api.Disk) int { return cmp.Compare(a.Name, b.Name) })
	return disks, nil
}

// Disk describes one disk, with the space that it takes if its pool says so in time.
func (inv *Inventory) Disk(ctx context.Context, name string) (api.Disk, error) {
	if entry, found := inv.fileDisk(name); found {
		return inv.view().fileDisk(entry), nil
	}
	if err := checkName("disk", name); err != nil {
		return api.Disk{}, err
	}
	img, err := inv.find(pool.Image{Disk: name})
	if err != nil {
		return api.Disk{}, err
	}
	allocated, err := inv.allocated(ctx, img)
	view := inv.view().disk(img)
	switch {
	case err == nil:
		view.Allocated = &allocated
	case errors.Is(err, fs.ErrNotExist) && view.Health == healthIdle:
		view.Health, view.Reason = string(target.HealthMissing), err.Error()
	}
	return view, nil
}

// allocated returns the space that an image takes. It allows one call at a time for each image, so that repeated
// requests for a stalled image cannot use up callsPerPool.
func (inv *Inventory) allocated(ctx context.Context, img *image) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	unlock, err := inv.lock(ctx, allocatedLock(img.id.String()))
	if err != nil {
		return 0, err
	}
	var bytes int64
	ended := make(chan error, 1)
	go func() {
		defer unlock()
		ended <- inv.onPool(ctx, img.pool, func(storage pool.Pool) (err error) {
			bytes, err = storage.Allocated(img.id)
			return err
		})
	}()
	select {
	case err := <-ended:
		return bytes, err
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

// Snapshots lists the snapshots of a disk, or with "" those of all, by disk and then from the oldest.
func (inv *Inventory) Snapshots(ctx context.Context, disk string) ([]api.Snapshot, error) {
	var images []*image
	inv.mu.Lock()
	if disk == "" {
		for _, f := range inv.families {
			images = append(images, f.images()...)
		}
	} else {
		images = inv.families[disk].images()
	}
	images = slices.DeleteFunc(images, func(img *image) bool { return img.phase != live })
	_, isFileDisk := inv.file.disks[disk]
	inv.mu.Unlock()
	if disk != "" && len(images) == 0 && !isFileDisk {
		if _, err := inv.Disk(ctx, disk); err != nil {
			return nil, err
		}
	}
	snapshots, view := []api.Snapshot{}, inv.view()
	for _, img := range images {
		if img.id.Snapshot != "" {
			snapshots = append(snapshots, view.snapshot(img))
		}
	}
	slices.SortFunc(snapshots, func(a, b api.Snapshot) int {
		return cmp.Or(cmp.Compare(a.Disk, b.Disk), a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name))
	})
	return snapshots, nil
}

// Snapshot describes one snapshot.
func (inv *Inventory) Snapshot(_ context.Context, name string) (api.Snapshot, error) {
	id, err := parseSnapshot(name)
	if err != nil {
		return api.Snapshot{}, err
	}
	img, err := inv.find(id)
	if err != nil {
		return api.Snapshot{}, err
	}
	return inv.view().snapshot(img), nil
}
