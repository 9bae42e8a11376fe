package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/bench"
	"github.com/goiser/goiser/internal/cli"
)

const (
	maxJobs        = 1024
	maxBenchMemory = 1 << 30
)

// benchFlags holds the flags of bench.
type benchFlags struct {
	connection
	bench.Config
	destroy, wantJSON bool
}

func benchCommand() *cobra.Command {
	b := benchFlags{Config: bench.Config{Size: 4 << 10}}
	cmd := &cobra.Command{
		Use:   "bench URL",
		Short: "Measure a disk's IOPS, throughput and latency",
		Long: `Measure a disk's IOPS, throughput and latency.

Each job has its own session and its own share of the disk, and keeps --depth requests in flight.
Latency runs from submitting a request to getting it back.`,
		Example: `  iser-init bench iser+tcp://host/iqn.2026-01.com.example:disk/0 --rw randread --bs 4k --depth 32 --time 3s`,
		Args:    cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := b.complete(cmd.Flags().Changed("read-percent")); err != nil {
				return err
			}
			options, err := b.optionsFor(args[0])
			if err != nil {
				return err
			}
			report, err := bench.Run(cmd.Context(), args[0], options, b.Config)
			if err != nil {
				return err
			}
			if b.wantJSON {
				return cli.WriteJSON(cmd.OutOrStdout(), report)
			}
			return printBench(cmd.OutOrStdout(), report)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&b.Pattern, "rw", "randread", "the `pattern`: randread, randwrite, randrw, read, write or rw")
	flags.IntVar(&b.ReadPercent, "read-percent", 50, "the share of reads in randrw and rw")
	flags.Var(&b.Size, "bs", "the size of each I/O")
	flags.IntVar(&b.depth, "depth", 32, "requests in flight in each job")
	flags.IntVar(&b.Jobs, "jobs", 1, "sessions")
	flags.IntVar(&b.Threads, "threads", 0, "threads that share the sessions (default: one for every two cores)")
	flags.DurationVar(&b.Duration, "time", 3*time.Second, "how long to run")
	flags.Var(&b.Offset, "offset", "use the disk from this byte on")
	flags.Var(&b.Length, "length", "use this many bytes of the disk (default: to its end)")
	flags.BoolVar(&b.destroy, "destroy-data", false, "allow writes, which overwrite the disk")
	flags.BoolVar(&b.FUA, "fua", false, "have each write made durable before it finishes")
	flags.BoolVar(&b.Verify, "verify", false, "check that all that the run writes reads back")
	flags.BoolVar(&b.Breakdown, "breakdown", false, "split latency into its phases, and draw a histogram")
	flags.BoolVar(&b.wantJSON, "json", false, "print JSON")
	b.addFlags(cmd, oneShotFailAfter)
	return cmd
}

// complete checks what can be checked without the disk, and fills in the rest of the Config.
func (b *benchFlags) complete(mixGiven bool) error {
	b.Pattern = strings.ToLower(b.Pattern)
	direction, random := strings.CutPrefix(b.Pattern, "rand")
	reads, known := map[string]int{"read": 100, "write": 0, "rw": b.ReadPercent}[direction]
	var err error
	switch {
	case !known:
		err = cli.Usagef("unknown --rw %q; use randread, randwrite, randrw, read, write or rw", b.Pattern)
	case mixGiven && direction != "rw":
		err = cli.Usagef("--read-percent is for a mix; use it with --rw randrw or --rw rw")
	case reads < 0 || reads > 100:
		err = cli.Usagef("--read-percent is %d; use 0 to 100", reads)
	case reads < 100 && !b.destroy:
		err = cli.Usagef("--rw %s overwrites the disk; add --destroy-data if that is what you want", b.Pattern)
	case reads == 100 && b.Verify:
		err = cli.Usagef("--verify checks what the run writes; use it with a pattern that writes, such as --rw randrw")
	case reads == 100 && b.FUA:
		err = cli.Usagef("--fua is for writes; use it with a pattern that writes, such as --rw randwrite")
	case b.Duration <= 0:
		err = cli.Usagef("--time is %v; use a time like 3s", b.Duration)
	case b.Size == 0 || b.depth < 1:
		err = cli.Usagef("--bs and --depth must be above zero")
	case b.Jobs < 1 || b.Jobs > maxJobs:
		err = cli.Usagef("--jobs is %d; use 1 to %d", b.Jobs, maxJobs)
	case b.Threads < 0:
		err = cli.Usagef("--threads is %d; use 1 or more", b.Threads)
	case b.Jobs > 1 && b.isid != isid{}:
		err = cli.Usagef("sessions with the same --isid evict each other; drop it, or use one job")
	case int64(b.Size) > maxBenchMemory/int64(b.Jobs)/int64(b.depth):
		err = cli.Usagef("--bs × --depth × --jobs is over %v of buffers; lower one of them", cli.Size(maxBenchMemory))
	}
	b.Random, b.ReadPercent, b.Depth = random, reads, b.depth
	return err
}
