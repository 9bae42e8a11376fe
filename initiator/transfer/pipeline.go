package transfer

import (
	"context"
	"sync/atomic"
)

// worker fills chunks from a source or drains them to a destination. One goroutine uses it.
type worker interface {
	// start fills or drains a chunk, or marks it busy until a later wait has done so. A source
	// sets the chunk's length and whether it is the last at once.
	start(ctx context.Context, c *chunk) error
	// wait returns once a chunk has finished, or wake was called.
	wait(ctx context.Context) error
	// wake may be called from any goroutine.
	wake()
}

// sleeper supplies wait and wake to a worker whose start is synchronous.
type sleeper chan struct{}

func newSleeper() sleeper { return make(sleeper, 1) }

func (s sleeper) wait(ctx context.Context) error {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (s sleeper) wake() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// stage is a worker and its place on the ring.
type stage struct {
	worker
	// mayHang is set for a pipe or terminal. It cannot be interrupted, so it is left behind if the
	// copy fails, and must not touch mapped memory except in system calls.
	mayHang  bool
	finished atomic.Int64 // A count of chunks.

	// lead is how many chunks the stage may start beyond those that the other one has finished.
	lead int64
	// prepare sees each chunk before the worker starts it, and retire once it has finished. Both see
	// the chunks in order. Only retire may be nil.
	prepare, retire func(*chunk)
}

// pipeline is a ring of chunks, which one goroutine fills from the source and another drains to the
// destination. They are separate so that a stalled pipe never keeps a session from answering pings.
type pipeline struct {
	source, destination stage
	slots               int
	start               int64      // The position of the first chunk.
	holes               bool       // Whether a whole cell of zeros becomes a hole.
	checksums           *checksums // If it is set, it records every chunk.
	// reached is the position up to which the destination has finished.
	reached atomic.Int64
}

func (p *pipeline) run(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	ring := make([]chunk, p.slots)
	launch := func(s, other *stage) <-chan struct{} {
		done := make(chan struct{})
		go func() {
			defer close(done)
			if err := s.run(ctx, ring, other); err != nil {
				fail(err)
			}
		}()
		return done
	}

	previous := &chunk{slot: -1, position: p.start}
	p.source.lead = int64(p.slots)
	p.source.prepare = func(c *chunk) {
		*c = chunk{slot: (previous.slot + 1) % p.slots, position: previous.position + previous.length}
		previous = c
	}
	p.destination.prepare = p.classify
	p.destination.retire = func(c *chunk) { p.reached.Store(c.position + c.length) }
	filled, drained := launch(&p.source, &p.destination), launch(&p.destination, &p.source)
	p.source.join(ctx, filled)
	p.destination.join(ctx, drained)
	return context.Cause(ctx)
}

func (p *pipeline) classify(c *chunk) {
	if p.holes && len(c.data) == cellSize && c.isZero() {
		c.data, c.hole = nil, true
	}
	if p.checksums != nil {
		p.checksums.record(c)
	}
}

// run starts chunks as the other stage releases them, and passes them on in order as they finish.
func (s *stage) run(ctx context.Context, ring []chunk, other *stage) error {
	var started, finished int64
	slots := int64(len(ring))
	for last := false; !last || finished < started; {
		var err error
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case finished < started && !ring[finished%slots].busy:
			if s.retire != nil {
				s.retire(&ring[finished%slots])
			}
			finished++
			s.finished.Store(finished)
			other.wake()
		case !last && started < other.finished.Load()+s.lead:
			c := &ring[started%slots]
			s.prepare(c)
			err = s.start(ctx, c)
			started, last = started+1, c.last
		default:
			err = s.wait(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) join(ctx context.Context, done <-chan struct{}) {
	var abandon <-chan struct{}
	if s.mayHang {
		abandon = ctx.Done()
	}
	select {
	case <-done:
	case <-abandon:
	}
}
