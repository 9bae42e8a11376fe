package main

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

func poolCommand() *cobra.Command {
	list := &cobra.Command{
		Use:   "list",
		Short: "List the pools and their space",
		Long: `List the pools. ALLOCATED and FREE are those of the filesystem or Ceph pool. PROVISIONED is the sum of
the disks' sizes, which may be more than the pool can hold.`,
		Args: cli.Args(),
	}
	ask := func(ctx context.Context, c *api.Client, _ []string) ([]api.Pool, error) { return c.Pools(ctx) }
	return group("pool", "Show where a running server keeps its disks",
		"A pool is a folder or a Ceph pool. It is named in the configuration file, or with serve --pool.",
		withAPI(list, ask, showPools))
}

func showPools(w io.Writer, pools []api.Pool) {
	display.Row(w, "NAME", "KIND", "ALLOCATED", "FREE", "PROVISIONED", "SNAPSHOTS")
	for _, p := range pools {
		snapshots := "no"
		if p.Snapshots {
			snapshots = "yes"
		}
		display.Row(w, p.Name, p.Kind, display.Size(p.Allocated), display.Size(p.Free), display.Size(p.Provisioned), snapshots)
	}
}
