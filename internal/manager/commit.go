package manager

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target"
)

// serverConfig returns the plan's configuration, with its backends.
func (c *change) serverConfig() target.Config {
	server := c.wanted.Server
	server.Logger, server.Targets = c.log, slices.Clone(server.Targets)
	server.GuardLUNs, server.AllowDegraded = !c.options.Force, true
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

// submit has the server apply the plan. If a store has opened, but stalls while the server is adding it, submit
// leaves it out and tries again. The store is served once it answers.
func (c *change) submit(ctx context.Context) (target.Change, error) {
	draining := drainings{}
	for timeout := applyTimeout; ; {
		bounded, cancel := context.WithTimeoutCause(ctx, timeout, errApplyTimedOut)
		applied, err := c.server.Apply(bounded, c.serverConfig())
		cancel()
		maps.Copy(draining, applied.Draining)
		if !errors.Is(err, errApplyTimedOut) {
			applied.Draining = draining
			return applied, err
		}
		if s := c.storeAtFault(err); s == nil {
			timeout *= 2
		} else {
			delete(c.ready, s.opened.Name)
			s.opening = &call{store: s.opened, done: draining[s.opened.Name], overdue: true}
			c.overdue = append(c.overdue, s.opening)
			c.warnUnanswered(s.opened)
		}
	}
}

// storeAtFault returns the open store that an error of the server's is about, or nil.
func (c *change) storeAtFault(err error) *store {
	if fault, ok := errors.AsType[*target.ConfigError](err); ok && len(fault.Path) == 4 {
		t, d := fault.Path[1].(int), fault.Path[3].(int)
		return c.ready[c.wanted.Server.Targets[t].Disks[d].Name]
	}
	return nil
}

func (c *change) warnUnanswered(wanted config.Store) {
	c.leaveOut(wanted, fmt.Errorf("the storage of %q has not answered; check it", wanted.Name))
}

// warnOfSwaps records what a forced reload does to logged-in hosts.
func (c *change) warnOfSwaps(applied target.Change) {
	for _, swap := range applied.Swaps {
		c.warnings = append(c.warnings, fmt.Errorf("--force switches %s; the host must rescan it, and must not write what it has cached", swap))
	}
}

// abandon undoes the change, and returns cause. It waits for the server to finish with a backend before closing
// it.
func (c *change) abandon(cause error, draining drainings) error {
	var calls []*call
	for _, undo := range c.undo {
		calls = append(calls, undo(draining))
	}
	calls = append(calls, c.closeExcept(c.next, c.stores, draining)...)
	await(context.Background(), reloadTimeout, calls)
	if errors.Is(cause, target.ErrLUNInUse) {
		cause = fmt.Errorf("%w. Give the new disk another LUN, or log the host out first, or run `iser-target reload --force`", cause)
	}
	errs := []error{c.wanted.Blame(cause)}
	for _, call := range calls {
		if call.ended() {
			errs = append(errs, call.err)
		}
	}
	return errors.Join(errs...)
}

// closeExcept starts to close the stores that kept does not have, each once the server has let go of it.
func (c *change) closeExcept(all, kept stores, draining drainings) (closings []*call) {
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
	report := Report{Changes: slices.Concat(applied.Lines, applied.Ended)}
	c.warnOfSwaps(applied)
	c.noteSizes()
	if c.cut(ctx) {
		again, err := c.server.Apply(ctx, c.serverConfig())
		if err != nil {
			c.warn(err)
		}
		report.Changes = append(report.Changes, again.Lines...)
	}
	c.review()
	c.adopt()
	for _, warning := range c.warnings {
		c.log.Warn("check the configuration", zap.Error(warning))
		report.Warnings = append(report.Warnings, warning.Error())
	}
	return report
}

// adopt makes the change's plan and stores the manager's.
func (c *change) adopt() {
	c.plan, c.stores = c.wanted, c.next
	c.noteOutages()
	c.catchUp(c.overdue)
}

// dropRejected closes the stores that the server was given but could not serve.
func (c *change) dropRejected(draining drainings) {
	var closings []*call
	for _, disk := range c.server.Status().Disks {
		if s := c.ready[disk.Name]; s != nil && disk.Health == target.HealthMissing {
			delete(c.ready, disk.Name)
			delete(c.next, disk.Name)
			delete(c.stores, disk.Name)
			c.seen[disk.Name] = s.found != nil
			c.leaveOut(s.opened, fmt.Errorf("cannot serve %q: %s", disk.Name, disk.Reason))
			closings = append(closings, c.calls.start(s.opened, draining[disk.Name], s.close))
		}
	}
	await(c.ctx, reloadTimeout, closings)
}

// awaitDropped closes the stores that the plan has dropped, and waits for the commands that were
// running on the disks that it has changed.
func (c *change) awaitDropped(ctx context.Context, draining drainings) {
	calls := c.closeExcept(c.stores, c.next, draining)
	for name, drained := range draining {
		if s := c.ready[name]; s != nil {
			calls = append(calls, &call{store: s.opened, done: drained})
		}
	}
	await(ctx, reloadTimeout, calls)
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
	for i, portal := range c.server.Status().Portals {
		if !portal.Up {
			c.warn(config.Key{"portal", i}.Errorf("the server goes on without it, and tries again every second: %s", portal.Reason))
		}
	}
	if stalled > 0 {
		c.warn(fmt.Errorf("disks that are stalled keep their sizes, and there are %d; `iser-target status` lists them", stalled))
	}
}
