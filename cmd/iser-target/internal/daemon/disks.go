package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/goiser/goiser/cmd/iser-target/internal/config"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/gotgt"
	"github.com/goiser/goiser/target/backend/rbd"
)

// disk is an open store.
type disk struct {
	backend backend.Backend
	opened  config.Store
	file    fs.FileInfo // of a file or a device, when it was opened
	// asked is the size in the latest plan.
	asked int64
}

// disks are the open stores, by name. One whose file is missing is left out.
type disks map[string]*disk

// closeExcept closes the disks that kept does not have.
func (d disks) closeExcept(kept disks) error {
	var errs []error
	for name, disk := range d {
		if kept[name] == nil {
			if err := disk.backend.Close(); err != nil {
				errs = append(errs, fmt.Errorf("closing %q: %w", name, err))
			}
		}
	}
	return errors.Join(errs...)
}

// change leads from the disks that are served to those of a plan. All that it does before the
// server has accepted the plan can be undone.
type change struct {
	plan      *config.Plan
	old, next disks
	undo      []func() error
	shrinking []config.Store
	warnings  []error
}

// prepare opens, creates and grows what a plan needs.
func prepare(old disks, plan *config.Plan) (*change, error) {
	c := &change{plan: plan, old: old, next: make(disks), warnings: slices.Clone(plan.Warnings)}
	// What exists comes first, so that most refusals precede any writing.
	if err := c.openAll(); err != nil {
		return nil, c.abandon(err)
	}
	for _, step := range []func(config.Store) error{c.create, c.resize} {
		for _, store := range plan.Stores {
			if err := step(store); err != nil {
				return nil, c.abandon(err)
			}
		}
	}
	return c, nil
}

// abandon undoes the change, and returns its cause.
func (c *change) abandon(cause error) error {
	errs := []error{c.plan.Blame(cause)}
	for _, undo := range slices.Backward(c.undo) {
		errs = append(errs, undo())
	}
	return errors.Join(append(errs, c.next.closeExcept(c.old))...)
}

func (c *change) warn(err error) { c.warnings = append(c.warnings, c.plan.Explain(err)) }

// openAll opens the new stores at once, since each that is unreachable takes its time to say so.
func (c *change) openAll() (refusal error) {
	opened, errs := make([]*disk, len(c.plan.Stores)), make([]error, len(c.plan.Stores))
	var wg sync.WaitGroup
	for i, store := range c.plan.Stores {
		if c.old[store.Name] == nil {
			wg.Go(func() { opened[i], errs[i] = openStore(store, 0) })
		}
	}
	wg.Wait()
	for i, store := range c.plan.Stores {
		missing := store.Kind != config.RBD && errors.Is(errs[i], fs.ErrNotExist)
		switch err := errs[i]; {
		case c.old[store.Name] != nil:
			refusal = cmp.Or(refusal, c.keep(store))
		case err == nil:
			c.next[store.Name] = opened[i]
		case missing && store.Create:
		case missing && !c.plan.FilesAsFound:
			c.warnings = append(c.warnings, store.Missing())
		case missing && store.IsDevice():
			refusal = cmp.Or(refusal, store.Errorf("path", "there is no device %q; correct its name", store.Path))
		case store.Kind == config.RBD && !c.plan.FilesAsFound:
			c.warnings = append(c.warnings, fmt.Errorf("%q is not ready until a reload can open it: %w", store.Name, err))
		default:
			refusal = cmp.Or(refusal, store.Errorf("path", "%w", err))
		}
	}
	return refusal
}

func (c *change) keep(store config.Store) error {
	name, served := store.Name, c.old[store.Name]
	const remedy = "remove the disk and reload, then add it again"
	switch was := served.opened; {
	case store.Source != was.Source:
		return store.Errorf("path", "direct and the Ceph settings cannot change while %q is served; %s", name, remedy)
	case was.ReadOnly && !store.ReadOnly:
		return store.Errorf("read_only", "%q was opened read-only; %s", name, remedy)
	case store.Kind != config.File && store.Size != was.Size:
		return store.Errorf("path", "a %s disk cannot be resized; %s", store.Kind, remedy)
	}
	if served.file != nil {
		if now, err := os.Stat(store.Path); err != nil || !os.SameFile(now, served.file) {
			c.warn(store.Errorf("path", "%q was removed or replaced, and the former file is still served; copy its data off, or %s", name, remedy))
		}
	}
	kept := *served
	kept.asked = store.Size
	c.next[name] = &kept
	return nil
}

func (c *change) create(store config.Store) error {
	if c.next[store.Name] != nil || !store.Create {
		return nil
	}
	created, err := openStore(store, store.Size)
	if err != nil {
		return store.Errorf("path", "%w", err)
	}
	c.next[store.Name] = created
	c.undo = append(c.undo, func() error { return os.Remove(store.Path) })
	return nil
}

func (c *change) resize(store config.Store) error {
	name, disk := store.Name, c.next[store.Name]
	if disk == nil || store.Kind != config.File || store.Size == 0 {
		return nil
	}
	file := disk.backend.(*backend.File)
	has, want := cli.Size(file.Size()), cli.Size(store.Size)
	switch {
	case has == want, c.plan.FilesAsFound && c.old[name] != nil:
	case c.plan.FilesAsFound || store.ReadOnly || !disk.file.Mode().IsRegular():
		c.warn(store.Errorf("size", "%q keeps its size of %v, not %v", name, has, want))
	case has < want:
		if err := file.Resize(store.Size); err != nil {
			return store.Errorf("size", "%w", err)
		}
		c.undo = append(c.undo, func() error { return file.Resize(int64(has)) })
	case store.AllowShrink:
		c.shrinking = append(c.shrinking, store)
	case c.old[name] == nil || c.old[name].asked == store.Size: // Nobody has just asked for a cut.
		c.warn(store.Errorf("size", "%q keeps its size of %v, not %v; correct the size", name, has, want))
	default:
		return store.Errorf("size", "cutting %q from %v to %v would lose the data at its end; correct the size, or add allow_shrink = true", name, has, want)
	}
	return nil
}

// shrink cuts files short. That cannot be undone, so it follows the server's acceptance.
func (c *change) shrink() {
	for _, store := range c.shrinking {
		if err := c.next[store.Name].backend.(*backend.File).Resize(store.Size); err != nil {
			c.warn(store.Errorf("size", "%w", err))
		}
	}
}

// serverConfig returns the plan's configuration, with its backends.
func (c *change) serverConfig() target.Config {
	server := c.plan.Server
	server.Targets = slices.Clone(server.Targets)
	for i := range server.Targets {
		t := &server.Targets[i]
		t.Disks = slices.Clone(t.Disks)
		for j := range t.Disks {
			if disk := c.next[t.Disks[j].Name]; disk != nil {
				t.Disks[j].Backend = disk.backend
			}
		}
	}
	return server
}

func openStore(store config.Store, createSize int64) (*disk, error) {
	d := &disk{opened: store, asked: store.Size}
	var err error
	switch store.Kind {
	case config.Memory:
		d.backend, err = backend.NewMemory(store.Size)
	case config.Null:
		d.backend = backend.NewNull(store.Size)
	case config.RBD:
		options := store.Ceph
		options.ReadOnly = store.ReadOnly
		d.backend, err = rbd.Open(store.Path, options)
	case config.Gotgt:
		d.backend, err = gotgt.Open(store.GotgtStore, store.Path, gotgt.Options{ReadOnly: store.ReadOnly})
	case config.File:
		d.backend, err = backend.OpenFile(store.Path, backend.FileOptions{ReadOnly: store.ReadOnly, Direct: store.Direct, CreateSize: createSize})
		if err != nil {
			break
		}
		if d.file, err = os.Stat(store.Path); err != nil {
			d.backend.Close()
		}
	}
	return d, err
}
