package main

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

const (
	maxJobs        = 1024
	maxBenchMemory = 1 << 30
)

// benchmark is one run of bench.
type benchmark struct {
	connection
	pattern                                   string
	size, offset, length                      cli.Size
	duration                                  time.Duration
	jobs, threads, readPercent                int
	destroy, fua, verify, breakdown, wantJSON bool
}

func benchCommand() *cobra.Command {
	b := benchmark{size: 4 << 10}
	cmd := &cobra.Command{
		Use:   "bench URL",
		Short: "Measure a disk's IOPS, throughput and latency",
		Long: `Measure a disk's IOPS, throughput and latency.

Each job has its own session and its own share of the disk, and keeps --depth requests in flight.
Latency runs from submitting a request to getting it back.`,
		Example: `  iser-init bench iser+tcp://host/iqn.2026-01.com.example:disk/0 --rw randread --bs 4k --depth 32 --time 3s`,
		Args:    cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			w, err := b.workload(cmd.Flags().Changed("read-percent"))
			if err != nil {
				return err
			}
			report, err := b.run(cmd.Context(), args[0], w)
			if err != nil {
				return err
			}
			if b.wantJSON {
				return cli.WriteJSON(cmd.OutOrStdout(), report)
			}
			return report.print(cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&b.pattern, "rw", "randread", "the `pattern`: randread, randwrite, randrw, read, write or rw")
	flags.IntVar(&b.readPercent, "read-percent", 50, "the share of reads in randrw and rw")
	flags.Var(&b.size, "bs", "the size of each I/O")
	flags.IntVar(&b.depth, "depth", 32, "requests in flight in each job")
	flags.IntVar(&b.jobs, "jobs", 1, "sessions")
	flags.IntVar(&b.threads, "threads", 0, "threads that share the sessions (default: one for every two cores)")
	flags.DurationVar(&b.duration, "time", 3*time.Second, "how long to run")
	flags.Var(&b.offset, "offset", "use the disk from this byte on")
	flags.Var(&b.length, "length", "use this many bytes of the disk (default: to its end)")
	flags.BoolVar(&b.destroy, "destroy-data", false, "allow writes, which overwrite the disk")
	flags.BoolVar(&b.fua, "fua", false, "have each write made durable before it finishes")
	flags.BoolVar(&b.verify, "verify", false, "check that all that the run writes reads back")
	flags.BoolVar(&b.breakdown, "breakdown", false, "split latency into its phases, and draw a histogram")
	flags.BoolVar(&b.wantJSON, "json", false, "print JSON")
	b.addFlags(cmd, oneShotPatience)
	return cmd
}

// workload checks what can be checked without the disk.
func (b *benchmark) workload(mixGiven bool) (workload, error) {
	b.pattern = strings.ToLower(b.pattern)
	direction, random := strings.CutPrefix(b.pattern, "rand")
	reads, known := map[string]int{"read": 100, "write": 0, "rw": b.readPercent}[direction]
	var err error
	switch {
	case !known:
		err = cli.Usagef("unknown --rw %q; use randread, randwrite, randrw, read, write or rw", b.pattern)
	case mixGiven && direction != "rw":
		err = cli.Usagef("--read-percent is for a mix; use it with --rw randrw or --rw rw")
	case reads < 0 || reads > 100:
		err = cli.Usagef("--read-percent is %d; use 0 to 100", reads)
	case reads < 100 && !b.destroy:
		err = cli.Usagef("--rw %s overwrites the disk; add --destroy-data if that is what you want", b.pattern)
	case reads == 100 && b.verify:
		err = cli.Usagef("--verify checks what the run writes; use it with a pattern that writes, such as --rw randrw")
	case reads == 100 && b.fua:
		err = cli.Usagef("--fua is for writes; use it with a pattern that writes, such as --rw randwrite")
	case b.duration <= 0:
		err = cli.Usagef("--time is %v; use a time like 3s", b.duration)
	case b.size == 0 || b.depth < 1:
		err = cli.Usagef("--bs and --depth must be above zero")
	case b.jobs < 1 || b.jobs > maxJobs:
		err = cli.Usagef("--jobs is %d; use 1 to %d", b.jobs, maxJobs)
	case b.threads < 0:
		err = cli.Usagef("--threads is %d; use 1 or more", b.threads)
	case b.jobs > 1 && b.isid != isid{}:
		err = cli.Usagef("sessions with the same --isid evict each other; drop it, or use one job")
	case int64(b.size) > maxBenchMemory/int64(b.jobs)/int64(b.depth):
		err = cli.Usagef("--bs × --depth × --jobs is over %v of buffers; lower one of them", cli.Size(maxBenchMemory))
	}
	return workload{random: random, fua: b.fua, readPercent: uint64(reads), size: int64(b.size), depth: b.depth}, err
}

// share returns how many I/Os fit in each job's part of the disk.
func (b *benchmark) share(w workload, info initiator.Info) (int64, error) {
	block, length := cli.Size(info.BlockSize), b.length
	if length == 0 {
		length = cli.Size(info.Size) - b.offset
	}
	blocks := int64(length/b.size) / int64(b.jobs)
	switch {
	case w.readPercent < 100 && info.ReadOnly:
		return 0, fmt.Errorf("%w; use --rw randread or --rw read", initiator.ErrReadOnly)
	case b.size%block != 0 || b.offset%block != 0:
		return 0, fmt.Errorf("the disk has blocks of %v; make --bs and --offset multiples of that", block)
	case length < 0 || length > cli.Size(info.Size)-b.offset:
		return 0, fmt.Errorf("--offset and --length reach past the end of the disk, which has %v", cli.Size(info.Size))
	case blocks == 0:
		return 0, fmt.Errorf("%v of disk is too little for each job to have %v; lower --bs or --jobs", length, b.size)
	case b.verify && blocks < int64(b.depth):
		return 0, fmt.Errorf("--verify keeps requests apart, and a job has room for only %d; lower --depth, --bs or --jobs", blocks)
	case b.verify && length/b.size > maxLedger:
		return 0, fmt.Errorf("--verify keeps track of at most %v at this --bs; limit the run with --length", maxLedger*b.size)
	}
	return blocks, nil
}

func (b *benchmark) run(ctx context.Context, url string, w workload) (*benchReport, error) {
	options, err := b.optionsFor(url)
	if err != nil {
		return nil, err
	}
	options.Timestamps = b.breakdown
	// The other cores are for the kernel's networking, and for a target on the same machine.
	threads := make([]*thread, min(b.jobs, cmp.Or(b.threads, max(runtime.GOMAXPROCS(0)/2, 1))))
	for i := range threads {
		threads[i] = &thread{tally: newTally(b.breakdown), depth: b.depth}
	}
	var info initiator.Info
	for i := range b.jobs {
		t := threads[i%len(threads)]
		queue, err := t.open(ctx, url, int(b.size)*b.depth, options)
		if err != nil {
			return nil, err
		}
		defer queue.Close()
		info = queue.Info()
		if w.blocks, err = b.share(w, info); err != nil {
			return nil, err
		}
		w.offset = int64(b.offset) + int64(i)*w.blocks*w.size
		t.jobs = append(t.jobs, newJob(queue, w, &t.tally, len(t.jobs)*b.depth, b.verify))
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var running sync.WaitGroup
	start := time.Now()
	for _, t := range threads {
		running.Go(func() {
			err := t.run(ctx, start, b.duration)
			if err == nil && b.verify {
				err = t.readBack(ctx)
			}
			if err != nil {
				fail(err)
			}
		})
	}
	running.Wait()
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	for _, t := range threads[1:] {
		threads[0].add(&t.tally)
	}
	return b.report(info, &threads[0].tally), nil
}

func (b *benchmark) report(info initiator.Info, t *tally) *benchReport {
	iops := float64(t.reads+t.writes) / t.elapsed.Seconds()
	report := &benchReport{
		Transport: string(info.Transport), Registration: string(info.Registration),
		Pattern: b.pattern, Size: int64(b.size), Depth: b.depth, SessionDepth: info.Depth, Jobs: b.jobs,
		Seconds: t.elapsed.Seconds(), Reads: t.reads, Writes: t.writes, Verified: t.verified,
		IOPS: iops, BytesPerSecond: iops * float64(b.size), Latency: summarize(t.latency),
	}
	if p := t.phases; p != nil {
		report.Breakdown = &breakdownReport{string(info.Clock), summarize(p.queued), summarize(p.remote), summarize(p.unpolled), buckets(t.latency)}
	}
	return report
}
