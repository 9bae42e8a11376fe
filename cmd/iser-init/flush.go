package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

func flushCommand() *cobra.Command {
	var conn connection
	cmd := &cobra.Command{
		Use:   "flush URL",
		Short: "Make every finished write to a remote disk durable",
		Args:  cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			disk, err := conn.dial(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer disk.Close()
			return flushDisk(cmd.Context(), disk)
		},
	}
	conn.addFlags(cmd, oneShotFailAfter)
	return cmd
}

func flushDisk(ctx context.Context, disk *initiator.Disk) error {
	if err := disk.Sync(ctx); err != nil {
		return fmt.Errorf("cannot flush: %w", err)
	}
	return nil
}
