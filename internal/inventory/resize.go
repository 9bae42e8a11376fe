package inventory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// Growing and reverting change an image in place. Each is noted in the disk's record first, so that after a
// crash it is repeated before the disk is used.

// ResizeDisk makes a disk larger, and tells its hosts.
func (inv *Inventory) ResizeDisk(ctx context.Context, name string, size int64) (api.Disk, error) {
	if err := inv.checkOwnDisk(name); err != nil {
		return api.Disk{}, err
	}
	return inv.editDisk(ctx, pool.Image{Disk: name}, func(ctx context.Context, img *image) ([]string, error) {
		if err := checkSize(size, img.record.BlockSize); err != nil {
			return nil, err
		}
		if err := inv.finishChanges(ctx, img); err != nil {
			return nil, err
		}
		if size < img.record.Size {
			return nil, api.Invalid.Errorf("shrinking the disk %q from %v to %v would lose the data at its end; give a larger size, or copy it to a new disk",
				name, cli.Size(img.record.Size), cli.Size(size))
		}
		if size > img.record.Size {
			if err := inv.grow(ctx, img, size); err != nil {
				return nil, err
			}
		}
		if img.open != nil {
			if err := inv.serve(inv.ctx, img); err != nil {
				return nil, api.Unavailable.Errorf("the disk %q has grown, and the server keeps trying to tell its hosts: %v", name, err)
			}
		}
		return inv.poolWarnings(img.pool), nil
	})
}

func (inv *Inventory) grow(ctx context.Context, img *image, size int64) error {
	r := img.record
	r.GrowTo = size
	if err := inv.checkStored(ctx, img); err != nil {
		return err
	}
	if err := inv.saveImage(img, r); err != nil {
		return err
	}
	refusal, err := inv.finishGrowth(inv.ctx, img)
	if err != nil {
		return api.Unavailable.Errorf("the server keeps trying to grow the disk %q: %v", r.Name, inv.noteFault(img, err))
	}
	return refusal
}

// finishGrowth grows the image to the size in its record's GrowTo. If the pool refuses, it clears GrowTo and
// returns the refusal. After any other error GrowTo stays set, so that the growth is tried again.
func (inv *Inventory) finishGrowth(ctx context.Context, img *image) (refusal, err error) {
	r := img.record
	err = inv.onPool(ctx, img.pool, func(storage pool.Pool) error {
		refusal = storage.Grow(r.Name, r.GrowTo, img.backend())
		return nil
	})
	if err != nil {
		return nil, err
	}
	if refusal == nil {
		r.Size = r.GrowTo
	}
	r.GrowTo = 0
	return refusal, inv.saveImage(img, r)
}

// RevertSnapshot gives a disk that has no exports the contents of one of its snapshots. The disk keeps its
// identity, its size and all its snapshots.
func (inv *Inventory) RevertSnapshot(ctx context.Context, name string) (api.Disk, error) {
	id, err := inv.parseOwnSnapshot(name)
	if err != nil {
		return api.Disk{}, err
	}
	return inv.editDisk(ctx, pool.Image{Disk: id.Disk}, func(ctx context.Context, img *image) ([]string, error) {
		snapshot, err := inv.find(id)
		if err != nil {
			return nil, err
		}
		if err := inv.checkNotExported(img, "reverted"); err != nil {
			return nil, err
		}
		if err := inv.withdraw(img); err != nil { // Closing it after its last export may have failed.
			return nil, err
		}
		if err := inv.checkStored(ctx, snapshot); err != nil {
			return nil, err
		}
		return inv.poolWarnings(img.pool), inv.revert(img, snapshot)
	})
}

// revert reverts a disk to a snapshot. It replaces any earlier revert that has not finished.
func (inv *Inventory) revert(img, snapshot *image) error {
	before, r := img.record, img.record
	r.RevertTo, r.Size = snapshot.id.Snapshot, max(r.Size, snapshot.record.Size)
	if err := inv.saveImage(img, r); err != nil {
		return err
	}
	err := inv.onPool(inv.ctx, img.pool, func(storage pool.Pool) error { return storage.Revert(snapshot.id, r.Size) })
	if inv.isUntouched(img, err) && inv.saveImage(img, before) == nil {
		return err
	}
	if err := inv.noteFault(img, inv.endRevert(img, err)); err != nil {
		return api.Internal.Errorf("%v; the server keeps trying", err)
	}
	return nil
}

// isUntouched reports whether a pool has refused a revert before it changed the disk. A folder replaces the
// disk's file in one step, so a lack of room leaves that as it was.
func (inv *Inventory) isUntouched(img *image, err error) bool {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	isFull := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
	return errors.Is(err, imagelock.ErrInUse) || errors.Is(err, pool.ErrNoSnapshots) || isFull && img.pool.is(config.File)
}

func (inv *Inventory) finishRevert(ctx context.Context, img *image) error {
	to := pool.Image{Disk: img.id.Disk, Snapshot: img.record.RevertTo}
	return inv.endRevert(img, inv.onPool(ctx, img.pool, func(storage pool.Pool) error { return storage.Revert(to, img.record.Size) }))
}

// endRevert clears RevertTo in the disk's record, unless err, the pool's result for the revert, is an error.
func (inv *Inventory) endRevert(img *image, err error) error {
	r := img.record
	r.RevertTo = ""
	if err == nil {
		err = inv.saveImage(img, r)
	}
	if err != nil {
		return fmt.Errorf("the disk %q cannot be used until it has been reverted to its snapshot %q: %w", r.Name, img.record.RevertTo, err)
	}
	return nil
}

// finishChanges finishes the revert or the growth that a live image's record notes, if there is one.
func (inv *Inventory) finishChanges(ctx context.Context, img *image) (err error) {
	if img.record.RevertTo != "" {
		err = inv.finishRevert(ctx, img)
	}
	if img.record.GrowTo != 0 && err == nil {
		_, err = inv.finishGrowth(ctx, img) // Nobody is waiting for the answer, and a refusal leaves the disk as it was.
	}
	return err
}

// releaseSnapshot finishes a revert to a snapshot that is about to be deleted. It gives the revert up if the
// pool has lost an image that it needs, since the disk could otherwise never be deleted.
func (inv *Inventory) releaseSnapshot(ctx context.Context, id pool.Image) error {
	img, _ := inv.findAny(pool.Image{Disk: id.Disk})
	if img == nil || img.phase != live || img.record.RevertTo != id.Snapshot {
		return nil
	}
	err := inv.finishRevert(ctx, img)
	if errors.Is(err, fs.ErrNotExist) {
		r := img.record
		r.RevertTo = ""
		err = inv.saveImage(img, r)
	}
	return inv.noteFault(img, err)
}
