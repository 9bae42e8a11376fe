package inventory

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
)

const (
	// A watcher checks its pool every watchInterval. It waits repairCost longer for each image that is due for
	// repair, so that a server with thousands of those still uses little CPU.
	watchInterval = 2 * time.Second
	repairCost    = time.Millisecond
	// repairsPerPool is half of callsPerPool, so that API requests can still call the pool.
	repairsPerPool = callsPerPool / 2
)

// connect gives a pool a connection, and starts the watcher that opens it. The caller holds mu.
func (inv *Inventory) connect(c config.Pool) *poolConn {
	p := inv.poolNamed(c.Name)
	conn := &poolConn{config: c, slots: make(chan struct{}, callsPerPool), closed: make(chan struct{}), restored: make(chan struct{})}
	conn.ctx, conn.drop = context.WithCancel(inv.ctx)
	p.conn = conn
	go inv.watch(p, conn)
	return conn
}

// watch measures a pool and repairs its images until the connection is dropped, and then closes that.
func (inv *Inventory) watch(p *poolState, conn *poolConn) {
	defer close(conn.closed)
	repairs := make(chan struct{}, repairsPerPool)
	for first := true; conn.ctx.Err() == nil; first = false {
		inv.awaitMeasurement(conn.ctx, conn, openTimeout)
		inv.logCondition(conn)
		images := inv.dueForRepair(p)
		round := inv.startRepairs(conn, images, repairs, first)
		if first {
			go func() {
				round.Wait()
				close(conn.restored)
			}()
		}
		select {
		case <-conn.ctx.Done():
		case <-time.After(watchInterval + time.Duration(len(images))*repairCost):
		}
	}
	conn.users.Wait()
	if conn.storage != nil {
		if err := conn.storage.Close(); err != nil {
			inv.log.Error("a pool did not close cleanly", zap.String("pool", p.name), zap.Error(err))
		}
	}
}

func (inv *Inventory) dueForRepair(p *poolState) []*image {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if p.outage() != nil {
		return nil
	}
	return slices.Collect(maps.Keys(p.unfinished))
}

// startRepairs starts to repair images, as many at a time as the semaphore repairs allows. If no repair ends for
// openTimeout, it leaves the rest to the next round, so that the watcher keeps measuring the pool.
func (inv *Inventory) startRepairs(conn *poolConn, images []*image, repairs chan struct{}, first bool) *sync.WaitGroup {
	round, byDisk := new(sync.WaitGroup), map[string][]*image{}
	for _, img := range images {
		byDisk[img.id.Disk] = append(byDisk[img.id.Disk], img)
	}
	for disk, images := range byDisk {
		select {
		case repairs <- struct{}{}:
		case <-conn.ctx.Done():
			return round
		case <-time.After(openTimeout):
			return round
		}
		round.Add(1)
		err := inv.begin(func() {
			defer round.Done()
			defer func() { <-repairs }()
			if unlock := inv.locks.TryLock(diskLock(disk)); unlock != nil { // If a change has it, the next round tries again.
				defer unlock()
				for _, img := range images {
					inv.repair(conn.ctx, img)
					if first {
						inv.restored.Add(1)
					}
				}
			}
		})
		if err != nil {
			round.Done()
			return round
		}
	}
	return round
}

// repair needs the lock of the image's disk.
func (inv *Inventory) repair(ctx context.Context, img *image) {
	inv.mu.Lock()
	_, due := img.pool.unfinished[img]
	inv.mu.Unlock()
	if !due || ctx.Err() != nil {
		return
	}
	before, err := img.fault, error(nil)
	if img.phase == live {
		err = inv.serve(ctx, img)
	} else {
		err = inv.discard(ctx, img)
	}
	switch {
	case ctx.Err() != nil:
	case err != nil && (before == nil || before.Error() != err.Error()):
		inv.log.Error("a disk needs attention, and the server goes on without it", zap.Stringer("disk", img.id), zap.Error(err))
	case err == nil && before != nil:
		inv.log.Info("a disk has come right", zap.Stringer("disk", img.id))
	}
}

// noteFault records an image's fault, and has the pool's watcher retry the image. A nil error clears the fault. It
// returns err.
func (inv *Inventory) noteFault(img *image, err error) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	img.fault = err
	// A Ceph image that appears may still be filling, as under `rbd import`, so only ReopenDisk serves it.
	lostInCeph := img.phase == live && img.pool.is(config.RBD) && errors.Is(err, fs.ErrNotExist)
	if err == nil || lostInCeph {
		delete(img.pool.unfinished, img)
	} else {
		img.pool.unfinished[img] = struct{}{}
	}
	return err
}

// Fault returns why an exported disk or snapshot has no storage, or nil.
func (inv *Inventory) Fault(name string) error {
	id, err := parseImage(name)
	if err != nil {
		return nil
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if img := inv.lookUp(id); img != nil {
		return img.cause()
	}
	return nil
}

// cause returns what is wrong with an image or its pool, or nil. The caller holds mu.
func (img *image) cause() error {
	if err := img.pool.outage(); err != nil {
		return err
	}
	return img.fault
}
