package manager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/backend/rbd"
)

const readdRemedy = "remove the disk and reload, then add it again"

// drainings has a channel for each store that the server is still using, by name. The server closes the channel
// when it has finished with the store.
type drainings = map[string]<-chan struct{}

// change takes the manager from the stores that are open to those that a plan needs. Everything that it does
// before the server has accepted the plan can be undone.
type change struct {
	*Manager
	wanted   *config.Plan
	only     map[string]bool // If not nil, the only stores to open, create or resize.
	closing  string          // The name of a store to close although the plan has it, or empty.
	options  ReloadOptions
	timeout  time.Duration
	next     stores
	ready    stores           // The stores of next that are open. The others are served without a backend.
	faults   map[string]error // Why each of the others is not open, by name.
	seen     map[string]bool  // Which of the faulty stores have something at their path.
	undo     []func(drainings) *call
	overdue  []*call // Calls that timed out, and would change what is served if they succeed.
	warnings []error
}

func (m *Manager) newChange(plan *config.Plan, timeout time.Duration) *change {
	// A server started from a command line waits for its disks without a timeout.
	if plan.FilesAsFound && m.plan == nil {
		timeout = math.MaxInt64
	}
	m.calls.refreshMounts()
	maps.DeleteFunc(m.stores, func(_ string, s *store) bool { return s.opening.ended() && s.backend == nil })
	return &change{
		Manager: m, wanted: plan, timeout: timeout, next: stores{}, ready: stores{},
		faults: map[string]error{}, seen: map[string]bool{}, warnings: slices.Clone(plan.Warnings),
	}
}

func (c *change) mayTouch(wanted config.Store) bool { return c.only == nil || c.only[wanted.Name] }

// awaitsLinks reports whether a store's name may be wrong, because the symbolic links in its path could not be
// read. It is false during a retry, which has read them since.
func (c *change) awaitsLinks(wanted config.Store) bool { return wanted.Unresolved && c.only == nil }

func (c *change) warn(err error) { c.warnings = append(c.warnings, c.wanted.Explain(err)) }

func (c *change) await(ctx context.Context, calls []*call) {
	c.overdue = append(c.overdue, await(ctx, c.timeout, calls)...)
}

// prepare opens, creates and grows the stores that the plan needs. It opens existing stores first, so that it
// usually finds a reason to refuse the plan before it has written anything.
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
		case wanted.Name == c.closing:
			c.faults[wanted.Name], c.seen[wanted.Name] = errReopening, true
			continue
		case s != nil:
			refusal = cmp.Or(refusal, checkKept(s.opened, wanted))
		case !c.mayTouch(wanted):
			continue
		case c.awaitsLinks(wanted) && c.wanted.FilesAsFound:
			refusal = cmp.Or(refusal, wanted.Errorf("path", "the filesystem of %q does not answer; check it", wanted.Path))
			continue
		case c.awaitsLinks(wanted):
			c.leaveOut(wanted, fmt.Errorf("the filesystem of %q does not answer; check it", wanted.Path))
			continue
		default:
			s = c.openStore(wanted, false)
		}
		c.next[wanted.Name], openings = s, append(openings, s.opening)
	}
	c.await(ctx, openings)
	for _, wanted := range c.wanted.Stores {
		if c.next[wanted.Name] != nil {
			refusal = cmp.Or(refusal, c.handleOpenError(wanted, c.take(wanted)))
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
		c.seen[wanted.Name] = s.found != nil
		if s.found != nil && !isDisk(s.found) {
			return notADiskError{s.opening.err}
		}
		return s.opening.err
	}
	return nil
}

// notADiskError is the error of a path that leads to neither a file nor a block device.
type notADiskError struct{ error }

// handleOpenError decides what a failure to open a store means. It returns an error if the whole plan must be refused, and
// otherwise records why the disk is left out.
func (c *change) handleOpenError(wanted config.Store, err error) error {
	missing := wanted.Kind != config.RBD && errors.Is(err, fs.ErrNotExist)
	switch {
	case err == nil, missing && wanted.Create:
	case missing && !c.wanted.FilesAsFound:
		c.faults[wanted.Name], c.warnings = wanted.Missing(), append(c.warnings, wanted.Missing())
	case missing && wanted.IsDevice() && c.outages[wanted.Name] == nil:
		return wanted.Errorf("path", "there is no device %q; correct its name", wanted.Path)
	case wanted.Kind == config.RBD && !c.wanted.FilesAsFound:
		c.leaveOut(wanted, err)
	default:
		return c.fail(wanted, err)
	}
	return nil
}

// tolerates reports whether the plan may be applied without a faulty store. That is so at the start, and for a
// disk that is already down and whose settings have not changed. Any other fault makes a reload fail.
func (c *change) tolerates(wanted config.Store) bool {
	down := c.outages[wanted.Name]
	return c.plan == nil || down != nil && down.store.Source == wanted.Source && down.store.Settings == wanted.Settings
}

// fail leaves a store out if its fault is tolerated, and otherwise returns the plan's refusal.
func (c *change) fail(wanted config.Store, fault error) error {
	pathIsWrong := c.wanted.FilesAsFound && c.plan == nil &&
		(errors.Is(fault, fs.ErrNotExist) || errors.Is(fault, rbd.ErrNoImage) || errors.As(fault, new(notADiskError)))
	if pathIsWrong || !c.tolerates(wanted) {
		return wanted.Errorf("path", "%w", fault)
	}
	c.leaveOut(wanted, fault)
	return nil
}

// leaveOut records why a store's disk goes without a backend.
func (c *change) leaveOut(wanted config.Store, fault error) {
	c.faults[wanted.Name] = fault
	c.warn(wanted.Errorf("path", "LUN %d is not ready: %w", wanted.Disk.LUN, fault))
}

// checkAnyDisk refuses a command line of which no disk can be served.
func (c *change) checkAnyDisk() error {
	if !c.wanted.FilesAsFound || len(c.ready) > 0 || len(c.wanted.Pools) > 0 {
		return nil
	}
	first := c.wanted.Stores[0]
	return first.Errorf("path", "%w", c.faults[first.Name])
}

// mustCreate reports whether a store's file was found missing, and is to be created.
func (c *change) mustCreate(wanted config.Store) bool {
	return c.next[wanted.Name] == nil && c.faults[wanted.Name] == nil && wanted.Create && c.mayTouch(wanted)
}

func (c *change) create(ctx context.Context) (refusal error) {
	var creations []*call
	for _, wanted := range c.wanted.Stores {
		if !c.mustCreate(wanted) {
			continue
		}
		s := c.openStore(wanted, true)
		c.next[wanted.Name], creations = s, append(creations, s.opening)
		c.undo = append(c.undo, func(draining drainings) *call { return c.calls.start(wanted, draining[wanted.Name], s.undoCreate) })
	}
	c.await(ctx, creations)
	for _, creation := range creations {
		if err := c.take(creation.store); err != nil {
			refusal = cmp.Or(refusal, c.fail(creation.store, err))
		} else if s := c.ready[creation.store.Name]; s != nil && s.former != nil && s.former.IdentityFile() != "" {
			c.warn(creation.store.Errorf("path", "%q was missing, and has been created as a new, empty disk; the former disk's identity is kept in %q",
				creation.store.Path, s.former.IdentityFile()))
		}
	}
	return refusal
}
