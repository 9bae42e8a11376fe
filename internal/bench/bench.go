// Package bench measures a remote disk's IOPS, throughput and latency, for `iser-init bench`. Fill in a
// [Config] and call [Run]. Errors name that command's flags.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// Config describes a run. The caller checks what can be checked without the disk.
type Config struct {
	// Pattern is the name that the report gives the workload. Random and ReadPercent say what it is.
	Pattern     string
	Random      bool
	ReadPercent int
	// Size is the bytes in each I/O.
	Size cli.Size
	// Offset and Length are the range of the disk to use. A Length of zero reaches to its end.
	Offset, Length cli.Size
	// Each job has a session and an equal share of the range, and keeps Depth requests in flight.
	Jobs, Depth int
	// Threads is how many threads drive the jobs. It defaults to one for every two cores.
	Threads  int
	Duration time.Duration
	// FUA has each write made durable before it finishes.
	FUA bool
	// Verify checks that all that the run writes reads back.
	Verify bool
	// Breakdown adds the phases of the latency, and a histogram, to the report.
	Breakdown bool
}

// Run logs in to the disk at url and measures it. It overwrites the range unless ReadPercent is 100.
func Run(ctx context.Context, url string, options initiator.Options, c Config) (*Report, error) {
	w := workload{random: c.Random, fua: c.FUA, readPercent: uint64(c.ReadPercent), size: int64(c.Size), depth: c.Depth}
	options.Timestamps = c.Breakdown
	// The other cores are for the kernel's networking, and for a target on the same machine.
	threads := make([]*thread, min(c.Jobs, cmp.Or(c.Threads, max(runtime.GOMAXPROCS(0)/2, 1))))
	for i := range threads {
		threads[i] = &thread{tally: newTally(c.Breakdown), depth: c.Depth}
	}
	var info initiator.Info
	for i := range c.Jobs {
		t := threads[i%len(threads)]
		queue, err := t.open(ctx, url, int(c.Size)*c.Depth, options)
		if err != nil {
			return nil, err
		}
		defer queue.Close()
		info = queue.Info()
		if w.blocks, err = c.share(info); err != nil {
			return nil, err
		}
		w.offset = int64(c.Offset) + int64(i)*w.blocks*w.size
		t.jobs = append(t.jobs, newJob(queue, w, &t.tally, len(t.jobs)*c.Depth, c.Verify))
	}

	if err := runThreads(ctx, threads, c.Duration, c.Verify); err != nil {
		return nil, err
	}
	for _, t := range threads[1:] {
		threads[0].add(&t.tally)
	}
	return c.report(info, &threads[0].tally), nil
}

// runThreads returns when every thread has ended. The first to fail stops the others.
func runThreads(ctx context.Context, threads []*thread, duration time.Duration, verify bool) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var running sync.WaitGroup
	start := time.Now()
	for _, t := range threads {
		running.Go(func() {
			err := t.run(ctx, start, duration)
			if err == nil && verify {
				err = t.readBack(ctx)
			}
			if err != nil {
				fail(err)
			}
		})
	}
	running.Wait()
	return context.Cause(ctx)
}

// share returns how many I/Os fit in each job's part of the disk.
func (c *Config) share(info initiator.Info) (int64, error) {
	block, length := cli.Size(info.BlockSize), c.Length
	if length == 0 {
		length = cli.Size(info.Size) - c.Offset
	}
	blocks := int64(length/c.Size) / int64(c.Jobs)
	switch {
	case c.ReadPercent < 100 && info.ReadOnly:
		return 0, fmt.Errorf("%w; use --rw randread or --rw read", initiator.ErrReadOnly)
	case c.Size%block != 0 || c.Offset%block != 0:
		return 0, fmt.Errorf("the disk has blocks of %v; make --bs and --offset multiples of that", block)
	case length < 0 || length > cli.Size(info.Size)-c.Offset:
		return 0, fmt.Errorf("--offset and --length reach past the end of the disk, which has %v", cli.Size(info.Size))
	case blocks == 0:
		return 0, fmt.Errorf("%v of disk is too little for each job to have %v; lower --bs or --jobs", length, c.Size)
	case c.Verify && blocks < int64(c.Depth):
		return 0, fmt.Errorf("--verify keeps requests apart, and a job has room for only %d; lower --depth, --bs or --jobs", blocks)
	case c.Verify && length/c.Size > maxLedger:
		return 0, fmt.Errorf("--verify keeps track of at most %v at this --bs; limit the run with --length", maxLedger*c.Size)
	}
	return blocks, nil
}
