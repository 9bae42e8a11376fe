package main

import (
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

// maxBlockSize only keeps --block-size within an int. The server decides which sizes are valid.
const maxBlockSize = 1 << 30

func diskCommand() *cobra.Command {
	return group("disk", "Manage a running server's disks",
		`Manage the disks in a running server's pools. The disks of the configuration are listed too, with the
owner "file"; those can be reopened, and are changed only in the configuration.`,
		diskCreateCommand(), diskListCommand(), diskShowCommand(), diskResizeCommand(), diskLimitCommand(),
		diskReopenCommand(), diskDeleteCommand())
}

func diskCreateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Create a thin disk, or clone a snapshot",
		Long: `Create a thin disk, or clone a snapshot. No host sees the disk until it is exported.

A clone shares its snapshot's space, has its own identity, and outlives the snapshot. Creating a disk
that exists as described is no error.`,
		Example: `  iser-target disk create base --size 20G
  iser-target disk create vm1 --from base@golden`,
		Args: cli.Args("NAME"),
	}
	var disk api.NewDisk
	var size, blockSize cli.Size
	flags := cmd.Flags()
	flags.Var(&size, "size", "the disk's `size`; a clone has that of its snapshot, unless this is larger")
	flags.StringVar(&disk.From, "from", "", "clone this `DISK@SNAPSHOT`")
	flags.StringVar(&disk.Pool, "pool", "", "the pool's `name` (default: the snapshot's, the only one, or the one called default)")
	flags.Var(&blockSize, "block-size", "the logical block `size`: 512 or 4096 (default: 512, or the snapshot's)")
	limit := addLimitFlags(cmd)
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) {
		switch {
		case !flags.Changed("size") && disk.From == "":
			return api.Disk{}, cli.Usagef("the disk needs a size or a source; give --size or --from")
		case flags.Changed("size") && size == 0:
			return api.Disk{}, cli.Usagef("--size is zero; give a size like 20G")
		case flags.Changed("block-size") && (blockSize == 0 || blockSize > maxBlockSize):
			return api.Disk{}, cli.Usagef("--block-size is %v; give 512 or 4096", blockSize)
		}
		disk.Name, disk.Size, disk.BlockSize, disk.Limit = args[0], int64(size), int(blockSize), limit.over(api.Limit{})
		return c.CreateDisk(ctx, disk)
	}, showDisk)
}

func diskListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the disks", Args: cli.Args()}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, _ []string) ([]api.Disk, error) { return c.Disks(ctx) }, showDisks)
}

func diskShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show NAME", Short: "Show a disk, its allocated space and its exports", Args: cli.Args("NAME")}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) { return c.Disk(ctx, args[0]) }, showDisk)
}

func diskResizeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "resize NAME --size SIZE",
		Short:   "Grow a disk",
		Long:    "Grow a disk, even while it is in use. Its hosts are told of the new size. A disk never shrinks.",
		Example: "  iser-target disk resize vm1 --size 40G",
		Args:    cli.Args("NAME"),
	}
	var size cli.Size
	cmd.Flags().Var(&size, "size", "the new `size`")
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) {
		if !cmd.Flags().Changed("size") {
			return api.Disk{}, cli.Usagef("no size is given; give --size")
		}
		return c.ResizeDisk(ctx, args[0], int64(size))
	}, showDisk)
}

func diskLimitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "limit NAME",
		Short: "Limit a disk's IOPS and bandwidth",
		Long: `Limit a disk's IOPS and bandwidth, across all its sessions. Commands over the limit wait, and none fails.
A limit that is not given stays as it is, and 0 removes one.`,
		Example: "  iser-target disk limit vm1 --iops 2000 --bandwidth 100M",
		Args:    cli.Args("NAME"),
	}
	limit := addLimitFlags(cmd)
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) {
		change, err := limit.change()
		if err != nil {
			return api.Disk{}, err
		}
		return c.LimitDisk(ctx, args[0], change)
	}, showDisk)
}

func diskReopenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reopen NAME",
		Short: "Recover a failed disk",
		Long: `Recover a failed disk by opening its storage again. Correct the cause first. Writes that a failed flush
has lost do not come back, so check the filesystem on the disk afterwards.`,
		Args: cli.Args("NAME"),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Disk, error) {
		return c.ReopenDisk(ctx, args[0])
	}, showDisk)
}

func diskDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "delete NAME",
		Aliases: []string{"remove"},
		Short:   "Delete a disk and its data",
		Long:    "Delete a disk and its data. It must have no exports and no snapshots. Deleting one that is absent is no error.",
		Args:    cli.Args("NAME"),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (removal, error) {
		_, lookup := c.Disk(ctx, args[0])
		return newRemoval("disk "+args[0], lookup), c.DeleteDisk(ctx, args[0])
	}, showRemoval)
}

func showDisks(w io.Writer, disks []api.Disk) {
	display.Row(w, "NAME", "OWNER", "POOL", "SIZE", "HEALTH", "LIMIT", "EXPORTED TO")
	for _, d := range disks {
		display.Row(w, d.Name, d.Owner, d.Pool, display.Size(d.Size), d.Health, display.Limit(d.Limit), formatHosts(d.Exports))
	}
}

func showDisk(w io.Writer, d api.Disk) {
	display.Field(w, "name", d.Name)
	display.Field(w, "owner", string(d.Owner))
	display.Field(w, "pool", d.Pool)
	display.Field(w, "size", fmt.Sprintf("%s (%d bytes)", display.Size(d.Size), d.Size))
	if d.Allocated != nil {
		display.Field(w, "allocated", display.Size(*d.Allocated))
	}
	display.Field(w, "block size", strconv.Itoa(d.BlockSize))
	display.Field(w, "serial", d.Serial)
	display.Field(w, "NAA", d.NAA)
	display.Field(w, "cloned from", d.From)
	display.Field(w, "created", display.Time(d.Created))
	display.Field(w, "limit", display.Limit(d.Limit))
	display.Field(w, "health", d.Health)
	display.Field(w, "reason", d.Reason)
	showExportsBelow(w, d.Exports)
}
