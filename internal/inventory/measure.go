package inventory

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/pool"
)

const (
	// queryTimeout is how long a request that changes nothing waits for a pool.
	queryTimeout = 2 * time.Second
	// openTimeout is how long a start, a reload or a change waits for a pool to be opened.
	openTimeout = 5 * time.Second
	// nearlyFullPercent is how full a pool must be for the server to warn.
	nearlyFullPercent = 85
)

// measurement is an attempt to measure a pool, and first to open it if it is not open. A pool has one at a time.
type measurement struct {
	began time.Time
	done  chan struct{}
}

// awaitMeasurement starts a measurement unless one is in progress, and waits until that has ended or is older than timeout.
func (inv *Inventory) awaitMeasurement(ctx context.Context, conn *poolConn, timeout time.Duration) {
	inv.mu.Lock()
	if conn.measurement == nil && conn.ctx.Err() == nil {
		conn.measurement = &measurement{began: time.Now(), done: make(chan struct{})}
		conn.users.Go(func() { inv.measure(conn) })
	}
	current := conn.measurement
	inv.mu.Unlock()
	if current == nil {
		return
	}
	select {
	case <-current.done:
	case <-ctx.Done():
	case <-time.After(time.Until(current.began.Add(timeout))):
	}
}

// measureAll is awaitMeasurement for all pools at once.
func (inv *Inventory) measureAll(ctx context.Context, timeout time.Duration) {
	var measurements sync.WaitGroup
	inv.mu.Lock()
	for _, p := range inv.pools {
		if conn := p.conn; conn != nil {
			measurements.Go(func() { inv.awaitMeasurement(ctx, conn, timeout) })
		}
	}
	inv.mu.Unlock()
	measurements.Wait()
}

// measure opens the pool if necessary, and records its space. Nothing else sets conn.storage, so measure may read
// it without the lock.
func (inv *Inventory) measure(conn *poolConn) {
	storage, space, err := conn.storage, pool.Space{}, error(nil)
	if storage == nil {
		storage, err = inv.openPool(conn.config)
		if err != nil {
			storage = nil
		}
	}
	if err == nil {
		space, err = storage.Space()
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	conn.storage, conn.space, conn.fault = storage, space, err
	close(conn.measurement.done)
	conn.measurement = nil
}

// condition is a pool's health, as the log and the API's warnings report it.
type condition int

const (
	healthy condition = iota
	nearlyFull
	unusable
	unresponsive
)

// condition returns how a pool is doing, and the warning for that. The caller holds the inventory's mu.
func (c *poolConn) condition(now time.Time) (_ condition, warning string) {
	total := float64(c.space.Allocated) + float64(c.space.Free)
	switch {
	case c.measurement != nil && now.Sub(c.measurement.began) >= queryTimeout, c.storage == nil && c.fault == nil:
		return unresponsive, "it does not answer; check its storage"
	case c.fault != nil:
		return unusable, c.fault.Error()
	case total > 0 && 100*float64(c.space.Allocated) >= nearlyFullPercent*total:
		return nearlyFull, fmt.Sprintf("it is %d%% full, with %s free, and writes to its disks fail once it is full; add space, or delete disks or snapshots",
			int(100*float64(c.space.Allocated)/total), cli.Size(c.space.Free).Rounded())
	}
	return healthy, ""
}

// logCondition logs a pool's condition if that has changed.
func (inv *Inventory) logCondition(conn *poolConn) {
	inv.mu.Lock()
	state, warning := conn.condition(time.Now())
	changed := state != conn.warned
	conn.warned = state
	inv.mu.Unlock()
	name := zap.String("pool", conn.config.Name)
	switch {
	case !changed:
	case state == healthy:
		inv.log.Info("a pool has come right", name)
	case state == nearlyFull:
		inv.log.Warn("a pool is nearly full", name, zap.String("reason", warning))
	default:
		inv.log.Error("a pool cannot be used, and the server goes on without it", name, zap.String("reason", warning))
	}
}
