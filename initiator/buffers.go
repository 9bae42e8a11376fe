package initiator

import (
	"context"
	"math"
	"math/bits"
	"sync/atomic"
)

const (
	units    = 64
	unitSize = defaultMemory / units
)

// buffers lends a queue's memory to a disk's callers, in runs of units and in order of arrival.
type buffers struct {
	memory []byte
	loans  [units]loan // By first unit.

	lent      atomic.Uint64 // A bit for each unit.
	borrowing chan struct{} // This is a lock that a context can interrupt. Only its holder may set bits in lent.
	freed     chan struct{}
	closed    chan struct{}
}

// loan is a buffer and the request that uses it.
type loan struct {
	Request
	buffer []byte
	mask   uint64
	cdb    [16]byte
}

func (b *buffers) init(memory []byte) {
	b.memory, b.borrowing, b.freed, b.closed = memory, make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{})
	for i := range b.loans {
		b.loans[i].done = make(chan struct{}, 1)
	}
}

// borrow waits for a buffer. The caller must have no other, or two callers could wait for each other.
func (b *buffers) borrow(ctx context.Context, size int) (*loan, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case b.borrowing <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-b.closed:
		return nil, ErrClosed
	}
	defer func() { <-b.borrowing }()
	for {
		if l := b.take(size); l != nil {
			return l, nil
		}
		select {
		case <-b.freed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// tryBorrow returns nil if there is no room now, or if another caller is waiting for a buffer.
func (b *buffers) tryBorrow(size int) *loan {
	select {
	case b.borrowing <- struct{}{}:
		defer func() { <-b.borrowing }()
		return b.take(size)
	default:
		return nil
	}
}

func (b *buffers) take(size int) *loan {
	count := max((size+unitSize-1)/unitSize, 1)
	lent := b.lent.Load()
	for first := bits.TrailingZeros64(^lent); first+count <= units; first++ {
		if mask := uint64(math.MaxUint64) >> (units - count) << first; lent&mask == 0 {
			b.lent.Or(mask)
			l := &b.loans[first]
			l.Request, l.buffer, l.mask = Request{done: l.done}, b.memory[first*unitSize:][:size], mask
			return l
		}
	}
	return nil
}

// giveBack never blocks.
func (b *buffers) giveBack(l *loan) {
	b.lent.And(^l.mask)
	select {
	case b.freed <- struct{}{}:
	default:
	}
}

// close waits until nothing is lent, and lends no more.
func (b *buffers) close() {
	b.borrowing <- struct{}{}
	close(b.closed)
	for b.lent.Load() != 0 {
		<-b.freed
	}
}
