package inventory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// image is a disk or a snapshot of a pool. Changing a field takes both the disk's lock and the inventory's mu, so
// either is enough to read it. The exception is open, which only the disk's lock guards.
type image struct {
	id     pool.Image
	pool   *poolState
	phase  phase
	record imageRecord
	// fault is why the image is not served as its record and its exports say, or nil.
	fault error
	// open is nil unless it has exports, and its storage could be opened.
	open *openImage
}

// family is a disk and its snapshots, in any phase. It always has at least one image.
type family struct {
	disk      *image // It is nil if only snapshots have a record.
	snapshots map[string]*image
}

// images returns the snapshots, in the order of their names, and then the disk. It accepts nil.
func (f *family) images() (images []*image) {
	if f == nil {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(f.snapshots)) {
		images = append(images, f.snapshots[name])
	}
	if f.disk != nil {
		images = append(images, f.disk)
	}
	return images
}

// lookUp returns an image in any phase, or nil. The caller holds mu.
func (inv *Inventory) lookUp(id pool.Image) *image {
	switch f := inv.families[id.Disk]; {
	case f == nil:
		return nil
	case id.Snapshot == "":
		return f.disk
	default:
		return f.snapshots[id.Snapshot]
	}
}

// findAny returns an image in any phase, or nil. It fails if the image's record could not be read.
func (inv *Inventory) findAny(id pool.Image) (*image, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return inv.lookUp(id), inv.checkReadable(recordID{imageFolder, id.String()})
}

// find returns an image that exists.
func (inv *Inventory) find(id pool.Image) (*image, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if img := inv.lookUp(id); img != nil && img.phase == live {
		return img, nil
	}
	if err := inv.checkReadable(recordID{imageFolder, id.String()}); err != nil {
		return nil, err
	}
	if id.Snapshot != "" {
		return nil, api.NotFound.Errorf("there is no %s; `iser-target snapshot list` shows those that there are", describe(id))
	}
	return nil, api.NotFound.Errorf("there is no %s; `iser-target disk list` shows those that there are", describe(id))
}

func (inv *Inventory) checkReadable(id recordID) error {
	if err := inv.unreadable[id]; err != nil {
		return api.Internal.Errorf("%v; then restart the server", err)
	}
	return nil
}

// insert adds an image to the tables in memory. The caller must hold mu.
func (inv *Inventory) insert(id pool.Image, r imageRecord, p phase) *image {
	img := &image{id: id, pool: inv.poolNamed(r.Pool), phase: p, record: r}
	f := inv.families[id.Disk]
	if f == nil {
		f = &family{snapshots: map[string]*image{}}
		inv.families[id.Disk] = f
	}
	if id.Snapshot == "" {
		f.disk = img
	} else {
		f.snapshots[id.Snapshot] = img
	}
	inv.imageCount++
	img.pool.images[img] = struct{}{}
	img.pool.provisioned += img.provisioned()
	return img
}

// forget undoes insert, for an image that is not live.
func (inv *Inventory) forget(img *image) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	f := inv.families[img.id.Disk]
	if f.disk == img {
		f.disk = nil
	}
	delete(f.snapshots, img.id.Snapshot)
	if f.disk == nil && len(f.snapshots) == 0 {
		delete(inv.families, img.id.Disk)
	}
	inv.imageCount--
	delete(img.pool.images, img)
	delete(img.pool.unfinished, img)
}

func (img *image) provisioned() int64 {
	if img.phase != live || img.id.Snapshot != "" {
		return 0
	}
	return img.record.Size
}

// update changes an image in memory. The caller holds mu.
func (img *image) update(r imageRecord, p phase) {
	img.pool.provisioned -= img.provisioned()
	img.record, img.phase = r, p
	img.pool.provisioned += img.provisioned()
}

// saveImage gives a live image another record.
func (inv *Inventory) saveImage(img *image, r imageRecord) error {
	if err := inv.store.save(r, live); err != nil {
		return err
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	img.update(r, live)
	return nil
}

// setPhase moves images that are all in one phase to another, together.
func (inv *Inventory) setPhase(p phase, images ...*image) error {
	var ids []recordID
	for _, img := range images {
		ids = append(ids, img.record.id())
	}
	if err := inv.store.rename(images[0].phase, p, ids...); err != nil {
		return err
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for _, img := range images {
		img.update(img.record, p)
	}
	return nil
}

// reserve records that an image is about to be made. The caller must then make it live or discard it.
//
// reserve refuses a name that the pool already has. That file is not ours, and a crash would leave a .creating
// record that makes the next start delete it.
func (inv *Inventory) reserve(ctx context.Context, id pool.Image, r imageRecord) (*image, error) {
	if err := inv.discardLeftover(ctx, id); err != nil {
		return nil, err
	}
	img, err := inv.admit(id, r)
	if err != nil {
		return nil, err
	}
	err = inv.onPool(ctx, img.pool, func(storage pool.Pool) error {
		exists, err := storage.Exists(id)
		if exists {
			return api.Exists.Errorf("the pool %q has something under the name %q that this server has no record of; choose another name, or move that away", r.Pool, id)
		}
		return err
	})
	if err == nil {
		err = inv.store.add(r, creating)
	}
	if err != nil {
		inv.forget(img)
		return nil, err
	}
	return img, nil
}

// admit adds a new image to its pool, which keeps a reload from removing that pool.
func (inv *Inventory) admit(id pool.Image, r imageRecord) (*image, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	switch {
	case inv.imageCount >= maxImages:
		return nil, api.TooLarge.Errorf("the server has %d disks and snapshots, which is its limit; delete some first", maxImages)
	case inv.poolNamed(r.Pool).changing:
		return nil, api.Unavailable.Errorf("a reload is changing the pool %q; ask again", r.Pool)
	}
	return inv.insert(id, r, creating), nil
}

// abandon undoes reserve after an attempt to make the image has failed with cause.
func (inv *Inventory) abandon(img *image, cause error) {
	if errors.Is(cause, fs.ErrExist) { // Somebody else has put it there since reserve looked.
		_ = inv.store.remove(img.record.id(), creating) // Nothing more can be done if that fails.
		inv.forget(img)
		return
	}
	_ = inv.discard(inv.ctx, img) // The pool's watcher tries again.
}

// discardLeftover finishes an earlier deletion, or undoes an earlier creation, if there is one.
func (inv *Inventory) discardLeftover(ctx context.Context, id pool.Image) error {
	img, err := inv.findAny(id)
	if err != nil || img == nil || img.phase == live {
		return err
	}
	return inv.discard(ctx, img)
}

// discard removes every trace of an image that is not live. If that fails, the pool's watcher tries again.
func (inv *Inventory) discard(ctx context.Context, img *image) error {
	err := inv.onPool(ctx, img.pool, func(storage pool.Pool) error { return storage.Delete(img.id) })
	if err == nil {
		err = inv.store.removeDiskState(img.record.Name)
	}
	if err == nil {
		err = inv.store.remove(img.record.id(), img.phase)
	}
	if err != nil {
		return inv.noteFault(img, fmt.Errorf("what is left of the former %s cannot be removed yet: %w", describe(img.id), err))
	}
	inv.forget(img)
	return nil
}

// deleteImage deletes a disk that has no snapshots, or a snapshot, or finishes an earlier attempt to.
func (inv *Inventory) deleteImage(ctx context.Context, img *image) error {
	if img.phase != live {
		return inv.discard(ctx, img)
	}
	if err := inv.checkNotExported(img, "deleted"); err != nil {
		return err
	}
	if err := inv.withdraw(img); err != nil { // Closing it after its last export may have failed.
		return err
	}
	// A pool that is down refuses here, while nothing has changed.
	err := inv.onPool(ctx, img.pool, func(storage pool.Pool) error {
		_, err := storage.Exists(img.id)
		return err
	})
	if err == nil {
		err = inv.setPhase(deleting, img)
	}
	if err != nil {
		return err
	}
	err = inv.discard(inv.ctx, img)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, imagelock.ErrInUse) && inv.setPhase(live, img) == nil: // The pool has not touched it.
		_ = inv.noteFault(img, nil)
		return errors.Unwrap(err)
	}
	return api.Internal.Errorf("the %s is deleted, and the server keeps trying to free its space: %v", describe(img.id), errors.Unwrap(err))
}
