package manager

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// preview returns what a reload would report. It opens the storage that the plan adds and closes it
// again, and it creates and resizes nothing.
func (c *change) preview(ctx context.Context) (Report, error) {
	report, err := c.describe(ctx)
	if err != nil {
		return Report{}, c.abandon(err, nil)
	}
	await(ctx, reloadTimeout, c.closeExcept(c.next, c.stores, nil))
	return report, nil
}

func (c *change) describe(ctx context.Context) (Report, error) {
	for _, step := range []func(context.Context) error{c.open, c.grow, c.pretendToCreate} {
		if err := cmp.Or(step(ctx), context.Cause(ctx)); err != nil {
			return Report{}, err
		}
	}
	previewed, err := c.server.Preview(ctx, c.previewConfig())
	if err != nil {
		return Report{}, err
	}
	report := Report{Changes: slices.Concat(previewed.Lines, c.describeResizes(), previewed.Ended)}
	c.warnOfSwaps(previewed)
	for _, warning := range c.warnings {
		report.Warnings = append(report.Warnings, warning.Error())
	}
	return report, nil
}

// previewConfig is serverConfig, with another name for each file that would be created in place of one
// that has been served. A reload gives such a file a new identity, which a dry run must not store.
func (c *change) previewConfig() target.Config {
	server := c.serverConfig()
	for _, t := range server.Targets {
		for i, disk := range t.Disks {
			if disk.Backend == nil || c.next[disk.Name] != nil {
				continue
			}
			if isNew, _ := target.IsNew(server.StateDir, target.Disk{Name: disk.Name}); !isNew {
				t.Disks[i].Name += " (created anew)"
			}
		}
	}
	return server
}

// pretendToCreate checks the folder of each file that a reload would create, and gives its disk a
// backend that stands in for the file.
func (c *change) pretendToCreate(ctx context.Context) error {
	var checks []*call
	for _, wanted := range c.wanted.Stores {
		if c.mustCreate(wanted) {
			c.ready[wanted.Name] = &store{opened: wanted, backend: backend.NewNull(wanted.Size)}
			checks = append(checks, c.calls.start(wanted, nil, func() error { return checkFolder(wanted) }))
		}
	}
	await(ctx, c.timeout, checks)
	for _, check := range checks {
		if !check.ended() || check.err == nil {
			continue
		}
		delete(c.ready, check.store.Name)
		if err := c.fail(check.store, check.err); err != nil {
			return err
		}
	}
	return nil
}

// describeResizes has a line for each LUN whose served file a reload would grow or cut.
func (c *change) describeResizes() (lines []string) {
	resized := map[string]config.Store{}
	for _, wanted := range c.wanted.Stores {
		s := c.resizable(wanted)
		if s != nil && s == c.stores[wanted.Name] && (s.size < wanted.Size || s.size > wanted.Size && wanted.AllowShrink) {
			resized[wanted.Name] = wanted
		}
	}
	for _, t := range c.wanted.Server.Targets {
		for _, disk := range t.Disks {
			if wanted, found := resized[disk.Name]; found {
				lines = append(lines, fmt.Sprintf("resized LUN %d of %s from %d to %d bytes", disk.LUN, t.Name, c.ready[disk.Name].size, wanted.Size))
			}
		}
	}
	return lines
}
