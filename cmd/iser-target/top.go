package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/activity"
	"github.com/goiser/goiser/cmd/iser-target/internal/clientflags"
	"github.com/goiser/goiser/cmd/iser-target/internal/top"
	"github.com/goiser/goiser/internal/cli"
)

// minTopInterval keeps top from putting a noticeable load on the server.
const minTopInterval = 100 * time.Millisecond

func topCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show the busiest disks and hosts, live",
		Long: `Show the busiest disks and hosts of a running server. In a terminal, the screen is drawn again after each
interval until you press q. With --count or --json, or into a pipe, it prints one interval after another
and leaves no row out.

THROTTLED/S is the commands that a limit has made wait. MEAN is the latency of reads, writes and flushes,
that wait included.`,
		Example: `  iser-target top
  iser-target top --sort throughput --count 5 --json`,
		Args: cli.Args(),
	}
	connect := clientflags.Add(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object for each interval")
	interval := cmd.Flags().Duration("interval", time.Second, "how long to measure for each screen")
	count := cmd.Flags().Uint("count", 1, "print this `number` of intervals; 0 for no end")
	order := cmd.Flags().String("sort", "iops", "the `measure` that orders the rows: iops, throughput or latency")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		measure := activity.SortKey(*order)
		switch {
		case measure == nil:
			return cli.Usagef("cannot sort by %q; use iops, throughput or latency", *order)
		case *interval < minTopInterval:
			return cli.Usagef("--interval is too short; give at least %v", minTopInterval)
		}
		client, err := connect()
		if err != nil {
			return err
		}
		defer client.Close()
		s, err := activity.NewSampler(cmd.Context(), client, *interval, measure)
		if err != nil {
			return err
		}
		if !*asJSON && !cmd.Flags().Changed("count") && top.OutputIsTerminal() {
			return top.Watch(cmd.Context(), s)
		}
		return top.Print(cmd.Context(), cmd.OutOrStdout(), s, *count, *asJSON)
	}
	return cmd
}
