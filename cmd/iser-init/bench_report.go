package main

import (
	"fmt"
	"io"
	"math/bits"
	"slices"
	"strings"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/goiser/goiser/internal/cli"
)

// benchReport is what bench prints. Its JSON form is promised.
type benchReport struct {
	Transport      string           `json:"transport"`
	Registration   string           `json:"registration,omitempty"`
	Pattern        string           `json:"rw"`
	Size           int64            `json:"bs"`
	Depth          int              `json:"depth"`
	SessionDepth   int              `json:"session_depth"`
	Jobs           int              `json:"jobs"`
	Seconds        float64          `json:"seconds"`
	Reads          int64            `json:"reads"`
	Writes         int64            `json:"writes"`
	Verified       int64            `json:"verified"`
	IOPS           float64          `json:"iops"`
	BytesPerSecond float64          `json:"bytes_per_second"`
	Latency        latencyReport    `json:"latency_us"`
	Breakdown      *breakdownReport `json:"breakdown,omitempty"`
}

type breakdownReport struct {
	Clock     string        `json:"clock"`
	Queued    latencyReport `json:"queued_us"`
	Remote    latencyReport `json:"wire_and_target_us"`
	Unpolled  latencyReport `json:"awaiting_poll_us"`
	Histogram []bucket      `json:"histogram"`
}

// latencyReport is in microseconds.
type latencyReport struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

// bucket counts the I/Os that were faster than its bound, and not faster than the one before.
type bucket struct {
	Below int64 `json:"below_us"`
	Count int64 `json:"count"`
}

func summarize(h *hdrhistogram.Histogram) latencyReport {
	us := func(ns int64) float64 { return float64(ns) / float64(time.Microsecond) }
	at := func(percentile float64) float64 { return us(h.ValueAtPercentile(percentile)) }
	return latencyReport{us(h.Min()), us(int64(h.Mean())), at(50), at(90), at(99), at(99.9), us(h.Max())}
}

// buckets regroups a histogram by powers of two.
func buckets(h *hdrhistogram.Histogram) []bucket {
	power := func(ns int64) int { return bits.Len64(uint64(ns / int64(time.Microsecond))) }
	lowest := power(h.Min())
	all := make([]bucket, power(h.Max())-lowest+1)
	for i := range all {
		all[i].Below = 1 << (lowest + i)
	}
	for _, bar := range h.Distribution() {
		if bar.Count > 0 {
			all[power(bar.From)-lowest].Count += bar.Count
		}
	}
	return all
}

func (r *benchReport) print(w io.Writer) error {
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
	row := func(name string, l latencyReport) {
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

func drawHistogram(out *strings.Builder, all []bucket, total int64) {
	const width = 50
	tallest := slices.MaxFunc(all, func(a, b bucket) int { return int(a.Count - b.Count) }).Count
	for _, b := range all {
		bar := strings.Repeat("█", int(b.Count*width/tallest))
		if bar == "" && b.Count > 0 {
			bar = "▏"
		}
		fmt.Fprintf(out, "%12s %6.2f%% %s\n", fmt.Sprintf("< %d µs", b.Below), 100*float64(b.Count)/float64(total), bar)
	}
}
