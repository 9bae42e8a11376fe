package transfer

import (
	"context"

	"github.com/goiser/goiser/initiator"
)

type remoteReader struct {
	*remote
	grid
	unmapped *holeMap
}

func (r *remoteReader) start(ctx context.Context, c *chunk) error {
	from, to := r.place(c)
	offset := r.offset + c.position
	if to-from == cellSize {
		hole, length, err := r.unmapped.at(ctx, offset)
		if err != nil || hole && r.fillFromHole(c, length) {
			return err
		}
	}
	c.data, c.length = r.Memory()[from:to], to-from
	c.last = c.position+c.length == r.end
	if c.length > 0 {
		first, end := r.widen(from, to)
		r.submit(c, initiator.Request{Op: initiator.OpRead, Offset: offset - (from - first), Data: r.Memory()[first:end]})
	}
	return nil
}

// flushInterval keeps a target's cache from holding more than one flush can write before it times out.
const flushInterval = 1 << 30

type remoteWriter struct {
	*remote
	grid
	unmapped  *holeMap
	unflushed int64
}

func (r *remote) writer(g grid) *remoteWriter {
	return &remoteWriter{remote: r, grid: g, unmapped: r.holeMap()}
}

func (w *remoteWriter) start(ctx context.Context, c *chunk) error {
	switch {
	case c.length == 0:
		return nil
	case w.offset+c.position+c.length > w.size:
		return ErrTooLong
	case c.hole:
		return w.zero(ctx, c)
	}
	if err := w.write(ctx, c); err != nil {
		return err
	}
	return w.countWritten(ctx, c.length)
}

// zero leaves out what the disk already has as holes, at both ends of the chunk.
func (w *remoteWriter) zero(ctx context.Context, c *chunk) error {
	start := w.offset + c.position
	mapped, err := w.unmapped.trim(ctx, extent{start, start + c.length})
	if err == nil && mapped.start < mapped.end {
		w.submit(c, initiator.Request{Op: initiator.OpWriteZeroes, Offset: mapped.start, Length: mapped.end - mapped.start})
	}
	return err
}

func (w *remoteWriter) write(ctx context.Context, c *chunk) error {
	memory := w.Memory()
	from, _ := w.place(c)
	to := from + c.length
	if &memory[from] != &c.data[0] {
		copy(memory[from:], c.data)
	}
	first, end := w.widen(from, to)
	offset := w.offset + c.position - (from - first)
	// What the copy leaves of its first and last blocks is read, and written back with them.
	old := w.scratch[:w.blockSize]
	if first < from {
		if err := w.runExtra(ctx, initiator.Request{Op: initiator.OpRead, Offset: offset, Data: old}); err != nil {
			return err
		}
		copy(memory[first:from], old)
	}
	if to < end {
		if err := w.runExtra(ctx, initiator.Request{Op: initiator.OpRead, Offset: offset + end - first - w.blockSize, Data: old}); err != nil {
			return err
		}
		copy(memory[to:end], old[to%w.blockSize:])
	}
	w.submit(c, initiator.Request{Op: initiator.OpWrite, Offset: offset, Data: memory[first:end]})
	return nil
}

// countWritten starts a flush after each flushInterval.
func (w *remoteWriter) countWritten(ctx context.Context, length int64) error {
	w.unflushed += length
	if w.unflushed < flushInterval {
		return nil
	}
	w.unflushed = 0
	return w.submitExtra(ctx, initiator.Request{Op: initiator.OpFlush})
}
