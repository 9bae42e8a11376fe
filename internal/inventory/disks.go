package inventory

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

const defaultBlockSize = 512

func checkBlockSize(size int) error {
	if size != defaultBlockSize && size != sectorSize {
		return api.Invalid.Errorf("a disk cannot have blocks of %d bytes; use %d or %d", size, defaultBlockSize, sectorSize)
	}
	return nil
}

func checkSize(size int64, blockSize int) error {
	switch block := int64(blockSize); {
	case size <= 0:
		return api.Invalid.Errorf("a disk needs a size above zero; give one like 10G")
	case size > maxSize:
		return api.TooLarge.Errorf("a disk cannot have %s; give at most %v", cli.Size(size).Rounded(), cli.Size(maxSize))
	case size%block != 0:
		return api.Invalid.Errorf("%d bytes are not a whole number of blocks of %d; give %d, or a size with a unit like 10G", size, block, size-size%block+block)
	}
	return nil
}

// CreateDisk makes an empty disk, or a clone of a snapshot.
func (inv *Inventory) CreateDisk(ctx context.Context, wanted api.NewDisk) (api.Disk, error) {
	source, err := inv.checkNewDisk(wanted)
	if err != nil {
		return api.Disk{}, err
	}
	return change(ctx, inv, func(ctx context.Context) (api.Disk, error) {
		disks := []string{wanted.Name}
		if source.Disk != "" && source.Disk != wanted.Name { // A clone's snapshot must not be deleted meanwhile.
			disks = append(disks, source.Disk)
		}
		slices.Sort(disks)
		for _, name := range disks {
			unlock, err := inv.lock(ctx, diskLock(name))
			if err != nil {
				return api.Disk{}, err
			}
			defer unlock()
		}
		img, err := inv.findAny(pool.Image{Disk: wanted.Name})
		switch {
		case err != nil:
			return api.Disk{}, err
		case img != nil && img.phase == live:
			return inv.view().disk(img, fmt.Sprintf("the disk %q exists already, and keeps its data", wanted.Name)), checkSameDisk(img.record, wanted)
		}
		if img, err = inv.makeDisk(ctx, wanted, source); err != nil {
			return api.Disk{}, err
		}
		warnings := slices.Concat(inv.poolWarnings(img.pool), img.record.Limit.warnings())
		if wanted.Size != 0 && wanted.Size < img.record.Size {
			warnings = append(warnings, fmt.Sprintf("the clone has the %v of its snapshot, since it cannot be smaller", cli.Size(img.record.Size)))
		}
		return inv.view().disk(img, warnings...), nil
	})
}

// checkNewDisk returns the snapshot to clone, if there is one.
func (inv *Inventory) checkNewDisk(wanted api.NewDisk) (source pool.Image, err error) {
	blockSize := cmp.Or(wanted.BlockSize, defaultBlockSize)
	if err := cmp.Or(inv.checkOwnDisk(wanted.Name), checkBlockSize(blockSize), storedLimit(wanted.Limit).check()); err != nil {
		return source, err
	}
	if wanted.From != "" {
		source, err = parseSnapshot(wanted.From)
	}
	if wanted.From == "" || wanted.Size != 0 {
		err = cmp.Or(err, checkSize(wanted.Size, blockSize))
	}
	return source, err
}

// checkSameDisk refuses a request to create a disk that exists with other settings. Settings that the request
// leaves out are not compared.
func checkSameDisk(r imageRecord, wanted api.NewDisk) error {
	var difference string
	switch {
	case wanted.From != r.From && r.From == "":
		difference = "is no clone"
	case wanted.From != r.From:
		difference = fmt.Sprintf("is a clone of %q", r.From)
	case wanted.Size != 0 && max(wanted.Size, r.FromSize) != r.Size:
		difference = fmt.Sprintf("has %v", cli.Size(r.Size))
	case cmp.Or(wanted.Pool, r.Pool) != r.Pool:
		difference = fmt.Sprintf("is in the pool %q", r.Pool)
	case cmp.Or(wanted.BlockSize, r.BlockSize) != r.BlockSize:
		difference = fmt.Sprintf("has blocks of %d bytes", r.BlockSize)
	case cmp.Or(storedLimit(wanted.Limit), r.Limit) != r.Limit:
		difference = "has other limits"
	default:
		return nil
	}
	return api.Exists.Errorf("there is a disk %q already, which %s; choose another name", r.Name, difference)
}

func (inv *Inventory) makeDisk(ctx context.Context, wanted api.NewDisk, source pool.Image) (*image, error) {
	id := pool.Image{Disk: wanted.Name}
	r, err := inv.newDiskRecord(ctx, wanted, source)
	if err == nil {
		err = inv.checkNoSnapshots(ctx, wanted.Name)
	}
	if err != nil {
		return nil, err
	}
	img, err := inv.reserve(ctx, id, r)
	if err != nil {
		return nil, err
	}
	// If someone removed an earlier disk's record by hand, that disk's reservations are still stored.
	err = inv.store.removeDiskState(r.Name)
	if err == nil {
		err = inv.onPool(ctx, img.pool, func(storage pool.Pool) error {
			if r.From != "" {
				return storage.Clone(r.Name, source, r.Size)
			}
			return storage.Create(r.Name, r.Size)
		})
	}
	if err == nil {
		err = inv.setPhase(live, img)
	}
	if err != nil {
		inv.abandon(img, err)
		return nil, err
	}
	return img, nil
}

func (inv *Inventory) newDiskRecord(ctx context.Context, wanted api.NewDisk, source pool.Image) (imageRecord, error) {
	r := newImageRecord(pool.Image{Disk: wanted.Name}, "", wanted.Size, cmp.Or(wanted.BlockSize, defaultBlockSize))
	r.Limit = storedLimit(wanted.Limit)
	if wanted.From == "" {
		var err error
		if r.Pool, err = inv.choosePool(wanted.Pool); err != nil {
			return r, err
		}
		r.Filesystem, err = inv.checkMounted(ctx, r.Pool)
		return r, err
	}
	snapshot, err := inv.find(source)
	if err != nil {
		return r, err
	}
	from := snapshot.record
	switch {
	case cmp.Or(wanted.Pool, from.Pool) != from.Pool:
		return r, api.Invalid.Errorf("a clone shares its blocks with its snapshot, so it must be in the pool %q; name no pool, or use `iser-init copy`", from.Pool)
	case cmp.Or(wanted.BlockSize, from.BlockSize) != from.BlockSize:
		return r, api.Invalid.Errorf("the data of %q is laid out for blocks of %d bytes, which its clones keep; give no block size", from.Name, from.BlockSize)
	}
	r.Pool, r.Size, r.BlockSize, r.From, r.FromSize = from.Pool, max(r.Size, from.Size), from.BlockSize, from.Name, from.Size
	return r, checkSize(r.Size, r.BlockSize)
}

// checkNoSnapshots refuses a disk's name if it has snapshots, and removes what is left of former ones.
func (inv *Inventory) checkNoSnapshots(ctx context.Context, disk string) error {
	inv.mu.Lock()
	images := inv.families[disk].images()
	inv.mu.Unlock()
	images = slices.DeleteFunc(images, func(img *image) bool { return img.id.Snapshot == "" })
	var names []string
	for _, img := range images {
		if img.phase == live {
			names = append(names, img.record.Name)
		}
	}
	if len(names) > 0 {
		return api.InUse.Errorf("the disk %q has the snapshots %s; delete those first, which leaves their clones as they are", disk, someOf(names))
	}
	for id := range inv.unreadable {
		if other, err := parseSnapshot(id.name); id.folder == imageFolder && err == nil && other.Disk == disk {
			return inv.checkReadable(id)
		}
	}
	for _, img := range images {
		if err := inv.discard(ctx, img); err != nil {
			return err
		}
	}
	return nil
}

// DeleteDisk deletes a disk that has neither exports nor snapshots, with its data and its reservations.
func (inv *Inventory) DeleteDisk(ctx context.Context, name string) error {
	if err := inv.checkOwnDisk(name); err != nil {
		return err
	}
	_, err := changeDisk(ctx, inv, name, func(ctx context.Context) (nothing, error) {
		img, err := inv.findAny(pool.Image{Disk: name})
		if err != nil || img == nil {
			return nothing{}, err
		}
		if err := inv.checkNotExported(img, "deleted"); err != nil {
			return nothing{}, err
		}
		if err := inv.checkNoSnapshots(ctx, name); err != nil {
			return nothing{}, err
		}
		return nothing{}, inv.deleteImage(ctx, img)
	})
	return err
}

// editDisk runs a change on a disk of a pool, and returns that disk with the change's warnings.
func (inv *Inventory) editDisk(ctx context.Context, id pool.Image, edit func(context.Context, *image) (warnings []string, err error)) (api.Disk, error) {
	return changeDisk(ctx, inv, id.Disk, func(ctx context.Context) (api.Disk, error) {
		img, err := inv.find(id)
		if err != nil {
			return api.Disk{}, err
		}
		warnings, err := edit(ctx, img)
		return inv.view().disk(img, warnings...), err
	})
}

// ReopenDisk recovers a disk that has failed or has no storage. It accepts a pool's disk, a disk of the
// configuration, or an exported snapshot. Hosts find the disk not ready while it is reopened, so a disk that works
// is left alone.
func (inv *Inventory) ReopenDisk(ctx context.Context, name string) (api.Disk, error) {
	if entry, found := inv.fileDisk(name); found {
		return change(ctx, inv, func(ctx context.Context) (api.Disk, error) {
			warnings, err := inv.reopenIfDown(name, func() error { return inv.fileDisks.Reopen(ctx, name) })
			return inv.view().fileDisk(entry, warnings...), err
		})
	}
	id, err := parseImage(name)
	if err != nil {
		return api.Disk{}, err
	}
	return inv.editDisk(ctx, id, func(ctx context.Context, img *image) ([]string, error) {
		return inv.reopenIfDown(name, func() error { return inv.reopen(ctx, img) })
	})
}

func (inv *Inventory) reopenIfDown(name string, reopen func() error) (warnings []string, err error) {
	switch status, _ := inv.server.DiskStatus(name); status.Health {
	case target.HealthReady:
		return []string{"nothing is wrong with the disk, so it was left open"}, nil
	case target.HealthStalled:
		return nil, api.Unavailable.Errorf("the disk %q cannot be closed while it is stalled (%s); it goes on by itself once its storage answers", name, status.Reason)
	case target.HealthFailed:
		return []string{fmt.Sprintf("the disk had failed (%s), so writes may be lost; have its hosts check their filesystems", status.Reason)}, reopen()
	case target.HealthMissing:
	}
	return nil, reopen()
}

func (inv *Inventory) reopen(ctx context.Context, img *image) error {
	// If the file has been deleted, the open descriptor holds the last copy of the data, and must not be closed.
	if err := inv.checkStored(ctx, img); err != nil {
		return err
	}
	if img.open != nil {
		if err := inv.setDisk(img, nil); err != nil {
			return err
		}
		inv.closeStorage(img) // The open backend holds the image's lock, which the new one needs.
	}
	if err := inv.serve(inv.ctx, img); err != nil {
		return api.Unavailable.Errorf("the %s is still not ready: %v", describe(img.id), err)
	}
	return nil
}
