package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goiser/goiser/initiator"
)

// scratchSize is the largest block that the initiator takes.
const scratchSize = 64 << 10

// remote is a disk that a copy reads or writes. Its memory is a cell for each slot of the ring, and
// then the scratch buffer.
type remote struct {
	*initiator.Queue
	url       initiator.URL
	size      int64
	blockSize int64

	requests []initiator.Request // By slot.
	chunks   []*chunk            // By slot.
	inFlight int                 // It counts the extra request too.
	// extra is the one request that runs outside the ring. Only it uses the scratch buffer.
	extra     initiator.Request
	extraBusy bool
	scratch   []byte
}

func openRemote(ctx context.Context, text string, slots int, options initiator.Options) (*remote, error) {
	url, err := initiator.ParseURL(text)
	if err != nil {
		return nil, err
	}
	queue, err := initiator.OpenQueue(ctx, text, slots*cellSize+scratchSize, options)
	if err != nil {
		return nil, err
	}
	info := queue.Info()
	return &remote{
		Queue: queue, url: url, size: info.Size, blockSize: int64(info.BlockSize),
		requests: make([]initiator.Request, slots), chunks: make([]*chunk, slots), scratch: queue.Memory()[slots*cellSize:],
	}, nil
}

// widen extends a range to whole blocks.
func (r *remote) widen(from, to int64) (int64, int64) {
	return from &^ (r.blockSize - 1), (to + r.blockSize - 1) &^ (r.blockSize - 1)
}

// submit starts the request that finishes a chunk.
func (r *remote) submit(c *chunk, request initiator.Request) {
	request.Tag = c.slot
	c.busy, r.chunks[c.slot], r.requests[c.slot] = true, c, request
	r.inFlight++
	r.Submit(&r.requests[c.slot])
}

// submitExtra submits the extra request, once the one before it has finished.
func (r *remote) submitExtra(ctx context.Context, request initiator.Request) error {
	if err := r.awaitExtra(ctx); err != nil {
		return err
	}
	r.extra, r.extraBusy = request, true
	r.inFlight++
	r.Submit(&r.extra)
	return nil
}

func (r *remote) awaitExtra(ctx context.Context) (err error) {
	for r.extraBusy && err == nil {
		err = r.wait(ctx)
	}
	return err
}

// runExtra submits the extra request and waits for it. The requests of the ring go on meanwhile.
func (r *remote) runExtra(ctx context.Context, request initiator.Request) error {
	if err := r.submitExtra(ctx, request); err != nil {
		return err
	}
	return r.awaitExtra(ctx)
}

// ask sends a command that a disk need not have, and returns up to size bytes of its answer, which
// last until the next extra request. The answer is empty if the disk refuses the command.
func (r *remote) ask(ctx context.Context, cdb []byte, size int) ([]byte, error) {
	answer := r.scratch[:size]
	err := r.runExtra(ctx, initiator.Request{Op: initiator.OpCommand, Command: initiator.Command{CDB: cdb, In: answer}})
	if err != nil || r.extra.Err != nil {
		return nil, err
	}
	return answer[:r.extra.Transferred], nil
}

// wait takes note of every request that has finished. A failed chunk stays busy.
func (r *remote) wait(ctx context.Context) error {
	done, err := r.Wait(ctx)
	r.inFlight -= len(done)
	var extraFailure, chunkFailure error
	for _, request := range done {
		switch {
		case request == &r.extra:
			r.extraBusy, extraFailure = false, r.failureOf(request)
		case request.Err != nil:
			chunkFailure = cmp.Or(chunkFailure, r.failureOf(request))
		default:
			r.chunks[request.Tag].busy = false
		}
	}
	// A copy goes on after some failures of chunks, so those must not hide a failed flush.
	return cmp.Or(extraFailure, chunkFailure, err)
}

func (r *remote) wake() { r.Wake() }

// failureOf says what a failed request was for. It returns nil if the disk has refused a command from ask.
func (r *remote) failureOf(request *initiator.Request) error {
	switch {
	case request.Err == nil:
		return nil
	case request.Op == initiator.OpFlush:
		return fmt.Errorf("%v: cannot flush: %w", r.url, request.Err)
	case request.Op == initiator.OpRead:
		return fmt.Errorf("%v: cannot read at byte %d: %w", r.url, request.Offset, request.Err)
	case request.Op != initiator.OpCommand:
		return fmt.Errorf("%v: cannot write at byte %d: %w", r.url, request.Offset, request.Err)
	case request != &r.extra:
		return fmt.Errorf("%v: %w: %w", r.url, errOffload, request.Err)
	}
	if _, refused := errors.AsType[*initiator.SCSIError](request.Err); refused {
		return nil
	}
	return fmt.Errorf("%v: %w", r.url, request.Err)
}

// idleDisk is a destination that drops every chunk, and meanwhile keeps a disk's session alive.
type idleDisk struct{ *remote }

func (idleDisk) start(context.Context, *chunk) error { return nil }
