package inventory

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// holdTimeout is how long the disks of a group get to be flushed and held.
const holdTimeout = 5 * time.Second

var errNotHeld = api.Unavailable.Errorf("the disks could not all be held within %v, and their I/O goes on; check their storage, and ask again", holdTimeout)

// group takes snapshots of several disks at one instant. Its own goroutine never calls into a pool; each disk's
// steps run in the background. If one pool stalls, the group can therefore still resume I/O on the other pools'
// disks and unlock them.
type group struct {
	inv     *Inventory
	id      string
	created time.Time
	members []*member // In the order of their names.
}

// member is one disk of a group.
type member struct {
	name   string
	wanted []pool.Image
	unlock func() // It is nil until the disk is locked.
	// steps counts the running steps. Once the group has stopped waiting for one, only finish may read the fields
	// below.
	steps sync.WaitGroup

	disk      *image
	snapshots []*image         // Those that have been reserved.
	failures  map[*image]error // Why the pool has not made one.
	persists  []func() error
	conn      *poolConn // It keeps the pool open from the first step to the last.
	storage   pool.Pool
}

func newGroup(inv *Inventory, ids []pool.Image) *group {
	g := &group{inv: inv, id: rand.Text(), created: time.Now().UTC()}
	for _, id := range slices.SortedFunc(slices.Values(ids), func(a, b pool.Image) int { return cmp.Compare(a.Disk, b.Disk) }) {
		if len(g.members) == 0 || g.members[len(g.members)-1].name != id.Disk {
			g.members = append(g.members, &member{name: id.Disk, failures: map[*image]error{}})
		}
		last := g.members[len(g.members)-1]
		last.wanted = append(last.wanted, id)
	}
	return g
}

func (g *group) lock(ctx context.Context) (err error) {
	for _, m := range g.members {
		if m.unlock, err = g.inv.lock(ctx, diskLock(m.name)); err != nil {
			return err
		}
	}
	return nil
}

// take makes the snapshots, and returns how long I/O was held. It fails unless all disks are held before the
// context holding ends.
func (g *group) take(ctx, holding context.Context) (pause time.Duration, err error) {
	for _, m := range g.members {
		if m.disk, err = g.inv.find(pool.Image{Disk: m.name}); err != nil {
			return 0, err
		}
	}
	if err := each(holding, g.members, func(m *member) error { return g.prepare(holding, m) }); err != nil {
		return 0, err
	}
	if pause, err = g.holdAndCopy(ctx, holding); err != nil {
		return 0, err
	}
	if err := each(ctx, g.members, (*member).persist); err != nil {
		return 0, err
	}
	var snapshots []*image
	for _, m := range g.members {
		snapshots = append(snapshots, m.snapshots...)
	}
	return pause, g.inv.setPhase(live, snapshots...)
}

// each runs a step for all the given members concurrently. It returns at the first error, or when ctx ends.
func each(ctx context.Context, members []*member, step func(*member) error) error {
	ended := make(chan error, len(members))
	for _, m := range members {
		m.steps.Go(func() { ended <- step(m) })
	}
	for range members {
		select {
		case err := <-ended:
			if err != nil {
				return err
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// prepare does all that can be done while I/O runs.
func (g *group) prepare(ctx context.Context, m *member) (err error) {
	if err := g.inv.finishChanges(ctx, m.disk); err != nil {
		return err
	}
	if m.conn, m.storage, err = g.inv.usePool(ctx, m.disk.pool); err != nil {
		return err
	}
	for _, id := range m.wanted {
		from := m.disk.record
		r := newImageRecord(id, from.Pool, from.Size, from.BlockSize)
		r.Group, r.Created = g.id, g.created
		img, err := g.inv.reserve(ctx, id, r)
		if err != nil {
			return err
		}
		m.snapshots = append(m.snapshots, img)
	}
	// Test whether the filesystem is frozen. Deleting an absent file changes nothing, but blocks on a frozen
	// filesystem, so the request fails here, before any I/O has been held.
	if m.conn.config.Kind == config.File {
		err = m.conn.call(ctx, func() error { return m.storage.Delete(m.wanted[0]) })
	}
	if err != nil || m.disk.open == nil {
		return err
	}
	return g.inv.server.FlushDisk(ctx, m.name)
}

// holdAndCopy holds the disks of each pool on a goroutine for that pool. No copy begins until all disks are held,
// so all snapshots show the same instant. A pool's I/O resumes as soon as its own copies are made.
func (g *group) holdAndCopy(ctx, holding context.Context) (pause time.Duration, err error) {
	byPool := map[*poolState][]*member{}
	for _, m := range g.members {
		byPool[m.disk.pool] = append(byPool[m.disk.pool], m)
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	holding, stopHolding := context.WithCancel(holding)
	defer stopHolding()
	var held, copied sync.WaitGroup
	held.Add(len(byPool))
	began := time.Now()
	for _, members := range byPool {
		copied.Go(func() {
			release, err := g.inv.server.HoldDisks(holding, openDisks(members)...)
			if err == nil {
				defer release()
			} else {
				fail(err)
				stopHolding()
			}
			held.Done()
			held.Wait()
			if ctx.Err() != nil {
				return
			}
			if err := each(ctx, members, (*member).copy); err != nil {
				fail(err)
			}
		})
	}
	copied.Wait()
	if len(openDisks(g.members)) > 0 {
		pause = time.Since(began)
	}
	return pause, context.Cause(ctx)
}

func openDisks(members []*member) (names []string) {
	for _, m := range members {
		if m.disk.open != nil {
			names = append(names, m.name)
		}
	}
	return names
}

// copy makes the member's snapshots. It bypasses the limit of callsPerPool, because I/O is held and must not wait
// longer. prepare has already got through that limit.
func (m *member) copy() error {
	for _, img := range m.snapshots {
		persist, err := m.storage.Snapshot(img.id, m.disk.backend())
		if err != nil {
			m.failures[img] = err
			return fmt.Errorf("the disk %q: %w", m.name, err)
		}
		m.persists = append(m.persists, persist)
	}
	return nil
}

func (m *member) persist() error {
	for _, persist := range m.persists {
		if err := persist(); err != nil {
			return err
		}
	}
	return nil
}

// finish removes the snapshots that have not become live, and unlocks each disk once its storage has answered.
func (g *group) finish(ctx context.Context) {
	var finished sync.WaitGroup
	for _, m := range g.members {
		if m.unlock == nil {
			continue
		}
		finished.Go(func() {
			defer m.unlock()
			m.steps.Wait()
			for _, img := range m.snapshots {
				if img.phase != live {
					g.inv.abandon(img, m.failures[img])
				}
			}
			if m.conn != nil {
				m.conn.users.Done()
			}
		})
	}
	g.inv.cleanUp(ctx, finished.Wait)
}
