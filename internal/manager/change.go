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

	"github.com/goiser/goiser/internal/config"
)

const readdRemedy = "remove the disk and reload, then add it again"

// change leads from the stores that are open to those of a plan. All that it does before the server
// has accepted the plan can be undone.
type change struct {
	*Manager
	wanted   *config.Plan
	only     map[string]bool // If not nil, the only stores to open, create or resize.
	options  ReloadOptions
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

func (c *change) mayTouch(wanted config.Store) bool { return c.only == nil || c.only[wanted.Name] }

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
		case !c.mayTouch(wanted):
			continue
		case wanted.Unresolved && c.wanted.FilesAsFound:
			refusal = cmp.Or(refusal, wanted.Errorf("path", "the filesystem of %q does not answer; check it", wanted.Path))
			continue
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
		c.warnUnanswered(wanted)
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
		if c.next[wanted.Name] != nil || !wanted.Create || wanted.Unresolved || !c.mayTouch(wanted) {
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
