package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

const snapshotArgument = "DISK@NAME"

func snapshotCommand() *cobra.Command {
	return group("snapshot", "Manage snapshots of a running server's disks",
		`A snapshot is a read-only image of a disk at one instant, and is named DISK@NAME. It can be cloned with
disk create --from, and exported read-only. A folder needs reflinks for this, as XFS and Btrfs have.`,
		snapshotCreateCommand(), snapshotListCommand(), snapshotShowCommand(), snapshotRevertCommand(), snapshotDeleteCommand())
}

func snapshotCreateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create DISK@NAME...",
		Short: "Take snapshots of one or more disks at one instant",
		Long: `Take snapshots of one or more disks at one instant. Each has every write that was acknowledged before it.

I/O to the disks waits meanwhile. If they cannot all be held within 5 seconds, no snapshot is taken and
I/O goes on.`,
		Example: "  iser-target snapshot create db-data@monday db-log@monday",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return fmt.Errorf("missing %s", snapshotArgument)
			}
			return nil
		},
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, names []string) (api.TakenSnapshots, error) {
		return c.CreateSnapshots(ctx, names)
	}, func(w io.Writer, taken api.TakenSnapshots) {
		showSnapshots(w, taken.Snapshots)
		if taken.Pause > 0 { // The server pauses no I/O for a repeated request.
			fmt.Fprintf(w, "\nI/O was held for %v.\n", taken.Pause.Round(time.Microsecond))
		}
	})
}

func snapshotListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list [DISK]", Short: "List the snapshots of a disk, or of all", Args: cobra.MaximumNArgs(1)}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) ([]api.Snapshot, error) {
		return c.Snapshots(ctx, append(args, "")[0])
	}, showSnapshots)
}

func snapshotShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show DISK@NAME", Short: "Show a snapshot and its exports", Args: cli.Args(snapshotArgument)}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Snapshot, error) {
		return c.Snapshot(ctx, args[0])
	}, showSnapshot)
}

func snapshotRevertCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "revert DISK@NAME",
		Short: "Put a snapshot's content back on its disk",
		Long:  "Put a snapshot's content back on its disk, which must have no exports. What was written since is lost.",
		Args:  cli.Args(snapshotArgument),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) {
		return c.RevertSnapshot(ctx, args[0])
	}, showDisk)
}

func snapshotDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "delete DISK@NAME",
		Aliases: []string{"remove"},
		Short:   "Delete a snapshot",
		Long:    "Delete a snapshot, which must have no exports. Its clones stay. Deleting one that is absent is no error.",
		Args:    cli.Args(snapshotArgument),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (removal, error) {
		_, lookup := c.Snapshot(ctx, args[0])
		return newRemoval("snapshot "+args[0], lookup), c.DeleteSnapshot(ctx, args[0])
	}, showRemoval)
}

func showSnapshots(w io.Writer, snapshots []api.Snapshot) {
	display.Row(w, "NAME", "POOL", "SIZE", "CREATED", "EXPORTED TO")
	for _, s := range snapshots {
		display.Row(w, s.Name, s.Pool, display.Size(s.Size), display.Time(s.Created), formatHosts(s.Exports))
	}
}

func showSnapshot(w io.Writer, s api.Snapshot) {
	display.Field(w, "name", s.Name)
	display.Field(w, "pool", s.Pool)
	display.Field(w, "size", fmt.Sprintf("%s (%d bytes)", display.Size(s.Size), s.Size))
	display.Field(w, "created", display.Time(s.Created))
	showExportsBelow(w, s.Exports)
}
