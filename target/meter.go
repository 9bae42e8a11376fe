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
	latencySum              atomic.Int64
	latencies               [buckets + 1]atomic.Uint64
}

func (m *meter) sample(latency time.Duration) {
	m.latencySum.Add(int64(latency))
	m.latencies[min(bits.Len64(uint64((latency-1)/firstBucket)), buckets)].Add(1)
}

func (m *meter) add(other *meter) {
	m.commands.Add(other.commands.Load())
	m.bytes.Add(other.bytes.Load())
	m.errors.Add(other.errors.Load())
	m.latencySum.Add(other.latencySum.Load())
	for i := range m.latencies {
		m.latencies[i].Add(other.latencies[i].Load())
	}
}

func (m *meter) latency() Latency {
	l := Latency{Sum: time.Duration(m.latencySum.Load())}
	for i := range m.latencies {
		if l.Samples += m.latencies[i].Load(); i < buckets {
			l.Buckets = append(l.Buckets, Bucket{UpTo: firstBucket << i, Samples: l.Samples})
		}
	}
	return l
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

func (ms meters) add(others meters) {
	for key, other := range others {
		for op := range operations {
			ms.of(key)[op].add(&other[op])
		}
	}
}

func (ms meters) traffic() []Traffic {
	all := []Traffic{}
	for _, key := range slices.SortedFunc(maps.Keys(ms), func(a, b meterKey) int {
		return cmp.Or(cmp.Compare(a.target, b.target), cmp.Compare(a.disk.added, b.disk.added), cmp.Compare(a.disk.number, b.disk.number),
			cmp.Compare(a.transport, b.transport))
	}) {
		for op := range operations {
			m := &ms[key][op]
			all = append(all, Traffic{
				Target: key.target, LUN: uint16(max(key.disk.number, 0)), Exported: key.disk.added, Transport: key.transport, Operation: op.String(),
				Commands: m.commands.Load(), Bytes: m.bytes.Load(), Errors: m.errors.Load(), Latency: m.latency(),
			})
		}
	}
	return all
}
