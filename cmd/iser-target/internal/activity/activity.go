// Package activity turns a running server's counters into rates and latencies. [Measure] reports on one
// interval, for iser-target status, and a [Sampler] on one interval after another, for iser-target top.
package activity

import (
	"cmp"
	"slices"
	"time"

	"github.com/goiser/goiser/target"
)

// Rates is what a disk, a host or a session has done during an interval.
type Rates struct {
	Reads        float64 `json:"reads_per_second"`
	Writes       float64 `json:"writes_per_second"`
	BytesRead    float64 `json:"bytes_read_per_second"`
	BytesWritten float64 `json:"bytes_written_per_second"`
	Throttled    float64 `json:"throttled_per_second"`
	// Mean is the latency of reads, writes and flushes, or zero if there were none.
	Mean time.Duration `json:"mean_latency_ns"`
}

// IOPS returns the reads and writes per second.
func (a Rates) IOPS() float64 { return a.Reads + a.Writes }

// Throughput returns the bytes read and written per second.
func (a Rates) Throughput() float64 { return a.BytesRead + a.BytesWritten }

// activityBetween turns two readings of the counters into rates. If a counter has fallen, the disk was closed
// between the readings and its counters restarted, so they are counted from zero.
func activityBetween(was, now target.Counters, elapsed time.Duration) Rates {
	if now.Reads < was.Reads || now.Writes < was.Writes || now.BytesRead < was.BytesRead || now.BytesWritten < was.BytesWritten ||
		now.Throttled < was.Throttled || now.LatencySamples < was.LatencySamples || now.LatencySum < was.LatencySum {
		was = target.Counters{}
	}
	perSecond := func(n uint64) float64 { return float64(n) / elapsed.Seconds() }
	a := Rates{
		Reads: perSecond(now.Reads - was.Reads), Writes: perSecond(now.Writes - was.Writes),
		BytesRead: perSecond(now.BytesRead - was.BytesRead), BytesWritten: perSecond(now.BytesWritten - was.BytesWritten),
		Throttled: perSecond(now.Throttled - was.Throttled),
	}
	if samples := now.LatencySamples - was.LatencySamples; samples > 0 {
		a.Mean = (now.LatencySum - was.LatencySum) / time.Duration(samples)
	}
	return a
}

// Named is the activity of one disk or host.
type Named struct {
	Name string `json:"name"`
	Rates
	Limit target.Limit `json:"limit"`
}

// sortActivity sorts by measure, highest first, and then by name.
func sortActivity(all []Named, measure func(Rates) float64) {
	slices.SortFunc(all, func(a, b Named) int {
		return cmp.Or(cmp.Compare(measure(b.Rates), measure(a.Rates)), cmp.Compare(a.Name, b.Name))
	})
}

// hostActivity returns the hosts that are logged in or did I/O during the interval, with the most IOPS first.
func hostActivity(before, after target.Status, elapsed time.Duration) []Named {
	earlier := map[string]target.Counters{}
	for _, h := range before.Hosts {
		earlier[h.Name] = h.Counters
	}
	all := []Named{}
	for _, h := range after.Hosts {
		if h.Sessions > 0 || h.Counters != earlier[h.Name] {
			all = append(all, Named{h.Name, activityBetween(earlier[h.Name], h.Counters, elapsed), h.Limit})
		}
	}
	sortActivity(all, Rates.IOPS)
	return all
}

// diskActivity returns the disks that are served, with the most IOPS first.
func diskActivity(before, after target.Status, elapsed time.Duration) []Named {
	earlier, later := diskCounters(before), diskCounters(after)
	all, listed := []Named{}, map[string]bool{}
	for _, d := range slices.Concat(after.Disks, after.AddedDisks) {
		if !listed[d.Name] {
			all = append(all, Named{d.Name, activityBetween(earlier[d.Name], later[d.Name], elapsed), d.Limit})
		}
		listed[d.Name] = true
	}
	sortActivity(all, Rates.IOPS)
	return all
}

// diskCounters adds up each disk's traffic over its targets and transports. It fills only the counters that
// activityBetween reads.
func diskCounters(status target.Status) map[string]target.Counters {
	names := map[flow]string{}
	for _, d := range status.Disks {
		names[flow{Target: d.Target, LUN: d.LUN}] = d.Name
	}
	counters := map[string]target.Counters{}
	for _, t := range status.Traffic {
		name := cmp.Or(t.Exported, names[flow{Target: t.Target, LUN: t.LUN}])
		c := counters[name]
		switch t.Operation {
		case "read":
			c.Reads, c.BytesRead = c.Reads+t.Commands, c.BytesRead+t.Bytes
		case "write":
			c.Writes, c.BytesWritten = c.Writes+t.Commands, c.BytesWritten+t.Bytes
		}
		if t.Operation != "other" {
			c.LatencySamples, c.LatencySum = c.LatencySamples+t.Latency.Samples, c.LatencySum+t.Latency.Sum
		}
		c.Throttled += t.Throttled
		counters[name] = c
	}
	return counters
}

// Session is the activity of a session.
type Session struct {
	ID uint64 `json:"id"`
	Rates
}

// sessionActivity returns an entry for each of after.Sessions, in the same order.
func sessionActivity(before, after target.Status, elapsed time.Duration) []Session {
	earlier := map[uint64]target.Counters{}
	for _, s := range before.Sessions {
		earlier[s.ID] = s.Counters
	}
	all := []Session{}
	for _, s := range after.Sessions {
		all = append(all, Session{s.ID, activityBetween(earlier[s.ID], s.Counters, elapsed)})
	}
	return all
}
