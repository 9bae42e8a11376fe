package main

import (
	"context"
	"fmt"

	"github.com/goiser/goiser/initiator"
)

// remote is a disk that a copy reads or writes.
type remote struct {
	*initiator.Queue
	name      string
	size      int64
	blockSize int64
	requests  [ringLength]initiator.Request
	chunks    [ringLength]*chunk
	// edge is the request that runs outside the ring, with the memory after it.
	edge     initiator.Request
	edgeBusy bool
}

// largestBlock is the largest that the initiator takes. A queue has room for one after the ring.
const largestBlock = 64 << 10

func openRemote(ctx context.Context, text string, options initiator.Options) (*remote, error) {
	url, err := parseDiskURL(text)
	if err != nil {
		return nil, err
	}
	queue, err := initiator.OpenQueue(ctx, text, ringLength*cellSize+largestBlock, options)
	if err != nil {
		return nil, err
	}
	info := queue.Info()
	return &remote{Queue: queue, name: url.String(), size: info.Size, blockSize: int64(info.BlockSize)}, nil
}

// widen extends a range to whole blocks.
func (r *remote) widen(from, to int64) (int64, int64) {
	return from &^ (r.blockSize - 1), (to + r.blockSize - 1) &^ (r.blockSize - 1)
}

func (r *remote) submit(c *chunk, op initiator.Op, offset int64, data []byte) {
	c.busy, r.chunks[c.slot] = true, c
	request := &r.requests[c.slot]
	request.Op, request.Offset, request.Data, request.Length, request.Tag = op, offset, data, c.length, c.slot
	r.Submit(request)
}

// begin submits a request outside the ring, once the one before it has finished.
func (r *remote) begin(ctx context.Context, op initiator.Op, offset int64, data []byte) error {
	if err := r.settle(ctx); err != nil {
		return err
	}
	r.edge, r.edgeBusy = initiator.Request{Op: op, Offset: offset, Data: data}, true
	r.Submit(&r.edge)
	return nil
}

func (r *remote) settle(ctx context.Context) (err error) {
	for r.edgeBusy && err == nil {
		err = r.wait(ctx)
	}
	return err
}

// await runs one request to its end, while the ring's go on.
func (r *remote) await(ctx context.Context, op initiator.Op, offset int64, data []byte) error {
	if err := r.begin(ctx, op, offset, data); err != nil {
		return err
	}
	return r.settle(ctx)
}

func (r *remote) wait(ctx context.Context) error {
	done, err := r.Wait(ctx)
	for _, request := range done {
		switch {
		case request.Err != nil:
			return fmt.Errorf("%s: %w", r.name, failureOf(request))
		case request == &r.edge:
			r.edgeBusy = false
		default:
			r.chunks[request.Tag].busy = false
		}
	}
	return err
}

func (r *remote) wake() { r.Wake() }

type remoteReader struct {
	*remote
	grid
}

func (r *remoteReader) start(_ context.Context, c *chunk) error {
	from, to := r.place(c.slot, c.position)
	c.data, c.length = r.Memory()[from:to], to-from
	c.last = c.position+c.length == r.length
	if first, end := r.widen(from, to); c.length > 0 {
		r.submit(c, initiator.OpRead, r.offset+c.position-(from-first), r.Memory()[first:end])
	}
	return nil
}

// flushInterval keeps a target's cache from holding more than one flush can write before it times out.
const flushInterval = 1 << 30

type remoteWriter struct {
	*remote
	grid
	unflushed int64
}

func (w *remoteWriter) start(ctx context.Context, c *chunk) error {
	offset := w.offset + c.position
	switch {
	case c.length == 0:
		return nil
	case offset+c.length > w.size:
		return errTooLong
	case c.data == nil:
		w.submit(c, initiator.OpWriteZeroes, offset, nil)
		return nil
	}

	memory := w.Memory()
	from, _ := w.place(c.slot, c.position)
	to := from + c.length
	if &memory[from] != &c.data[0] {
		copy(memory[from:], c.data)
	}
	first, end := w.widen(from, to)
	offset -= from - first
	// What the copy leaves of its first and last blocks is read, and written back with them.
	old := memory[ringLength*cellSize:][:w.blockSize]
	if first < from {
		if err := w.await(ctx, initiator.OpRead, offset, old); err != nil {
			return err
		}
		copy(memory[first:from], old)
	}
	if to < end {
		if err := w.await(ctx, initiator.OpRead, offset+end-first-w.blockSize, old); err != nil {
			return err
		}
		copy(memory[to:end], old[to%w.blockSize:])
	}
	w.submit(c, initiator.OpWrite, offset, memory[first:end])
	if w.unflushed += c.length; w.unflushed < flushInterval {
		return nil
	}
	w.unflushed = 0
	return w.begin(ctx, initiator.OpFlush, 0, nil)
}
