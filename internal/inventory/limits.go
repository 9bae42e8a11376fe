package inventory

import (
	"context"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

func (l storedLimit) check() error {
	if err := target.Limit(l).Check(); err != nil {
		return api.Invalid.Errorf("%v", err)
	}
	return nil
}

func (l storedLimit) warnings() []string {
	if warning := target.Limit(l).Warning(); warning != "" {
		return []string{warning}
	}
	return nil
}

func (l storedLimit) with(edit api.LimitChange) storedLimit {
	if edit.IOPS != nil {
		l.IOPS = *edit.IOPS
	}
	if edit.Bandwidth != nil {
		l.Bandwidth = *edit.Bandwidth
	}
	return l
}

// LimitDisk changes the bounds on a disk's I/O, across all its hosts.
func (inv *Inventory) LimitDisk(ctx context.Context, name string, edit api.LimitChange) (api.Disk, error) {
	if err := inv.checkOwnDisk(name); err != nil {
		return api.Disk{}, err
	}
	return inv.editDisk(ctx, pool.Image{Disk: name}, func(_ context.Context, img *image) ([]string, error) {
		r := img.record
		r.Limit = r.Limit.with(edit)
		if err := r.Limit.check(); err != nil {
			return nil, err
		}
		if err := inv.saveImage(img, r); err != nil {
			return nil, err
		}
		if img.open != nil {
			if err := inv.setDisk(img, img.backend()); err != nil {
				return nil, api.Internal.Errorf("the limit of the disk %q is stored, and the server keeps trying to apply it: %v", name, inv.noteFault(img, err))
			}
		}
		return r.Limit.warnings(), nil
	})
}

// LimitHost changes the bounds on a host's I/O, across all its sessions and disks.
func (inv *Inventory) LimitHost(ctx context.Context, name string, edit api.LimitChange) (api.Host, error) {
	return inv.editHost(ctx, name, func(old *hostRecord) (*hostRecord, error) {
		if old == nil {
			return nil, errNoHost(name)
		}
		next := *old
		next.Limit = old.Limit.with(edit)
		return &next, nil
	})
}
