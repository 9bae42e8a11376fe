package bench

import (
	"math/bits"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/goiser/goiser/initiator"
)

// Report is the result of a run. Scripts read its JSON form, so the names there never change.
type Report struct {
	Transport      string     `json:"transport"`
	Registration   string     `json:"registration,omitempty"`
	Pattern        string     `json:"rw"`
	Size           int64      `json:"bs"`
	Depth          int        `json:"depth"`
	SessionDepth   int        `json:"session_depth"`
	Jobs           int        `json:"jobs"`
	Seconds        float64    `json:"seconds"`
	Reads          int64      `json:"reads"`
	Writes         int64      `json:"writes"`
	Verified       int64      `json:"verified"`
	IOPS           float64    `json:"iops"`
	BytesPerSecond float64    `json:"bytes_per_second"`
	Latency        Latency    `json:"latency_us"`
	Breakdown      *Breakdown `json:"breakdown,omitempty"`
}

// Breakdown splits the latency into the time in the initiator's queue, on the wire and in the target, and
// between the status and the poll that returns the request.
type Breakdown struct {
	Clock     string   `json:"clock"`
	Queued    Latency  `json:"queued_us"`
	Remote    Latency  `json:"wire_and_target_us"`
	Unpolled  Latency  `json:"awaiting_poll_us"`
	Histogram []Bucket `json:"histogram"`
}

// Latency summarizes a distribution of latencies, in microseconds.
type Latency struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

// Bucket counts the I/Os that were faster than its bound, and not faster than the one before.
type Bucket struct {
	Below int64 `json:"below_us"`
	Count int64 `json:"count"`
}

func summarize(h *hdrhistogram.Histogram) Latency {
	us := func(ns int64) float64 { return float64(ns) / float64(time.Microsecond) }
	at := func(percentile float64) float64 { return us(h.ValueAtPercentile(percentile)) }
	return Latency{us(h.Min()), us(int64(h.Mean())), at(50), at(90), at(99), at(99.9), us(h.Max())}
}

// buckets regroups a histogram by powers of two.
func buckets(h *hdrhistogram.Histogram) []Bucket {
	power := func(ns int64) int { return bits.Len64(uint64(ns / int64(time.Microsecond))) }
	lowest := power(h.Min())
	all := make([]Bucket, power(h.Max())-lowest+1)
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

func (c *Config) report(info initiator.Info, t *tally) *Report {
	iops := float64(t.reads+t.writes) / t.elapsed.Seconds()
	report := &Report{
		Transport: string(info.Transport), Registration: string(info.Registration),
		Pattern: c.Pattern, Size: int64(c.Size), Depth: c.Depth, SessionDepth: info.Depth, Jobs: c.Jobs,
		Seconds: t.elapsed.Seconds(), Reads: t.reads, Writes: t.writes, Verified: t.verified,
		IOPS: iops, BytesPerSecond: iops * float64(c.Size), Latency: summarize(t.latency),
	}
	if p := t.phases; p != nil {
		report.Breakdown = &Breakdown{string(info.Clock), summarize(p.queued), summarize(p.remote), summarize(p.unpolled), buckets(t.latency)}
	}
	return report
}
