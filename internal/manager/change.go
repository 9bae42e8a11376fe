package manager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target"
)

const readdRemedy = "remove the disk and reload, then add it again"

// change leads from the stores that are open to those of a plan. All that it does before the server
// has accepted the plan can be undone.
type change struct {
	*Manager
	wanted   *config.Plan
	patience time.Duration
	next     stores
	ready    stores // Those of next that are open. The server gets the others without a backend.
	undo     []func() *call
	overdue  []*call // Those whose success would change what is served.
	warnings []error
}

func (m *Manager) newChange(plan *config.Plan, patience time.Duration) *change {
	if plan.FilesAsFound && m.plan == nil { // A command line means its disks, or nothing.
		patience = math.MaxInt64
	}
	m.calls.refreshMounts()
	maps.DeleteFunc(m.stores, func(_ string, s *store) bool { return s.opening.ended() && s.backend == nil })
	return &change{Manager: m, wanted: plan, patience: patience, next: stores{}, ready: stores{}, warnings: slices.Clone(plan.Warnings)}
}

func (c *change) warn(err error) {
	if len(c.warnings) < config.MaxWarnings {
		err = c.wanted.Explain(err)
	}
	c.warnings = append(c.warnings, err)
}

func (c *change) await(ctx context.Context, calls []*call) {
	c.overdue = append(c.overdue, await(ctx, c.patience, calls)...)
}

// prepare opens, creates and grows what the plan needs. What exists comes first, so that most
// refusals precede any writing.
func (c *change) prepare(ctx context.Context) error {
	for _, step := range []func(context.Context) error{c.open, c.create, c.grow} {
		if err := cmp.Or(step(ctx), context.Cause(ctx)); err != nil {
			return err
		}
	}
	return nil
}

func (c *change) open(ctx context.Context) (refusal error) {
	var openings []*call
	for _, wanted := range c.wanted.Stores {
		s := c.stores[wanted.Name]
		switch {
		case s != nil:
			refusal = cmp.Or(refusal, checkKept(s.opened, wanted))
		case wanted.Unresolved:
			c.warn(wanted.Errorf("path", "the filesystem of %q does not answer, so its LUN is not ready; reload when it does", wanted.Path))
			continue
		default:
			s = c.openStore(wanted, 0)
		}
		c.next[wanted.Name], openings = s, append(openings, s.opening)
	}
	c.await(ctx, openings)
	for _, wanted := range c.wanted.Stores {
		if c.next[wanted.Name] != nil {
			refusal = cmp.Or(refusal, c.judge(wanted, c.take(wanted)))
		}
	}
	return refusal
}

func checkKept(was, wanted config.Store) error {
	switch {
	case wanted.Source != was.Source:
		return wanted.Errorf("path", "direct and the Ceph settings cannot change while %q is served; %s", wanted.Name, readdRemedy)
	case was.ReadOnly && !wanted.ReadOnly:
		return wanted.Errorf("read_only", "%q was opened read-only; %s", wanted.Name, readdRemedy)
	case wanted.Kind != config.File && wanted.Size != was.Size:
		return wanted.Errorf("path", "a %s disk cannot be resized; %s", wanted.Kind, readdRemedy)
	}
	return nil
}

// take makes a store ready if its opening has succeeded, and drops it if that has failed.
func (c *change) take(wanted config.Store) error {
	switch s := c.next[wanted.Name]; {
	case !s.opening.ended():
		c.warn(wanted.Errorf("path", "the storage of %q has not answered, so its LUN is not ready until it does", wanted.Name))
	case s.opening.err == nil:
		c.ready[wanted.Name] = s
	default:
		delete(c.next, wanted.Name)
		return s.opening.err
	}
	return nil
}

// judge returns the error of an opening if that refuses the whole plan.
func (c *change) judge(wanted config.Store, err error) error {
	missing := wanted.Kind != config.RBD && errors.Is(err, fs.ErrNotExist)
	switch {
	case err == nil, missing && wanted.Create:
	case missing && !c.wanted.FilesAsFound:
		c.warnings = append(c.warnings, wanted.Missing())
	case missing && wanted.IsDevice():
		return wanted.Errorf("path", "there is no device %q; correct its name", wanted.Path)
	case wanted.Kind == config.RBD && !c.wanted.FilesAsFound:
		c.warnings = append(c.warnings, fmt.Errorf("%q is not ready until a reload can open it: %w", wanted.Name, err))
	default:
		return wanted.Errorf("path", "%w", err)
	}
	return nil
}

func (c *change) create(ctx context.Context) (refusal error) {
	var creations []*call
	for _, wanted := range c.wanted.Stores {
		if c.next[wanted.Name] != nil || !wanted.Create || wanted.Unresolved {
			continue
		}
		s := c.openStore(wanted, wanted.Size)
		c.next[wanted.Name], creations = s, append(creations, s.opening)
		c.undo = append(c.undo, func() *call {
			return c.calls.start(wanted, nil, func() error {
				if s.backend == nil {
					return nil
				}
				return os.Remove(wanted.Path)
			})
		})
	}
	c.await(ctx, creations)
	for _, creation := range creations {
		if err := c.take(creation.store); err != nil {
			refusal = cmp.Or(refusal, creation.store.Errorf("path", "%w", err))
		}
	}
	return refusal
}

// serverConfig returns the plan's configuration, with its backends.
func (c *change) serverConfig() target.Config {
	server := c.wanted.Server
	server.Logger, server.Targets = c.log, slices.Clone(server.Targets)
	for i := range server.Targets {
		t := &server.Targets[i]
		t.Disks = slices.Clone(t.Disks)
		for j := range t.Disks {
			if s := c.ready[t.Disks[j].Name]; s != nil {
				t.Disks[j].Backend = s.backend
			}
		}
	}
	return server
}

// abandon undoes the change, and returns its cause. The server may still have some of the backends.
func (c *change) abandon(cause error, draining map[string]<-chan struct{}) error {
	var calls []*call
	for _, undo := range c.undo {
		calls = append(calls, undo())
	}
	calls = append(calls, c.closeExcept(c.next, c.stores, draining)...)
	await(context.Background(), reloadPatience, calls)
	errs := []error{c.wanted.Blame(cause)}
	for _, call := range calls {
		if call.ended() {
			errs = append(errs, call.err)
		}
	}
	return errors.Join(errs...)
}

// closeExcept starts to close the stores that kept does not have, each once the server has let go of it.
func (c *change) closeExcept(all, kept stores, draining map[string]<-chan struct{}) (closings []*call) {
	for name, s := range all {
		if kept[name] != s {
			closings = append(closings, c.calls.start(s.opened, draining[name], s.close))
		}
	}
	return closings
}

// finish does what had to wait until the server had accepted the plan. Only Stop cuts it short.
func (c *change) finish(applied target.Change) Report {
	ctx := c.ctx
	c.awaitDropped(ctx, applied.Draining)
	report := Report{Changes: applied.Lines}
	c.noteSizes()
	if c.cut(ctx) {
		again, err := c.server.Apply(ctx, c.serverConfig())
		if err != nil {
			c.warn(err)
		}
		report.Changes = append(report.Changes, again.Lines...)
	}
	c.review()
	c.plan, c.stores = c.wanted, c.next
	c.catchUp(c.overdue)
	for _, warning := range c.warnings {
		c.log.Warn("check the configuration", zap.Error(warning))
		report.Warnings = append(report.Warnings, warning.Error())
	}
	return report
}

// awaitDropped closes the stores that the plan has dropped, and waits for the commands that were
// running on the disks that it has changed.
func (c *change) awaitDropped(ctx context.Context, draining map[string]<-chan struct{}) {
	calls := c.closeExcept(c.stores, c.next, draining)
	for name, drained := range draining {
		if s := c.ready[name]; s != nil {
			calls = append(calls, &call{store: s.opened, done: drained})
		}
	}
	await(ctx, reloadPatience, calls)
	for _, call := range calls {
		switch {
		case !call.ended():
			c.warn(fmt.Errorf("the storage of %q has not finished what it was given before the change; that ends when it answers", call.store.Name))
		case call.err != nil:
			c.warn(call.err)
		}
	}
}

// review warns of the disks that are not as the plan wants them.
func (c *change) review() {
	served, stalled := c.noteSizes(), 0
	for _, wanted := range c.wanted.Stores {
		if c.ready[wanted.Name] == nil {
			continue
		}
		disk := served[wanted.Name]
		if disk.Health == target.HealthFailed {
			c.warn(wanted.Errorf("path", "the disk has failed: %s", disk.Reason))
		}
		if disk.Health == target.HealthStalled {
			stalled++
		}
		c.reviewSize(wanted, disk)
	}
	if stalled > 0 {
		c.warn(fmt.Errorf("disks that are stalled keep their sizes, and there are %d; `iser-target status` lists them", stalled))
	}
}
