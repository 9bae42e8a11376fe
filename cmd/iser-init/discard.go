package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

func discardCommand() *cobra.Command {
	var conn connection
	var offset, length cli.Size
	var zero, destroy bool
	cmd := &cobra.Command{
		Use:   "discard URL",
		Short: "Free a range of a remote disk, or zero it",
		Long: `Free a range of a remote disk, or zero it.

What a discarded range reads as is up to the disk; --zero makes sure of zeros.`,
		Example: "  iser-init discard --offset 1M --length 16M iser+tcp://host/iqn.2026-01.com.example:disk/0",
		Args:    cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			toEnd := !cmd.Flags().Changed("length")
			if toEnd && !destroy {
				return cli.Usagef("this would discard everything to the end of the disk; give --length, or add --destroy-data")
			}
			disk, err := conn.dial(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer disk.Close()
			size, block := cli.Size(disk.Size()), cli.Size(disk.Info().BlockSize)
			if toEnd {
				length = size - offset
			}
			erase := disk.Discard
			switch {
			case disk.Info().ReadOnly:
				return fmt.Errorf("%w; have the target serve it writable", initiator.ErrReadOnly)
			case offset > size || length > size-offset:
				return fmt.Errorf("--offset and --length reach past the end of the disk, which has %v", size)
			case offset%block != 0 || length%block != 0:
				return fmt.Errorf("the disk has blocks of %v; make --offset and --length multiples of that", block)
			case zero:
				erase = disk.WriteZeroes
			case !disk.Info().Thin:
				return errors.New("the disk is not thin, so it cannot free space; add --zero to overwrite the range")
			}
			if err := erase(cmd.Context(), int64(offset), int64(length)); err != nil {
				return fmt.Errorf("cannot discard: %w", err)
			}
			return flushDisk(cmd.Context(), disk)
		},
	}
	flags := cmd.Flags()
	flags.Var(&offset, "offset", "start at this byte")
	flags.Var(&length, "length", "discard this many bytes")
	flags.BoolVar(&destroy, "destroy-data", false, "without --length, discard to the end of the disk")
	flags.BoolVar(&zero, "zero", false, "make the range read as zeros; works on every disk")
	conn.addFlags(cmd, oneShotFailAfter)
	return cmd
}
