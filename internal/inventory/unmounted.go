package inventory

import (
	"context"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// maxSampledDisks is how many of a pool's disks checkMounted looks for before it decides that the pool is not
// mounted.
const maxSampledDisks = 8

// checkMounted refuses to create a disk in a pool whose filesystem is not mounted, because mounting it later would
// hide the disk. It returns the ID of the folder's filesystem.
//
// A pool counts as not mounted if its folder is on another filesystem than the one its disks were made on, and
// none of those disks is in it. Either sign alone is normal: a filesystem's ID can change at a reboot, and a file
// can be lost.
func (inv *Inventory) checkMounted(ctx context.Context, name string) (filesystem string, err error) {
	inv.mu.Lock()
	p := inv.poolNamed(name)
	isCeph := p.is(config.RBD)
	inv.mu.Unlock()
	if isCeph {
		return "", nil
	}
	err = inv.onPool(ctx, p, func(storage pool.Pool) error {
		space, err := storage.Space()
		if err != nil {
			return err
		}
		filesystem = space.Filesystem
		samples := inv.madeElsewhere(p, filesystem)
		if len(samples) == 0 {
			return nil
		}
		for _, id := range samples {
			if exists, err := storage.Exists(id); exists || err != nil {
				return err
			}
		}
		return api.Unavailable.Errorf("the pool %q seems not to be mounted, since its folder lacks the %s; "+
			"mount it, or delete its disks if they are lost", name, describe(samples[0]))
	})
	return filesystem, err
}

// madeElsewhere returns some of a pool's disks, or none if one is found that was made on its present filesystem.
func (inv *Inventory) madeElsewhere(p *poolState, filesystem string) (disks []pool.Image) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for img := range p.images {
		switch {
		case img.id.Snapshot != "" || img.phase != live:
		case img.record.Filesystem == filesystem:
			return nil
		case len(disks) == maxSampledDisks:
			return disks
		default:
			disks = append(disks, img.id)
		}
	}
	return disks
}
