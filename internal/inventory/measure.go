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
func (inv *Inventory) awaitMeasurement(ctx context.Context, link *poolConn, timeout time.Duration) {
	inv.mu.Lock()
	if link.measurement == nil && link.ctx.Err() == nil {
		link.measurement = &measurement{began: time.Now(), done: make(chan struct{})}
		link.users.Go(func() { inv.measure(link) })
	}
	s := link.measurement
	inv.mu.Unlock()
	if s == nil {
		return
	}
	select {
	case <-s.done:
	case <-ctx.Done():
	case <-time.After(time.Until(s.began.Add(timeout))):
	}
}

// measureAll is awaitMeasurement for all pools at once.
func (inv *Inventory) measureAll(ctx context.Context, timeout time.Duration) {
	var measurements sync.WaitGroup
	inv.mu.Lock()
	for _, p := range inv.pools {
		if link := p.link; link != nil {
			measurements.Go(func() { inv.awaitMeasurement(ctx, link, timeout) })
		}
	}
	inv.mu.Unlock()
	measurements.Wait()
}

// measure opens the pool if necessary, and records its space. Nothing else sets link.storage, so measure may read
// it without the lock.
func (inv *Inventory) measure(link *poolConn) {
	storage, space, err := link.storage, pool.Space{}, error(nil)
	if storage == nil {
		storage, err = inv.openPool(link.config)
		if err != nil {
			storage = nil
		}
	}
	if err == nil {
		space, err = storage.Space()
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	link.storage, link.space, link.fault = storage, space, err
	close(link.measurement.done)
	link.measurement = nil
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
func (l *poolConn) condition(now time.Time) (_ condition, warning string) {
	total := float64(l.space.Allocated) + float64(l.space.Free)
	switch {
	case l.measurement != nil && now.Sub(l.measurement.began) >= queryTimeout, l.storage == nil && l.fault == nil:
		return unresponsive, "it does not answer; check its storage"
	case l.fault != nil:
		return unusable, l.fault.Error()
	case total > 0 && 100*float64(l.space.Allocated) >= nearlyFullPercent*total:
		return nearlyFull, fmt.Sprintf("it is %d%% full, with %s free, and writes to its disks fail once it is full; add space, or delete disks or snapshots",
			int(100*float64(l.space.Allocated)/total), cli.Size(l.space.Free).Rounded())
	}
	return healthy, ""
}

// logCondition logs a pool's condition if that has changed.
func (inv *Inventory) logCondition(link *poolConn) {
	inv.mu.Lock()
	state, warning := link.condition(time.Now())
	changed := state != link.warned
	link.warned = state
	inv.mu.Unlock()
	name := zap.String("pool", link.config.Name)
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
