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
	// lookPatience is how long a request that changes nothing waits for a pool.
	lookPatience = 2 * time.Second
	// openPatience is how long a start, a reload or a change waits for a pool to be opened.
	openPatience = 5 * time.Second
	// nearlyFullPercent is the share of a pool's space from which on the server warns.
	nearlyFullPercent = 85
)

// survey is an attempt to measure a pool, and first to open it if it is not open. A pool has one at a time.
type survey struct {
	began time.Time
	done  chan struct{}
}

// awaitSurvey starts a survey unless one is under way, and waits until that has ended or is older than patience.
func (inv *Inventory) awaitSurvey(ctx context.Context, link *poolLink, patience time.Duration) {
	inv.mu.Lock()
	if link.survey == nil && link.ctx.Err() == nil {
		link.survey = &survey{began: time.Now(), done: make(chan struct{})}
		link.users.Go(func() { inv.measure(link) })
	}
	s := link.survey
	inv.mu.Unlock()
	if s == nil {
		return
	}
	select {
	case <-s.done:
	case <-ctx.Done():
	case <-time.After(time.Until(s.began.Add(patience))):
	}
}

// surveyAll is awaitSurvey for all pools at once.
func (inv *Inventory) surveyAll(ctx context.Context, patience time.Duration) {
	var surveys sync.WaitGroup
	inv.mu.Lock()
	for _, p := range inv.pools {
		if link := p.link; link != nil {
			surveys.Go(func() { inv.awaitSurvey(ctx, link, patience) })
		}
	}
	inv.mu.Unlock()
	surveys.Wait()
}

// measure is the work of a survey. Nobody else sets the link's storage, so it may read that without the lock.
func (inv *Inventory) measure(link *poolLink) {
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
	close(link.survey.done)
	link.survey = nil
}

// condition is what the log last said of a pool.
type condition int

const (
	sound condition = iota
	nearlyFull
	unusable
	silent
)

// condition returns how a pool is doing, and the warning for that. It needs the inventory's mu.
func (l *poolLink) condition(now time.Time) (_ condition, warning string) {
	total := float64(l.space.Allocated) + float64(l.space.Free)
	switch {
	case l.survey != nil && now.Sub(l.survey.began) >= lookPatience, l.storage == nil && l.fault == nil:
		return silent, "it does not answer; check its storage"
	case l.fault != nil:
		return unusable, l.fault.Error()
	case total > 0 && 100*float64(l.space.Allocated) >= nearlyFullPercent*total:
		return nearlyFull, fmt.Sprintf("it is %d%% full, with %s free, and writes to its disks fail once it is full; add space, or delete disks or snapshots",
			int(100*float64(l.space.Allocated)/total), cli.Size(l.space.Free).Rounded())
	}
	return sound, ""
}

// logCondition logs a pool's condition if that has changed.
func (inv *Inventory) logCondition(link *poolLink) {
	inv.mu.Lock()
	state, warning := link.condition(time.Now())
	changed := state != link.warned
	link.warned = state
	inv.mu.Unlock()
	name := zap.String("pool", link.config.Name)
	switch {
	case !changed:
	case state == sound:
		inv.log.Info("a pool has come right", name)
	case state == nearlyFull:
		inv.log.Warn("a pool is nearly full", name, zap.String("reason", warning))
	default:
		inv.log.Error("a pool cannot be used, and the server goes on without it", name, zap.String("reason", warning))
	}
}
