package inventory

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// callsPerPool bounds the concurrent calls into one pool, and so the threads that a stalled pool can block.
const callsPerPool = 16

// poolState is a pool that the configuration or a record names. The inventory's mu guards it.
type poolState struct {
	name string
	conn *poolConn // It is nil if the configuration lacks the pool.
	// changing says that a reload may be about to drop or move it.
	changing    bool
	images      map[*image]struct{} // In any phase.
	provisioned int64
	// unfinished has the images that its watcher is to repair.
	unfinished map[*image]struct{}
}

// poolConn is the connection to a pool's storage. A reload that changes the pool's settings makes a new one.
type poolConn struct {
	config config.Pool
	slots  chan struct{} // It holds a token for each call.
	// users counts the calls and open images that keep the storage open. Add to it only under the inventory's mu,
	// and only while this is still its pool's connection.
	users sync.WaitGroup
	open  atomic.Int64 // The number of open images.

	ctx    context.Context // It ends, under the inventory's mu, when the pool is to be closed.
	drop   context.CancelFunc
	closed chan struct{}
	// restored is closed once the watcher has tried each image that it found unfinished at first.
	restored chan struct{}

	// The inventory's mu guards the rest.
	storage     pool.Pool // It is nil until the pool has been opened.
	fault       error     // That of the last attempt to open or measure it.
	space       pool.Space
	measurement *measurement // The measurement in progress, or nil.
	warned      condition
}

// poolNamed returns a pool's state, which it makes if there is none. The caller holds mu.
func (inv *Inventory) poolNamed(name string) *poolState {
	if inv.pools[name] == nil {
		inv.pools[name] = &poolState{name: name, images: map[*image]struct{}{}, unfinished: map[*image]struct{}{}}
	}
	return inv.pools[name]
}

// is reports whether a pool is configured, and of that kind. The caller holds mu.
func (p *poolState) is(kind config.Kind) bool { return p.conn != nil && p.conn.config.Kind == kind }

// outage returns why a pool cannot be used, or nil. The caller holds mu.
func (p *poolState) outage() error {
	switch conn := p.conn; {
	case conn == nil:
		return api.Unavailable.Errorf("the configuration has no pool %q; add it again, and reload", p.name)
	case conn.fault != nil:
		return api.Unavailable.Errorf("the pool %q cannot be used: %v", p.name, conn.fault)
	case conn.storage == nil:
		return api.Unavailable.Errorf("the pool %q has not answered; check its storage", p.name)
	}
	return nil
}

// usePool returns a pool's storage, which stays open until the caller calls users.Done on the connection.
func (inv *Inventory) usePool(ctx context.Context, p *poolState) (*poolConn, pool.Pool, error) {
	inv.mu.Lock()
	conn, isDown := p.conn, p.outage() != nil
	inv.mu.Unlock()
	if conn != nil && isDown { // It may have recovered since its watcher last checked.
		inv.awaitMeasurement(ctx, conn, openTimeout)
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if inv.ctx.Err() != nil {
		return nil, nil, errStopping
	}
	if err := p.outage(); err != nil {
		return nil, nil, err
	}
	p.conn.users.Add(1)
	return p.conn, p.conn.storage, nil
}

// onPool calls work with the pool's storage. ctx bounds only the wait for the pool; once work has begun, onPool
// waits for it to return.
func (inv *Inventory) onPool(ctx context.Context, p *poolState, work func(pool.Pool) error) error {
	conn, storage, err := inv.usePool(ctx, p)
	if err != nil {
		return err
	}
	defer conn.users.Done()
	return conn.call(ctx, func() error { return work(storage) })
}

// call runs work once the pool has room for another call, unless ctx ends first.
func (c *poolConn) call(ctx context.Context, work func() error) error {
	if ctx.Err() == nil {
		select {
		case c.slots <- struct{}{}:
			defer func() { <-c.slots }()
			return work()
		case <-ctx.Done():
		}
	}
	return api.Unavailable.Errorf("the pool %q has not answered in time; check its storage, and ask again", c.config.Name)
}

// choosePool returns the pool for a disk that is no clone.
func (inv *Inventory) choosePool(name string) (string, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	switch names := inv.configuredPools(); {
	case len(names) == 0:
		return "", api.Unsupported.Errorf("the server has no pool to make disks in; start it with --pool DIR, or add a [[pool]] to its file and reload")
	case name == "" && len(names) == 1:
		return names[0], nil
	case name == "" && slices.Contains(names, config.DefaultPool):
		return config.DefaultPool, nil
	case name == "":
		return "", api.Invalid.Errorf("the server has several pools; name one of %s", someOf(names))
	case !slices.Contains(names, name):
		return "", api.NotFound.Errorf("there is no pool %.120q; name one of %s", name, someOf(names))
	}
	return name, nil
}

// configuredPools returns names, in order. The caller holds mu.
func (inv *Inventory) configuredPools() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(inv.pools)), func(name string) bool { return inv.pools[name].conn == nil })
}

// Pools lists the pools. One that does not answer in time has its last known sizes.
func (inv *Inventory) Pools(ctx context.Context) ([]api.Pool, error) {
	inv.measureAll(ctx, queryTimeout)
	inv.mu.Lock()
	defer inv.mu.Unlock()
	pools := []api.Pool{}
	for _, name := range inv.configuredPools() {
		p := inv.pools[name]
		kind, space := "folder", p.conn.space
		if p.is(config.RBD) {
			kind = "ceph"
		}
		_, warning := p.conn.condition(time.Now())
		pools = append(pools, api.Pool{
			Name: name, Kind: kind, Snapshots: space.Snapshots, Allocated: space.Allocated, Free: space.Free, Provisioned: p.provisioned, Warning: warning,
		})
	}
	return pools, nil
}

// poolWarnings returns the pool's own warning, for the answer to a change that takes space.
func (inv *Inventory) poolWarnings(p *poolState) []string {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if p.conn == nil {
		return nil
	}
	if state, warning := p.conn.condition(time.Now()); state == nearlyFull {
		return []string{fmt.Sprintf("the pool %q: %s", p.name, warning)}
	}
	return nil
}
