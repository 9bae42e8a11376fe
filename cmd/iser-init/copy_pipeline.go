package main

import (
	"bytes"
	"context"
	"sync/atomic"
)

// A copy is a ring of chunks that two goroutines go round, one filling and one draining. Each owns
// its end, so a stalled pipe never keeps a session from answering pings.
const (
	cellSize = 256 << 10
	// Two disks' rings, and a third's worth that per-command registration pins again, fit in the
	// usual 8 MiB of locked memory.
	ringLength = 8
)

var zeroCell [cellSize]byte

// grid cuts a copy into cells that are aligned on the remote disk, so that only the first and the
// last can hold part of a block.
type grid struct {
	offset int64 // On the remote disk.
	length int64 // Negative if only the source's end will tell.
	holes  bool  // The destination can zero a range without being sent zeros.
}

// place returns where in a ring's memory the cell at a position of the copy goes, up to the copy's end.
func (g grid) place(slot int, position int64) (from, to int64) {
	skip := (g.offset + position) % cellSize
	size := cellSize - skip
	if g.length >= 0 {
		size = min(size, g.length-position)
	}
	from = int64(slot)*cellSize + skip
	return from, from + size
}

// chunk is a cell of data, or a hole of one or more whole cells.
type chunk struct {
	slot             int
	position, length int64
	data             []byte // In the source's memory; nil for a hole.
	last             bool
	busy             bool // An end has started on it and not finished.
}

func (c *chunk) isZero() bool { return bytes.Equal(c.data, zeroCell[:len(c.data)]) }

// end is a source or a destination, used by one goroutine.
type end interface {
	// start fills or drains a chunk, or marks it busy until a later wait has done so. A source
	// sets the chunk's length and whether it is the last at once.
	start(ctx context.Context, c *chunk) error
	// wait returns once a chunk has finished, or wake was called.
	wait(ctx context.Context) error
	// wake may be called from any goroutine.
	wake()
}

// sleeper is the waiting half of an end that finishes each chunk as it starts it.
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

// stage is an end and its place on the ring.
type stage struct {
	end
	// mayHang is set for a pipe or terminal. It cannot be interrupted, so it is left behind if the
	// copy fails, and must not touch mapped memory except in system calls.
	mayHang  bool
	finished atomic.Int64 // Chunks.
}

// pipeline moves a grid's bytes from one end to the other.
type pipeline struct {
	holes               bool
	source, destination stage
	// inspect, if set, sees every chunk in order, on the destination's goroutine.
	inspect func(*chunk)
	moved   atomic.Int64 // Bytes.
}

func (p *pipeline) run(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	ring := make([]chunk, ringLength)
	launch := func(s, other *stage, lead int64, before, after func(*chunk)) <-chan struct{} {
		done := make(chan struct{})
		go func() {
			defer close(done)
			if err := s.circle(ctx, ring, other, lead, before, after); err != nil {
				fail(err)
			}
		}()
		return done
	}

	var next chunk
	number := func(c *chunk) { *c = next }
	filled := launch(&p.source, &p.destination, ringLength, number, func(c *chunk) {
		next = chunk{slot: (c.slot + 1) % ringLength, position: c.position + c.length}
	})
	drained := launch(&p.destination, &p.source, 0, p.classify, func(c *chunk) { p.moved.Add(c.length) })
	p.source.join(ctx, filled)
	p.destination.join(ctx, drained)
	return context.Cause(ctx)
}

// classify turns a whole cell of zeros into a hole.
func (p *pipeline) classify(c *chunk) {
	if p.holes && len(c.data) == cellSize && c.isZero() {
		c.data = nil
	}
	if p.inspect != nil {
		p.inspect(c)
	}
}

// circle starts chunks as the other stage lets go of them, keeping at most lead ahead of it, and
// hands them on in order. The two functions are called around each start.
func (s *stage) circle(ctx context.Context, ring []chunk, other *stage, lead int64, before, after func(*chunk)) error {
	var started, finished int64
	for last := false; !last || finished < started; {
		var err error
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case finished < started && !ring[finished%ringLength].busy:
			finished++
			s.finished.Store(finished)
			other.wake()
		case !last && started < other.finished.Load()+lead:
			c := &ring[started%ringLength]
			before(c)
			err = s.start(ctx, c)
			after(c)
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
