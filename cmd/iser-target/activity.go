package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// activity is what a disk, a host or a session has done during an interval.
type activity struct {
	Reads        float64 `json:"reads_per_second"`
	Writes       float64 `json:"writes_per_second"`
	BytesRead    float64 `json:"bytes_read_per_second"`
	BytesWritten float64 `json:"bytes_written_per_second"`
	Throttled    float64 `json:"throttled_per_second"`
	// Mean is the latency of reads, writes and flushes, or zero if there were none.
	Mean time.Duration `json:"mean_latency_ns"`
}

func (a activity) iops() float64       { return a.Reads + a.Writes }
func (a activity) throughput() float64 { return a.BytesRead + a.BytesWritten }

// activityBetween takes counters that have fallen to have started again, as those of a disk do that was closed meanwhile.
func activityBetween(was, now target.Counters, elapsed time.Duration) activity {
	if now.Reads < was.Reads || now.Writes < was.Writes || now.BytesRead < was.BytesRead || now.BytesWritten < was.BytesWritten ||
		now.Throttled < was.Throttled || now.LatencySamples < was.LatencySamples || now.LatencySum < was.LatencySum {
		was = target.Counters{}
	}
	perSecond := func(n uint64) float64 { return float64(n) / elapsed.Seconds() }
	a := activity{
		Reads: perSecond(now.Reads - was.Reads), Writes: perSecond(now.Writes - was.Writes),
		BytesRead: perSecond(now.BytesRead - was.BytesRead), BytesWritten: perSecond(now.BytesWritten - was.BytesWritten),
		Throttled: perSecond(now.Throttled - was.Throttled),
	}
	if samples := now.LatencySamples - was.LatencySamples; samples > 0 {
		a.Mean = (now.LatencySum - was.LatencySum) / time.Duration(samples)
	}
	return a
}

// namedActivity is that of a disk or a host.
type namedActivity struct {
	Name string `json:"name"`
	activity
	Limit target.Limit `json:"limit"`
}

// sortActivity puts the greatest first, and equals in the order of their names.
func sortActivity(all []namedActivity, measure func(activity) float64) {
	slices.SortFunc(all, func(a, b namedActivity) int {
		return cmp.Or(cmp.Compare(measure(b.activity), measure(a.activity)), cmp.Compare(a.Name, b.Name))
	})
}

// hostActivity has the hosts that are logged in or have done something, with the most IOPS first.
func hostActivity(before, after target.Status, elapsed time.Duration) []namedActivity {
	earlier := map[string]target.Counters{}
	for _, h := range before.Hosts {
		earlier[h.Name] = h.Counters
	}
	all := []namedActivity{}
	for _, h := range after.Hosts {
		if h.Sessions > 0 || h.Counters != earlier[h.Name] {
			all = append(all, namedActivity{h.Name, activityBetween(earlier[h.Name], h.Counters, elapsed), h.Limit})
		}
	}
	sortActivity(all, activity.iops)
	return all
}

// diskActivity has the disks that are served, with the most IOPS first.
func diskActivity(before, after target.Status, elapsed time.Duration) []namedActivity {
	earlier, later := diskCounters(before), diskCounters(after)
	all, listed := []namedActivity{}, map[string]bool{}
	for _, d := range slices.Concat(after.Disks, after.AddedDisks) {
		if !listed[d.Name] {
			all = append(all, namedActivity{d.Name, activityBetween(earlier[d.Name], later[d.Name], elapsed), d.Limit})
		}
		listed[d.Name] = true
	}
	sortActivity(all, activity.iops)
	return all
}

// diskCounters adds up what activity needs of each disk's traffic, over its targets and transports.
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

// sessionRate is the activity of a session.
type sessionRate struct {
	ID uint64 `json:"id"`
	activity
}

// sessionActivity has an entry for each of the later sessions, in their order.
func sessionActivity(before, after target.Status, elapsed time.Duration) []sessionRate {
	earlier := map[uint64]target.Counters{}
	for _, s := range before.Sessions {
		earlier[s.ID] = s.Counters
	}
	all := []sessionRate{}
	for _, s := range after.Sessions {
		all = append(all, sessionRate{s.ID, activityBetween(earlier[s.ID], s.Counters, elapsed)})
	}
	return all
}

// activityColumns are those of activityRows. The name follows them, since it can be long.
const activityColumns = "IOPS,READS/S,WRITES/S,THROUGHPUT,MEAN,THROTTLED/S,LIMIT,"

func activityRows(all []namedActivity) (rows [][]any) {
	for _, a := range all {
		rows = append(rows, []any{
			formatRate(a.iops()), formatRate(a.Reads), formatRate(a.Writes), formatThroughput(a.throughput()),
			formatLatency(a.Mean), formatRate(a.Throttled), formatLimit(api.Limit(a.Limit)), a.Name,
		})
	}
	return rows
}

func formatRate(perSecond float64) string { return fmt.Sprintf("%.0f", perSecond) }

func formatThroughput(perSecond float64) string { return formatSize(int64(perSecond)) + "/s" }
