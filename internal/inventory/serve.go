package inventory

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/descriptors"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// The server has an image only while that has exports. One whose storage cannot be opened is served
// without a backend, so that its hosts keep their devices and find it not ready.
//
// The functions in this file need the lock of the image's disk. They set and remove the server's disks with the
// inventory's own context, not the request's, so that the outcome is known before the lock is released.

// openImage is a backend, which keeps its pool from being closed.
type openImage struct {
	backend backend.Backend
	conn    *poolConn
}

// close closes the backend. It waits without a timeout until the pool has room for another call.
func (o *openImage) close() error {
	defer o.conn.users.Done()
	defer o.conn.open.Add(-1)
	return o.conn.call(context.Background(), o.backend.Close)
}

// backend returns nil unless the image is open.
func (img *image) backend() backend.Backend {
	if img.open == nil {
		return nil
	}
	return img.open.backend
}

// sectorSize is the largest unit that a backend rounds its size down to.
const sectorSize = 4096

// openStorage opens an image unless it is open, and does not tell the server.
func (inv *Inventory) openStorage(ctx context.Context, img *image) error {
	if img.open != nil {
		return nil
	}
	if err := descriptors.CheckSpare(); err != nil {
		return fmt.Errorf("cannot open the %s: %w", describe(img.id), err)
	}
	conn, storage, err := inv.usePool(ctx, img.pool)
	if err != nil {
		return err
	}
	open, size := &openImage{conn: conn}, int64(0)
	err = conn.call(ctx, func() (err error) {
		if open.backend, err = storage.Open(img.id); err == nil {
			size = open.backend.Size()
		}
		return err
	})
	if err != nil {
		conn.users.Done()
		return err
	}
	conn.open.Add(1)
	switch r := img.record; {
	case size < r.Size-r.Size%sectorSize: // It may be a copy that is still being written.
		err = fmt.Errorf("the storage of the %s has %v in place of %v; restore it, or extend it to that size", describe(img.id), cli.Size(size), cli.Size(r.Size))
	case size-size%int64(r.BlockSize) > r.Size && size <= maxSize:
		// The pool reported a failed growth that took effect anyway, or someone extended the file. Hosts will see this size.
		r.Size = size - size%int64(r.BlockSize)
		err = inv.saveImage(img, r)
	}
	if err != nil {
		return errors.Join(err, open.close())
	}
	img.open = open
	return nil
}

// setDisk gives the server an image as its record describes it. The backend may be nil.
func (inv *Inventory) setDisk(img *image, b backend.Backend) error {
	r := img.record
	naa, _ := hex.DecodeString(r.NAA) // The record has been validated.
	return inv.server.SetDisk(inv.ctx, target.Disk{
		Name: r.Name, Backend: b, BlockSize: r.BlockSize, ReadOnly: img.id.Snapshot != "", Serial: r.Serial, NAA: naa, Limit: target.Limit(r.Limit),
	})
}

// serve finishes any growth or revert of a live image. It then opens and serves the image if it has exports, and
// closes it if it has none.
func (inv *Inventory) serve(ctx context.Context, img *image) error {
	err := inv.finishChanges(ctx, img)
	if len(inv.exportsOf(img)) == 0 {
		return inv.noteFault(img, errors.Join(err, inv.withdraw(img)))
	}
	if err == nil {
		err = inv.openStorage(ctx, img)
	}
	return inv.noteFault(img, errors.Join(err, inv.announce(ctx, img)))
}

// announce gives the server an image, open or not, and those of its exports that the server lacks.
func (inv *Inventory) announce(ctx context.Context, img *image) error {
	if err := inv.setDisk(img, img.backend()); err != nil {
		return err
	}
	var errs []error
	for _, e := range inv.exportsOf(img) {
		if !e.served && inv.unreadable[recordID{hostFolder, e.Host}] == nil {
			errs = append(errs, inv.serveExport(ctx, e))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	// SetDisk keeps the old size if storage does not report the new one in time.
	if status, _ := inv.server.DiskStatus(img.record.Name); img.open != nil && status.Size < img.record.Size-img.record.Size%sectorSize {
		return fmt.Errorf("the hosts of the %s still find %v, because its storage has not given its new size; check that", describe(img.id), cli.Size(status.Size))
	}
	return nil
}

func (inv *Inventory) serveExport(ctx context.Context, e *export) error {
	err := inv.server.Export(ctx, target.Export{Host: e.Host, Disk: e.Image, LUN: e.LUN, ReadOnly: e.ReadOnly})
	if err != nil && !isLate(ctx, err) {
		return err
	}
	e.served = true
	return nil
}

// isLate reports whether an error means only that ctx ended while the server waited for sessions to notice a
// change. The change itself is in force.
func isLate(ctx context.Context, err error) bool {
	return ctx.Err() != nil && errors.Is(err, context.Cause(ctx))
}

// withdraw takes an image that has no exports from the server, and closes it.
func (inv *Inventory) withdraw(img *image) error {
	if err := inv.server.RemoveDisk(inv.ctx, img.record.Name); err != nil {
		return err
	}
	inv.closeStorage(img)
	return nil
}

// closeStorage closes a backend that the server has let go of.
func (inv *Inventory) closeStorage(img *image) {
	open := img.open
	if open == nil {
		return
	}
	img.open = nil
	if err := open.close(); err != nil {
		inv.log.Error("a disk did not close cleanly", zap.Stringer("disk", img.id), zap.Error(err))
	}
}

// checkStored refuses a change that needs an image which its pool has lost.
func (inv *Inventory) checkStored(ctx context.Context, img *image) error {
	return inv.onPool(ctx, img.pool, func(storage pool.Pool) error {
		exists, err := storage.Exists(img.id)
		if err == nil && !exists {
			return fmt.Errorf("the pool %q has lost the storage of the %s; put that back first", img.pool.name, describe(img.id))
		}
		return err
	})
}
