package manager

import (
	"cmp"
	"context"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target"
)

// Configured sizes are compared with the size last seen, so a file that already has its size is not touched.

// resizable returns a store if the plan may set its size, and otherwise nil.
func (c *change) resizable(wanted config.Store) *store {
	if s := c.ready[wanted.Name]; s != nil && c.mayTouch(wanted) && s.isRegularFile() && wanted.Size != 0 && !wanted.ReadOnly && !c.wanted.FilesAsFound {
		return s
	}
	return nil
}

func (s *store) isResizing() bool { return s.resizing != nil && !s.resizing.ended() }

// grow enlarges the files that are too small, and refuses a cut that the plan does not allow.
func (c *change) grow(ctx context.Context) (refusal error) {
	asked := map[string]int64{}
	if c.plan != nil {
		for _, was := range c.plan.Stores {
			asked[was.Name] = was.Size
		}
	}
	var growths []*call
	for _, wanted := range c.wanted.Stores {
		switch s := c.resizable(wanted); {
		case s == nil:
		case s.isResizing() && s.resizing.store.Size == wanted.Size:
		case s.isResizing() && s.cutting:
			refusal = cmp.Or(refusal, wanted.Errorf("size", "%q is being cut to %v, which cannot be called off; keep that size until its storage has answered",
				wanted.Name, cli.Size(s.resizing.store.Size)))
		case s.size < wanted.Size && !c.options.DryRun:
			growths = append(growths, c.startGrow(s, wanted))
		case s.size > wanted.Size && !wanted.AllowShrink && c.stores[wanted.Name] == s && asked[wanted.Name] != wanted.Size:
			refusal = cmp.Or(refusal, wanted.Errorf("size", "cutting %q from %v to %v would lose the data at its end; correct the size, or add allow_shrink = true",
				wanted.Name, cli.Size(s.size), cli.Size(wanted.Size)))
		}
	}
	c.await(ctx, growths)
	for _, growth := range growths {
		if !growth.ended() || growth.err == nil {
			continue
		}
		s, wanted := c.ready[growth.store.Name], growth.store
		if err := wanted.Errorf("size", "%w", growth.err); c.tolerates(wanted) || s.failedSize == wanted.Size {
			s.failedSize = wanted.Size
			c.warn(err)
		} else {
			refusal = cmp.Or(refusal, err)
		}
	}
	return refusal
}

func (c *change) startGrow(s *store, wanted config.Store) *call {
	var had int64
	growth := c.calls.start(wanted, nil, func() error {
		had = s.file().Size()
		if had >= wanted.Size {
			return nil
		}
		return s.file().Resize(wanted.Size)
	})
	s.resizing, s.cutting = growth, false
	c.undo = append(c.undo, func(drainings) *call {
		s.resizing = nil
		// A growth that ends late stays, since a later reload may have served it by then.
		grown := growth.ended() && growth.err == nil && had < wanted.Size
		return c.calls.start(wanted, nil, func() error {
			if !grown {
				return nil
			}
			return s.file().Resize(had)
		})
	})
	return growth
}

// cut shortens the files that the plan allows it to, and reports whether there were any. That cannot
// be undone, so it follows the server's acceptance.
func (c *change) cut(ctx context.Context) bool {
	var cuts []*call
	for _, wanted := range c.wanted.Stores {
		if s := c.resizable(wanted); s != nil && s.size > wanted.Size && wanted.AllowShrink && (!s.isResizing() || !s.cutting) {
			s.resizing, s.cutting = c.calls.start(wanted, nil, func() error { return s.file().Resize(wanted.Size) }), true
			cuts = append(cuts, s.resizing)
		}
	}
	c.await(ctx, cuts)
	for _, cut := range cuts {
		if cut.ended() && cut.err != nil {
			c.warn(cut.store.Errorf("size", "%w", cut.err))
		}
	}
	return len(cuts) > 0
}

// noteSizes takes the stores' sizes from the server, and returns its disks by name. The server rounds a size down
// to whole blocks, so a known size that rounds to the server's is kept.
func (c *change) noteSizes() map[string]target.DiskStatus {
	served := map[string]target.DiskStatus{}
	for _, disk := range c.server.Status().Disks {
		served[disk.Name] = disk
		if s := c.ready[disk.Name]; s != nil && !serves(disk, s.size) {
			s.size = disk.Size
		}
	}
	return served
}

func serves(disk target.DiskStatus, size int64) bool {
	return disk.Size == size-size%int64(disk.BlockSize)
}

func (c *change) reviewSize(wanted config.Store, disk target.DiskStatus) {
	toldBefore := c.wanted.FilesAsFound && c.plan != nil
	if wanted.Kind == config.File && wanted.Size != 0 && !serves(disk, wanted.Size) && !toldBefore {
		c.warn(wanted.Errorf("size", "%q keeps its size of %v, not %v", wanted.Name, cli.Size(disk.Size), cli.Size(wanted.Size)))
	}
}
