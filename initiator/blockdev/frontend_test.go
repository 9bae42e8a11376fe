package blockdev

import (
	"math"
	"testing"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

func TestQueueLayout(t *testing.T) {
	for name, c := range map[string]struct {
		frontend                      Frontend
		queues, depth, cpus, lockable int
		want                          block.QueueLayout
	}{
		"one processor":      {Ublk, 0, 0, 1, math.MaxInt, block.QueueLayout{Queues: 1, Depth: 128, BufferSize: 256 << 10}},
		"many processors":    {Ublk, 0, 0, 64, math.MaxInt, block.QueueLayout{Queues: 4, Depth: 32, BufferSize: 256 << 10}},
		"too many queues":    {Ublk, 8, 0, 3, math.MaxInt, block.QueueLayout{Queues: 3, Depth: 42, BufferSize: 256 << 10}},
		"loop":               {Loop, 0, 0, 64, math.MaxInt, block.QueueLayout{Queues: 1, Depth: 128, BufferSize: 256 << 10}},
		"shallow":            {Loop, 0, 1, 2, math.MaxInt, block.QueueLayout{Queues: 1, Depth: 1, BufferSize: 512 << 10}},
		"8 MiB to be pinned": {Ublk, 0, 0, 2, 8 << 20, block.QueueLayout{Queues: 1, Depth: 128, BufferSize: 32 << 10}},
	} {
		if got := layoutFor(c.frontend, c.queues, c.depth, c.cpus, c.lockable, 4096); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestBufferIsNeverSmallerThanAPage(t *testing.T) {
	const page = 64 << 10
	for name, c := range map[string]struct {
		depth, lockable int
		want            block.QueueLayout
	}{
		"ample memory":       {0, math.MaxInt, block.QueueLayout{Queues: 1, Depth: 128, BufferSize: 256 << 10}},
		"8 MiB to be pinned": {0, 8 << 20, block.QueueLayout{Queues: 1, Depth: 64, BufferSize: page}},
		"deep":               {1024, math.MaxInt, block.QueueLayout{Queues: 1, Depth: 1024, BufferSize: page}},
	} {
		if got := layoutFor(Ublk, 0, c.depth, 2, c.lockable, page); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
