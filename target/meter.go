package target

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// commandKind is a kind of command, as far as statistics care.
type commandKind byte

const (
	kindRead commandKind = iota
	kindWrite
	kindFlush
	kindOther
	commandKinds
)

func (kind commandKind) String() string {
	return [commandKinds]string{"read", "write", "flush", "other"}[kind]
}

func kindOf(opcode scsi.Opcode) commandKind {
	switch opcode {
	case scsi.OpRead6, scsi.OpRead10, scsi.OpRead12, scsi.OpRead16:
		return kindRead
	case scsi.OpWrite6, scsi.OpWrite10, scsi.OpWrite12, scsi.OpWrite16:
		return kindWrite
	case scsi.OpSynchronizeCache10, scsi.OpSynchronizeCache16:
		return kindFlush
	}
	return kindOther
}

// Each bucket of latency reaches twice as far as the one before: from 2 µs to 17 s, then the rest.
const (
	firstBucket = 2 * time.Microsecond
	buckets     = 24
)

// meter counts one kind of command. Each session has its own, so busy cores share no cache line.
type meter struct {
	commands, bytes, errors atomic.Uint64
	throttled               atomic.Uint64
	latencySum              atomic.Int64
	latencies               [buckets + 1]atomic.Uint64
}

func (m *meter) sample(latency time.Duration) {
	m.latencySum.Add(int64(latency))
	m.latencies[min(bits.Len64(uint64((latency-1)/firstBucket)), buckets)].Add(1)
}

// tally is a reading of a meter, or a sum of such.
type tally struct {
	commands, bytes, errors, throttled uint64
	latencySum                         time.Duration
	latencies                          [buckets + 1]uint64
}

// tallies has a tally for each kind of command.
type tallies [commandKinds]tally

func (m *meter) read() tally {
	t := tally{
		commands: m.commands.Load(), bytes: m.bytes.Load(), errors: m.errors.Load(), throttled: m.throttled.Load(),
		latencySum: time.Duration(m.latencySum.Load()),
	}
	for i := range m.latencies {
		t.latencies[i] = m.latencies[i].Load()
	}
	return t
}

// addDifference adds now minus earlier to t.
func (t *tally) addDifference(now, earlier tally) {
	t.commands += now.commands - earlier.commands
	t.bytes += now.bytes - earlier.bytes
	t.errors += now.errors - earlier.errors
	t.throttled += now.throttled - earlier.throttled
	t.latencySum += now.latencySum - earlier.latencySum
	for i := range t.latencies {
		t.latencies[i] += now.latencies[i] - earlier.latencies[i]
	}
}

func (t *tally) add(other tally) { t.addDifference(other, tally{}) }

func (ts *tallies) add(m *[commandKinds]meter) {
	for kind := range commandKinds {
		ts[kind].add(m[kind].read())
	}
}

func (t *tally) latency() Latency {
	l := Latency{Sum: t.latencySum, Buckets: make([]Bucket, 0, buckets)}
	for i, samples := range t.latencies {
		l.Samples += samples
		if i < buckets {
			l.Buckets = append(l.Buckets, Bucket{UpTo: firstBucket << i, Samples: l.Samples})
		}
	}
	return l
}

func (ts *tallies) counters() Counters {
	var all, timed tally
	for kind := range commandKinds {
		all.add(ts[kind])
		if kind != kindOther {
			timed.add(ts[kind])
		}
	}
	latency := timed.latency()
	c := Counters{
		Reads: ts[kindRead].commands, Writes: ts[kindWrite].commands, Flushes: ts[kindFlush].commands, Others: ts[kindOther].commands,
		BytesRead: ts[kindRead].bytes, BytesWritten: ts[kindWrite].bytes, Errors: all.errors, Throttled: all.throttled,
		LatencySamples: latency.Samples, LatencySum: latency.Sum,
	}
	if latency.Samples > 0 {
		c.MeanLatency = latency.Sum / time.Duration(latency.Samples)
		if i := slices.IndexFunc(latency.Buckets, func(b Bucket) bool { return 100*b.Samples >= 99*latency.Samples }); i >= 0 {
			c.P99Latency = latency.Buckets[i].UpTo
		}
	}
	return c
}

// trafficOf returns a function that reads a session's counters of one LUN, for the disk's log pages.
func trafficOf(m *[commandKinds]meter) func() lun.Traffic {
	return func() lun.Traffic {
		return lun.Traffic{
			Reads: m[kindRead].commands.Load(), Writes: m[kindWrite].commands.Load(),
			BytesRead: m[kindRead].bytes.Load(), BytesWritten: m[kindWrite].bytes.Load(),
		}
	}
}

type meterKey struct {
	target    string
	disk      diskKey
	transport Transport
}

// meters is the counters of many disks.
type meters map[meterKey]*[commandKinds]meter

func (ms meters) of(key meterKey) *[commandKinds]meter {
	if ms[key] == nil {
		ms[key] = new([commandKinds]meter)
	}
	return ms[key]
}

// trafficTotals is the sums of many sessions' meters.
type trafficTotals map[meterKey]*tallies

func (l trafficTotals) add(ms meters) {
	for key, m := range ms {
		if l[key] == nil {
			l[key] = new(tallies)
		}
		l[key].add(m)
	}
}

func (l trafficTotals) clone() trafficTotals {
	copied := make(trafficTotals, len(l))
	for key, ts := range l {
		copied[key] = new(*ts)
	}
	return copied
}

func (l trafficTotals) traffic() []Traffic {
	all := []Traffic{}
	for _, key := range slices.SortedFunc(maps.Keys(l), func(a, b meterKey) int {
		return cmp.Or(cmp.Compare(a.target, b.target), cmp.Compare(a.disk.added, b.disk.added), cmp.Compare(a.disk.number, b.disk.number),
			cmp.Compare(a.transport, b.transport))
	}) {
		for kind := range commandKinds {
			t := &l[key][kind]
			if key.disk.added != "" && t.commands+t.throttled == 0 { // There may be thousands of these disks.
				continue
			}
			all = append(all, Traffic{
				Target: key.target, LUN: uint16(max(key.disk.number, 0)), Exported: key.disk.added, Transport: key.transport, Operation: kind.String(),
				Commands: t.commands, Bytes: t.bytes, Errors: t.errors, Throttled: t.throttled, Latency: t.latency(),
			})
		}
	}
	return all
}
