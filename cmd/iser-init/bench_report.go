package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/bench"
	"github.com/goiser/goiser/internal/cli"
)

func printBench(w io.Writer, r *bench.Report) error {
	var out strings.Builder
	fmt.Fprintf(&out, "%s of %v over %s, depth %d", r.Pattern, cli.Size(r.Size), r.Transport, r.Depth)
	if r.SessionDepth < r.Depth {
		fmt.Fprintf(&out, " (the session takes %d at once)", r.SessionDepth)
	}
	if r.Jobs > 1 {
		fmt.Fprintf(&out, " in each of %d jobs", r.Jobs)
	}
	fmt.Fprintf(&out, "\n%.0f IOPS, %s/s: %d reads and %d writes in %.2f s\n",
		r.IOPS, cli.Size(r.BytesPerSecond).Rounded(), r.Reads, r.Writes, r.Seconds)
	if r.Verified > 0 {
		fmt.Fprintf(&out, "verified %d reads\n", r.Verified)
	}

	fmt.Fprintf(&out, "\n%-18s%9s%9s%9s%9s%9s%9s%9s\n", "latency, µs", "min", "mean", "p50", "p90", "p99", "p99.9", "max")
	row := func(name string, l bench.Latency) {
		fmt.Fprintf(&out, "%-18s %8.1f %8.1f %8.1f %8.1f %8.1f %8.1f %8.1f\n", name, l.Min, l.Mean, l.P50, l.P90, l.P99, l.P999, l.Max)
	}
	row("total", r.Latency)
	if b := r.Breakdown; b != nil {
		row("  queued", b.Queued)
		row("  wire and target", b.Remote)
		row("  awaiting poll", b.Unpolled)
		fmt.Fprintf(&out, "completions timed by the %s clock\n\n", b.Clock)
		drawHistogram(&out, b.Histogram, r.Reads+r.Writes)
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func drawHistogram(out *strings.Builder, all []bench.Bucket, total int64) {
	const width = 50
	tallest := slices.MaxFunc(all, func(a, b bench.Bucket) int { return int(a.Count - b.Count) }).Count
	for _, b := range all {
		bar := strings.Repeat("█", int(b.Count*width/tallest))
		if bar == "" && b.Count > 0 {
			bar = "▏"
		}
		fmt.Fprintf(out, "%12s %6.2f%% %s\n", fmt.Sprintf("< %d µs", b.Below), 100*float64(b.Count)/float64(total), bar)
	}
}
