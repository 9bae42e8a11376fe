package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/activity"
	"github.com/goiser/goiser/cmd/iser-target/internal/clientflags"
	"github.com/goiser/goiser/internal/cli"
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a running server's disks, hosts, sessions and traffic",
		Long: `Show a running server's disks, reservations, hosts and sessions, and their rates and latencies over a
short interval. On this machine, only the user who runs the server, and root, may ask.`,
		Example: "  iser-target status --json --interval 0",
		Args:    cli.Args(),
	}
	connect := clientflags.Add(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON, with every counter")
	interval := cmd.Flags().Duration("interval", time.Second, "how long to measure rates; 0 for none")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		defer client.Close()
		r, err := activity.Measure(cmd.Context(), client, *interval)
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.WriteJSON(cmd.OutOrStdout(), r)
		}
		return r.Print(cmd.OutOrStdout())
	}
	return cmd
}
