package bench

import (
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// longestLatency is the top of a histogram's range.
const longestLatency = time.Hour

// tally is what was measured.
type tally struct {
	reads, writes, verified int64
	elapsed                 time.Duration
	latency                 *hdrhistogram.Histogram
	phases                  *phases // Nil without --breakdown.
}

// phases are the three parts of an I/O's latency.
type phases struct{ queued, remote, unpolled *hdrhistogram.Histogram }

func newTally(breakdown bool) tally {
	histogram := func() *hdrhistogram.Histogram { return hdrhistogram.New(1, int64(longestLatency), 2) }
	t := tally{latency: histogram()}
	if breakdown {
		t.phases = &phases{histogram(), histogram(), histogram()}
	}
	return t
}

func (t *tally) add(other *tally) {
	t.reads += other.reads
	t.writes += other.writes
	t.verified += other.verified
	t.elapsed = max(t.elapsed, other.elapsed)
	t.latency.Merge(other.latency)
	if t.phases != nil {
		t.phases.queued.Merge(other.phases.queued)
		t.phases.remote.Merge(other.phases.remote)
		t.phases.unpolled.Merge(other.phases.unpolled)
	}
}

func record(h *hdrhistogram.Histogram, d time.Duration) {
	_ = h.RecordValue(int64(min(max(d, 0), longestLatency))) // It is in range.
}
