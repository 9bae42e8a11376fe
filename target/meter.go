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

// operation is a kind of command, as far as statistics care.
type operation byte

const (
	opRead operation = iota
	opWrite
	opFlush
	opOther
	operations
)

func (op operation) String() string {
	return [operations]string{"read", "write", "flush", "other"}[op]
}

func operationOf(opcode scsi.Opcode) operation {
	switch opcode {
	case scsi.OpRead6, scsi.OpRead10, scsi.OpRead12, scsi.OpRead16:
		return opRead
	case scsi.OpWrite6, scsi.OpWrite10, scsi.OpWrite12, scsi.OpWrite16:
		return opWrite
	case scsi.OpSynchronizeCache10, scsi.OpSynchronizeCache16:
		return opFlush
	}
	return opOther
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
type tallies [operations]tally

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

// addGain adds what one tally has more than an earlier one.
func (t *tally) addGain(now, earlier tally) {
	t.commands += now.commands - earlier.commands
	t.bytes += now.bytes - earlier.bytes
	t.errors += now.errors - earlier.errors
	t.throttled += now.throttled - earlier.throttled
	t.latencySum += now.latencySum - earlier.latencySum
	for i := range t.latencies {
		t.latencies[i] += now.latencies[i] - earlier.latencies[i]
	}
}

func (t *tally) add(other tally) { t.addGain(other, tally{}) }

func (ts *tallies) add(m *[operations]meter) {
	for op := range operations {
		ts[op].add(m[op].read())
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
	for op := range operations {
		all.add(ts[op])
		if op != opOther {
			timed.add(ts[op])
		}
	}
	latency := timed.latency()
	c := Counters{
		Reads: ts[opRead].commands, Writes: ts[opWrite].commands, Flushes: ts[opFlush].commands, Others: ts[opOther].commands,
		BytesRead: ts[opRead].bytes, BytesWritten: ts[opWrite].bytes, Errors: all.errors, Throttled: all.throttled,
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
func trafficOf(m *[operations]meter) func() lun.Traffic {
	return func() lun.Traffic {
		return lun.Traffic{
			Reads: m[opRead].commands.Load(), Writes: m[opWrite].commands.Load(),
			BytesRead: m[opRead].bytes.Load(), BytesWritten: m[opWrite].bytes.Load(),
		}
	}
}

type meterKey struct {
	target    string
	disk      diskKey
	transport Transport
}

// meters is the counters of many disks.
type meters map[meterKey]*[operations]meter

func (ms meters) of(key meterKey) *[operations]meter {
	if ms[key] == nil {
		ms[key] = new([operations]meter)
	}
	return ms[key]
}

// ledger is the sums of many sessions' meters.
type ledger map[meterKey]*tallies

func (l ledger) add(ms meters) {
	for key, m := range ms {
		if l[key] == nil {
			l[key] = new(tallies)
		}
		l[key].add(m)
	}
}

func (l ledger) clone() ledger {
	copied := make(ledger, len(l))
	for key, ts := range l {
		copied[key] = new(*ts)
	}
	return copied
}

func (l ledger) traffic() []Traffic {
	all := []Traffic{}
	for _, key := range slices.SortedFunc(maps.Keys(l), func(a, b meterKey) int {
		return cmp.Or(cmp.Compare(a.target, b.target), cmp.Compare(a.disk.added, b.disk.added), cmp.Compare(a.disk.number, b.disk.number),
			cmp.Compare(a.transport, b.transport))
	}) {
		for op := range operations {
			t := &l[key][op]
			if key.disk.added != "" && t.commands+t.throttled == 0 { // There may be thousands of these disks.
				continue
			}
			all = append(all, Traffic{
				Target: key.target, LUN: uint16(max(key.disk.number, 0)), Exported: key.disk.added, Transport: key.transport, Operation: op.String(),
				Commands: t.commands, Bytes: t.bytes, Errors: t.errors, Throttled: t.throttled, Latency: t.latency(),
			})
		}
	}
	return all
}
