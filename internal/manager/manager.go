// Package manager runs a server from a [config.Plan]. It opens, resizes and closes the storage that the plan
// names. Call [Manager.Start] once, [Manager.Reload] to apply a new plan as a difference from the last, and
// [Manager.Stop] at the end.
//
// Any call into storage can block for ever, so each is made in the background (calls.go). A change waits only for
// the storage that it touches, and goes on without any that does not answer. The manager keeps checking a disk
// that is down, and serves it when it recovers (outage.go).
//
// The objects of the management API belong to the inventory, which the manager starts, reloads and stops.
package manager

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/inventory"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
)

const (
	// A change stops waiting when no storage has answered for reloadTimeout. A start waits longer,
	// since a host that logs in and finds its disk not ready may not check it again.
	reloadTimeout = 3 * time.Second
	startTimeout  = 20 * time.Second
	// applyTimeout is how long the server gets to add the stores that have been opened for it.
	applyTimeout = 5 * time.Second
	// supersedeAfter is how long a reload waits for an earlier one before it cancels that.
	supersedeAfter = 10 * time.Second
)

var (
	errStopping      = errors.New("the server is stopping; start it again")
	errApplyTimedOut = errors.New("the server could not take it up in time")
	errSuperseded    = errors.New("a later reload took this one's place")
)

// Loader reads the configuration as it is now, and follows links with the given function.
type Loader func(config.Readlink) (*config.Plan, error)

// Report says what a reload did.
type Report struct {
	Changes  []string `json:"changes"`
	Warnings []string `json:"warnings"`
}

// ReloadOptions say how to reload.
type ReloadOptions struct {
	// Force allows another disk behind a LUN that a host is logged in to, for this reload only.
	Force bool
	// DryRun reports what the reload would do, and changes nothing.
	DryRun bool
	// Accepted, if not nil, gets the plan once the reload or dry run has succeeded, and before another can start.
	Accepted func(*config.Plan)
}

// Manager is a server and its open storage. It is safe for concurrent use.
type Manager struct {
	load   Loader
	log    *zap.Logger
	links  *links
	calls  *calls
	server *target.Server

	inventory *inventory.Inventory

	ctx     context.Context // It ends at Stop.
	stop    context.CancelCauseFunc
	retries sync.WaitGroup

	mu            sync.Mutex
	cancelCurrent context.CancelCauseFunc // It cancels the change that has the turn.
	// outages has the plan's stores that are not open, by name. It is replaced, never changed, and
	// only by whoever has the turn, who may therefore read it without the lock.
	outages map[string]*outage

	// turn is a lock that can be waited for with a context. A change has the turn while its token is in the
	// channel, and may then use the fields below.
	turn   chan struct{}
	plan   *config.Plan
	stores stores
}

// New returns a manager that serves nothing yet.
func New(load Loader, log *zap.Logger) *Manager {
	m := &Manager{load: load, log: log, links: newLinks(), calls: newCalls(), turn: make(chan struct{}, 1)}
	m.ctx, m.stop = context.WithCancelCause(context.Background())
	m.inventory = inventory.New(inventory.Options{Logger: log, FileDisks: fileDisks{m}, OpenPool: pool.Open})
	return m
}

// Load returns the plan that the configuration describes now.
func (m *Manager) Load(ctx context.Context) (*config.Plan, error) {
	var plan *config.Plan
	loaded := make(chan error, 1)
	go func() {
		var err error
		plan, err = m.load(m.links.reader())
		loaded <- err
	}()
	select {
	case err := <-loaded:
		return plan, err
	case <-ctx.Done():
		return nil, fmt.Errorf("the configuration could not be read: %w", context.Cause(ctx))
	}
}

// Start serves a plan. Once the portals listen it calls confirm, whose error stops the server again.
// A disk or a portal with a fault is left out until it recovers. If Start fails, no disk has been
// created or resized.
func (m *Manager) Start(ctx context.Context, plan *config.Plan, confirm func() error) error {
	m.turn <- struct{}{}
	defer func() { <-m.turn }()
	c := m.newChange(plan, startTimeout)
	err := c.prepareStart(ctx)
	if err == nil {
		m.server, err = c.startServer(ctx)
	}
	if err == nil {
		c.dropRejected(nil)
		if err = c.checkAnyDisk(); err == nil {
			err = confirm()
		}
		if err != nil {
			m.inventory.Stop()
			err = errors.Join(err, m.server.Close(), m.inventory.Close())
		}
	}
	if err != nil {
		return c.abandon(err, nil)
	}
	c.finish(target.Change{})
	m.retries.Go(m.watchOutages)
	return nil
}

// startServer starts the server, which answers no login until it has the inventory's hosts and exports.
func (c *change) startServer(ctx context.Context) (*target.Server, error) {
	settings := c.serverConfig()
	settings.Prepare = func(server *target.Server) error {
		err := c.inventory.Start(ctx, server, c.wanted)
		if err != nil {
			c.inventory.Stop()
		}
		return err
	}
	server, err := target.Start(settings)
	if err != nil {
		_ = c.inventory.Close() // It has served nothing, and the first error is the one to report.
		return nil, err
	}
	return server, nil
}

// prepareStart is prepare before there is a server to hold the state directory.
func (c *change) prepareStart(ctx context.Context) error {
	// Creating a file sets its former state aside, which must not happen under another server.
	if _, err := os.Stat(c.wanted.Server.StateDir); !errors.Is(err, fs.ErrNotExist) {
		lock, err := diskstate.Lock(c.wanted.Server.StateDir)
		if err != nil {
			return config.Key{"state_dir"}.Errorf("%w", err)
		}
		defer lock.Close()
	}
	if err := c.prepare(ctx); err != nil {
		return err
	}
	return c.checkAnyDisk()
}

// Server returns the server, once Start has succeeded.
func (m *Manager) Server() *target.Server { return m.server }

// Inventory returns the objects of the management API. It refuses changes until Start has succeeded.
func (m *Manager) Inventory() *inventory.Inventory { return m.inventory }

// Reload applies the configuration as it is now: all of it or, with an error, nothing.
func (m *Manager) Reload(ctx context.Context, options ReloadOptions) (Report, error) {
	var supersede <-chan time.Time
	if !options.DryRun { // A dry run never cancels a real one.
		supersede = time.After(supersedeAfter)
	}
	ctx, release, err := m.takeTurn(ctx, supersede)
	if err != nil {
		return Report{}, err
	}
	defer release()
	plan, err := m.Load(ctx)
	if err != nil {
		return Report{}, err
	}
	if key := needsRestart(m.plan, plan); key != "" {
		return Report{}, plan.Explain(config.Key{key}.Errorf("cannot change while the server runs; put it back, or restart"))
	}
	pools, err := m.inventory.BeginReload(plan, options.Force)
	if err != nil {
		return Report{}, err
	}
	report, err := m.apply(ctx, plan, nil, options)
	if err != nil {
		pools.Abandon()
		return Report{}, err
	}
	report.Changes = append(report.Changes, pools.Changes...)
	if options.DryRun {
		pools.Abandon()
	} else {
		report.Warnings = append(report.Warnings, pools.Commit(m.ctx)...)
	}
	if options.Accepted != nil {
		options.Accepted(plan)
	}
	return report, nil
}

func needsRestart(running, next *config.Plan) (key string) {
	switch {
	case next.Server.StateDir != running.Server.StateDir:
		return "state_dir"
	case next.Metrics != running.Metrics:
		return "metrics"
	case next.Pprof != running.Pprof:
		return "pprof"
	}
	return ""
}

// takeTurn waits until no other change is in progress. If supersede fires first, it cancels that change and keeps
// waiting. The context that it returns also ends at Stop.
func (m *Manager) takeTurn(ctx context.Context, supersede <-chan time.Time) (_ context.Context, release func(), err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	unlink := context.AfterFunc(m.ctx, func() { cancel(errStopping) })
	for m.ctx.Err() == nil && ctx.Err() == nil {
		select {
		case m.turn <- struct{}{}:
			m.mu.Lock()
			defer m.mu.Unlock()
			m.cancelCurrent = cancel
			return ctx, func() {
				unlink()
				cancel(nil)
				<-m.turn
			}, nil
		case <-supersede:
			m.mu.Lock()
			if m.cancelCurrent != nil {
				m.cancelCurrent(errSuperseded)
			}
			m.mu.Unlock()
			supersede = time.After(supersedeAfter)
		case <-ctx.Done():
		}
	}
	unlink()
	cancel(errStopping)
	return nil, nil, context.Cause(ctx)
}

// apply touches only the storage of the named stores, or with nil that of all.
func (m *Manager) apply(ctx context.Context, plan *config.Plan, only map[string]bool, options ReloadOptions) (Report, error) {
	c := m.newChange(plan, reloadTimeout)
	c.only, c.options = only, options
	if options.DryRun {
		return c.preview(ctx)
	}
	if err := c.prepare(ctx); err != nil {
		return Report{}, c.abandon(err, nil)
	}
	if c.retryOpenedNothing() {
		c.adopt()
		return Report{}, nil
	}
	applied, err := c.submit(ctx)
	if err != nil {
		return Report{}, c.abandon(err, applied.Draining)
	}
	c.dropRejected(applied.Draining)
	if c.retryOpenedNothing() {
		c.adopt()
		return Report{}, nil
	}
	return c.finish(applied), nil
}

// retryOpenedNothing reports whether the change was for certain stores only, and none of them is open.
func (c *change) retryOpenedNothing() bool {
	for name := range c.only {
		if c.ready[name] != nil {
			return false
		}
	}
	return c.only != nil
}

// Stop asks the initiators to log out, and waits for them until ctx ends. It then flushes and closes
// the disks, however long their storage takes.
func (m *Manager) Stop(ctx context.Context) error {
	m.stop(errStopping)
	m.turn <- struct{}{} // It is never released.
	m.retries.Wait()
	m.inventory.Stop()
	errs := []error{m.server.Shutdown(ctx), m.inventory.Close()}
	var closing []*call
	for _, s := range m.stores {
		if s.opening.ended() {
			closing = append(closing, m.calls.start(s.opened, nil, s.close))
		}
	}
	for _, c := range closing {
		<-c.done
		errs = append(errs, c.err)
	}
	await(context.Background(), reloadTimeout, m.calls.unfinished()) // Such as the closing of a dropped store.
	return errors.Join(errs...)
}
