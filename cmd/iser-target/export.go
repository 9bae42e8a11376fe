package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

func exportCommand() *cobra.Command {
	return group("export", "Show a running server's disks to hosts",
		"An export shows a disk or a snapshot to one host. Nothing else grants access to a pool's disk.",
		exportAddCommand(), exportListCommand(), exportRemoveCommand())
}

// diskAndHost checks that the command line has exactly one disk, and --host.
func diskAndHost(cmd *cobra.Command, args []string) error {
	if err := cli.Args("DISK")(cmd, args); err != nil {
		return err
	}
	if !cmd.Flags().Changed("host") {
		return cli.Usagef("missing --host")
	}
	return nil
}

func exportAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add DISK --host NAME",
		Short: "Show a disk or a snapshot to a host",
		Long: `Show a disk to a host, and print a URL for each portal and transport. The server picks the LUN.

A snapshot, named DISK@NAME, is always read-only. A second host that writes needs --shared, and a cluster
filesystem or something else that keeps the two from corrupting the disk. Adding an export that exists is
no error, and prints its URLs again.`,
		Example: `  iser-target export add vm1 --host node1
  iser-target export add vm1@monday --host backup`,
		Args: diskAndHost,
	}
	var export api.NewExport
	cmd.Flags().StringVar(&export.Host, "host", "", "the host's `name`")
	cmd.Flags().BoolVar(&export.ReadOnly, "read-only", false, "refuse this host's writes")
	cmd.Flags().BoolVar(&export.Shared, "shared", false, "allow this host to write beside another")
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Export, error) {
		export.Disk = args[0]
		return c.AddExport(ctx, export)
	}, func(w io.Writer, added api.Export) {
		for _, url := range added.URLs {
			display.Row(w, url)
		}
		if len(added.URLs) == 0 {
			warn(cmd, fmt.Sprintf("the disk is exported as LUN %d, but no portal is up; see 'iser-target status'", added.LUN))
		}
	})
}

func exportListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list [DISK]", Short: "List the exports of a disk, or of all", Args: cobra.MaximumNArgs(1)}
	host := cmd.Flags().String("host", "", "list only the exports to the host of this `name`")
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) ([]api.Export, error) {
		exports, err := c.Exports(ctx)
		return slices.DeleteFunc(exports, func(e api.Export) bool {
			return *host != "" && e.Host != *host || len(args) > 0 && e.Disk != args[0]
		}), err
	}, showExports)
}

func exportRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "remove DISK --host NAME",
		Aliases: []string{"delete"},
		Short:   "Take a disk or a snapshot from a host",
		Long: `Take a disk or a snapshot from a host. The command succeeds only once that host's commands can no longer
touch the disk. If it fails because the storage does not answer, repeat it before you give the disk to
another host. Removing an export that is absent is no error.`,
		Args: diskAndHost,
	}
	name := cmd.Flags().String("host", "", "the host's `name`")
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (removal, error) {
		host, lookup := c.Host(ctx, *name)
		outcome := newRemoval("export of "+args[0]+" to "+*name, lookup)
		if lookup == nil {
			outcome.Existed = slices.ContainsFunc(host.Exports, func(e api.Export) bool { return e.Disk == args[0] })
		}
		return outcome, c.RemoveExport(ctx, args[0], *name)
	}, showRemoval)
}

func showExports(w io.Writer, exports []api.Export) {
	display.Row(w, "DISK", "HOST", "LUN", "ACCESS", "TARGET")
	for _, e := range exports {
		access := "read-write"
		if e.ReadOnly {
			access = "read-only"
		} else if e.Shared {
			access = "shared"
		}
		display.Row(w, e.Disk, e.Host, e.LUN, access, e.Target)
	}
}

func showExportsBelow(w io.Writer, exports []api.Export) {
	if len(exports) > 0 {
		fmt.Fprintln(w)
		showExports(w, exports)
	}
}

func formatHosts(exports []api.Export) string {
	hosts := make([]string, len(exports))
	for i, e := range exports {
		hosts[i] = e.Host
	}
	return strings.Join(hosts, ", ")
}
