package inventory

import (
	"context"

	"github.com/goiser/goiser/target/api"
)

// lockName identifies the lock for a disk's or a host's name, whether or not an object has that name. A disk's
// lock also covers its snapshots and their exports. Lock disks first, in the order of their names, and then at
// most one host. Never hold a host's lock across a call into a pool.
type lockName struct{ kind, name string }

func diskLock(name string) lockName { return lockName{"disk", name} }

func hostLock(name string) lockName { return lockName{"host", name} }

// allocatedLock is held while a pool is asked how much space an image takes. No other lock is taken with it.
func allocatedLock(name string) lockName { return lockName{"size of the disk", name} }

// lock waits for a lock until ctx ends. Any goroutine may unlock it.
func (inv *Inventory) lock(ctx context.Context, name lockName) (unlock func(), err error) {
	if ctx.Err() == nil { // A change that has been given up must not begin, even if the lock is free.
		if unlock, err := inv.locks.Lock(ctx, name); err == nil {
			return unlock, nil
		}
	}
	return nil, api.Unavailable.Errorf("an earlier change to the %s %q has not ended; check its storage, and ask again", name.kind, name.name)
}
