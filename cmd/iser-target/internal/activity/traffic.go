package activity

import (
	"time"

	"github.com/goiser/goiser/target"
)

// flow identifies one kind of command to one disk over one transport.
type flow struct {
	Target string `json:"target"`
	LUN    uint16 `json:"lun"`
	// Exported is the name of a pool's disk, whose LUN is then zero.
	Exported  string           `json:"exported,omitempty"`
	Transport target.Transport `json:"transport"`
	Operation string           `json:"operation"`
}

// Traffic is a flow's traffic during an interval.
type Traffic struct {
	flow
	Commands float64       `json:"commands_per_second"`
	Bytes    float64       `json:"bytes_per_second"`
	Errors   uint64        `json:"errors"`
	Mean     time.Duration `json:"mean_latency_ns"`
	// P99 is the upper bound of the first latency bucket that holds 99% of the samples, or 0 if none does.
	P99 time.Duration `json:"p99_latency_ns"`
}

func flowOf(t target.Traffic) flow {
	return flow{t.Target, t.LUN, t.Exported, t.Transport, t.Operation}
}

// rates returns the flows whose counters have advanced.
func rates(before, after []target.Traffic, elapsed time.Duration) []Traffic {
	earlier := make(map[flow]target.Traffic)
	for _, t := range before {
		earlier[flowOf(t)] = t
	}
	all := []Traffic{}
	for _, now := range after {
		was := earlier[flowOf(now)]
		if now.Commands < was.Commands || now.Bytes < was.Bytes || now.Errors < was.Errors || now.Latency.Samples < was.Latency.Samples {
			was = target.Traffic{} // The disk has been closed meanwhile, and its counters have started again.
		}
		if now.Commands == was.Commands {
			continue
		}
		r := Traffic{
			flow:     flowOf(now),
			Commands: float64(now.Commands-was.Commands) / elapsed.Seconds(),
			Bytes:    float64(now.Bytes-was.Bytes) / elapsed.Seconds(),
			Errors:   now.Errors - was.Errors,
		}
		r.Mean, r.P99 = latencyBetween(was.Latency, now.Latency)
		all = append(all, r)
	}
	return all
}

func latencyBetween(was, now target.Latency) (mean, p99 time.Duration) {
	samples := now.Samples - was.Samples
	if samples == 0 {
		return 0, 0
	}
	mean = (now.Sum - was.Sum) / time.Duration(samples)
	for i, bucket := range now.Buckets {
		if i < len(was.Buckets) {
			bucket.Samples -= was.Buckets[i].Samples
		}
		if 100*bucket.Samples >= 99*samples {
			return mean, bucket.UpTo
		}
	}
	return mean, 0
}
