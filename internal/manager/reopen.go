package manager

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/target/api"
)

var errReopening = errors.New("its storage is being opened again")

// fileDisks is what the inventory asks the manager about the configuration's disks.
type fileDisks struct{ *Manager }

// Fault implements inventory.FileDisks.
func (m fileDisks) Fault(name string) error {
	if o := m.currentOutages()[name]; o != nil {
		return o.latestCause()
	}
	return nil
}

// Reopen implements inventory.FileDisks. It takes two changes, because the open store has the locks that a
// second opening needs. The disk keeps its identity and its reservations through both.
func (m fileDisks) Reopen(ctx context.Context, name string) error {
	ctx, release, err := m.takeTurn(ctx, nil)
	if err != nil {
		return err
	}
	defer release()
	i := slices.IndexFunc(m.plan.Stores, func(s config.Store) bool { return s.Name == name })
	if i < 0 {
		return api.NotFound.Errorf("a reload has removed the disk %q", name)
	}
	if err := m.checkReopenable(ctx, m.plan.Stores[i]); err != nil {
		return fmt.Errorf("the disk is left as it is: %w", err)
	}
	if m.outages[name] == nil {
		err = m.closeStore(ctx, name)
	}
	if err == nil {
		_, err = m.apply(m.ctx, m.plan, map[string]bool{name: true}, ReloadOptions{})
	}
	if err == nil {
		err = m.Fault(name)
	}
	if err != nil {
		return api.Unavailable.Errorf("the disk %q is still not ready: %v", name, err)
	}
	return nil
}

// checkReopenable refuses to close a store that could not be opened again. The open file of one that was
// deleted is the last copy of its data, and must not give way to an empty one.
func (m *Manager) checkReopenable(ctx context.Context, wanted config.Store) error {
	wanted.Create = false
	stateDir := m.plan.Server.StateDir
	checking := m.calls.start(wanted, nil, func() error {
		_, err := checkStore(wanted, stateDir)
		return err
	})
	await(ctx, reloadTimeout, []*call{checking})
	switch {
	case !checking.ended():
		return api.Unavailable.Errorf("the storage of %q has not answered; check it, and ask again", wanted.Name)
	case errors.Is(checking.err, imagelock.ErrInUse) && m.outages[wanted.Name] == nil: // The locks may be the server's own.
		return nil
	}
	return checking.err
}

// closeStore has the server go on without a store, and closes that.
func (m *Manager) closeStore(ctx context.Context, name string) error {
	c := m.newChange(m.plan, reloadTimeout)
	c.only, c.closing, c.warnings = map[string]bool{}, name, nil
	if err := c.prepare(ctx); err != nil {
		return c.abandon(err, nil)
	}
	applied, err := c.submit(ctx)
	if err != nil {
		return c.abandon(err, applied.Draining)
	}
	c.finish(applied)
	return nil
}
