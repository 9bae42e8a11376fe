package inventory

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// healthIdle is the health of a disk that is closed because it has no exports.
const healthIdle = "idle"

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
		if id.folder == imageFolder && namePattern.MatchString(id.name) {
			disks = append(disks, api.Disk{Name: id.name, Owner: api.OwnerAPI, Health: string(target.HealthMissing), Reason: err.Error(), Exports: []api.Export{}})
		}
	}
	inv.mu.Unlock()
	for _, img := range images {
		disks = append(disks, inv.diskView(img))
	}
	for _, entry := range file.disks {
		disks = append(disks, inv.fileDiskView(entry))
	}
	slices.SortFunc(disks, func(a, b api.Disk) int { return cmp.Compare(a.Name, b.Name) })
	return disks, nil
}

// Disk describes one disk, with the space that it takes if its pool says so in time.
func (inv *Inventory) Disk(ctx context.Context, name string) (api.Disk, error) {
	if entry, found := inv.fileDisk(name); found {
		return inv.fileDiskView(entry), nil
	}
	if err := checkName("disk", name); err != nil {
		return api.Disk{}, err
	}
	img, err := inv.find(pool.Image{Disk: name})
	if err != nil {
		return api.Disk{}, err
	}
	allocated, err := inv.allocated(ctx, img)
	view := inv.diskView(img)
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
	unlock, err := inv.lock(ctx, lockName{"size of the disk", img.id.String()})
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

func (inv *Inventory) diskView(img *image, warnings ...string) api.Disk {
	inv.mu.Lock()
	r, cause := img.record, img.cause()
	inv.mu.Unlock()
	view := api.Disk{
		Name: r.Name, Owner: api.OwnerAPI, Pool: r.Pool, Size: r.Size, BlockSize: r.BlockSize, Serial: r.Serial, NAA: r.NAA,
		From: r.From, Created: r.Created, Limit: api.Limit(r.Limit), Health: healthIdle, Exports: inv.exportViews(inv.exportsOf(img)), Warnings: warnings,
	}
	if status, served := inv.server.DiskStatus(r.Name); served {
		view.Health, view.Reason = string(status.Health), status.Reason
	}
	if cause != nil && (view.Health == healthIdle || view.Health == string(target.HealthMissing)) {
		view.Health, view.Reason = string(target.HealthMissing), cause.Error()
	}
	return view
}

func (inv *Inventory) fileDiskView(entry target.Disk, warnings ...string) api.Disk {
	status, _ := inv.server.DiskStatus(entry.Name) // A reload may just have removed it.
	view := api.Disk{
		Name: entry.Name, Owner: api.OwnerFile, Size: status.Size, BlockSize: status.BlockSize, Serial: status.Serial, NAA: status.NAA,
		Limit: api.Limit(entry.Limit), Health: string(cmp.Or(status.Health, target.HealthMissing)), Reason: status.Reason, Exports: []api.Export{}, Warnings: warnings,
	}
	if fault := inv.fileDisks.Fault(entry.Name); fault != nil && status.Health == target.HealthMissing {
		view.Reason = fault.Error()
	}
	return view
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
	snapshots := []api.Snapshot{}
	for _, img := range images {
		if img.id.Snapshot != "" {
			snapshots = append(snapshots, inv.snapshotView(img))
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
	return inv.snapshotView(img), nil
}

func (inv *Inventory) snapshotView(img *image) api.Snapshot {
	inv.mu.Lock()
	r := img.record
	inv.mu.Unlock()
	return api.Snapshot{Name: r.Name, Disk: img.id.Disk, Pool: r.Pool, Size: r.Size, Created: r.Created, Exports: inv.exportViews(inv.exportsOf(img))}
}
