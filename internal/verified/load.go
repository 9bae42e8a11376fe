// Package verified puts a seeded mix of I/O on a disk, and checks every byte that comes back.
package verified

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync/atomic"

	"github.com/goiser/goiser/initiator"
)

// Load reads, writes, zeroes and flushes one region of a disk, which starts as zeros. It can outlive
// its queues. Only Done is safe for concurrent use.
type Load struct {
	ledger
	random *rand.Rand
	lanes  []lane
	done   atomic.Int64
}

// lane is one request at a time, on its own part of the region and of the queue's memory.
type lane struct {
	initiator.Request
	version version
	covered []version // What a flush makes durable.
}

// LaneSize is the longest request, which takes several PDUs on every transport.
const LaneSize = 320 << 10

// New returns a Load on the depth × LaneSize bytes from start. Its queues need as much memory.
func New(seed uint64, start int64, depth int) *Load {
	return &Load{
		ledger: newLedger(start, int64(depth)*LaneSize),
		random: rand.New(rand.NewPCG(seed, uint64(start))),
		lanes:  make([]lane, depth),
	}
}

// Done returns how many requests have succeeded.
func (l *Load) Done() int64 { return l.done.Load() }

// Run keeps the queue busy until ctx is done or a request fails, and returns when it is empty.
// If it has found wrong data, it returns that error and no other.
func (l *Load) Run(ctx context.Context, q *initiator.Queue) (failure error) {
	for i := range l.lanes {
		q.Submit(l.next(i, q.Memory()))
	}
	for busy := len(l.lanes); busy > 0; {
		finished, err := q.Wait(context.WithoutCancel(ctx))
		if err != nil {
			return cmp.Or(failure, err)
		}
		for _, r := range finished {
			err := l.finish(&l.lanes[r.Tag])
			if failure == nil || errors.Is(err, ErrWrong) {
				failure = err
			}
			if failure == nil && ctx.Err() == nil {
				q.Submit(l.next(r.Tag, q.Memory()))
			} else {
				busy--
			}
		}
	}
	return failure
}

func (l *Load) next(i int, memory []byte) *initiator.Request {
	const laneBlocks = LaneSize / BlockSize
	blocks := 1 + l.random.IntN([]int{8, 8, 32, 32, 32, 128, 128, laneBlocks}[l.random.IntN(8)])
	from := i*LaneSize + l.random.IntN(laneBlocks-blocks+1)*BlockSize
	data, offset, length := memory[from:][:blocks*BlockSize], l.start+int64(from), int64(blocks*BlockSize)

	l.latest++
	lane := &l.lanes[i]
	lane.version = l.latest
	switch percentile, fua := l.random.IntN(100), l.random.IntN(8) == 0; {
	case percentile < 45:
		stamp(data, -1, l.latest) // A read that moves nothing must not pass.
		lane.Request = initiator.Request{Op: initiator.OpRead, Data: data}
	case percentile < 90:
		stamp(data, offset, l.latest)
		lane.Request = initiator.Request{Op: initiator.OpWrite, Data: data, FUA: fua}
	case percentile < 97:
		l.set(l.zeroed, offset, length, l.latest)
		lane.Request = initiator.Request{Op: initiator.OpWriteZeroes, Length: length, FUA: fua, KeepAllocated: percentile%2 == 0}
	default:
		lane.covered = append(lane.covered[:0], l.acknowledged...)
		lane.Request, offset = initiator.Request{Op: initiator.OpFlush}, 0
	}
	lane.Offset, lane.Tag = offset, i
	return &lane.Request
}

func (l *Load) finish(lane *lane) error {
	if lane.Err != nil {
		return lane.Err
	}
	l.done.Add(1)
	switch length := max(int64(len(lane.Data)), lane.Length); lane.Op {
	case initiator.OpRead:
		return l.check(lane.Data, lane.Offset)
	case initiator.OpFlush:
		l.flushed(lane.covered)
	default:
		l.set(l.acknowledged, lane.Offset, length, lane.version)
		if lane.FUA {
			l.set(l.durable, lane.Offset, length, lane.version)
		}
	}
	return nil
}

// Check reads the whole region from the disk, or from what lies behind it, and fails if any block is wrong.
func (l *Load) Check(disk io.ReaderAt) error {
	data := make([]byte, len(l.lanes)*LaneSize)
	if n, err := disk.ReadAt(data, l.start); n < len(data) {
		return err
	}
	return l.check(data, l.start)
}
