package iwarp

import (
	"fmt"
	"slices"

	"github.com/goiser/goiser/verbs"
)

// window belongs to its queue pair and is guarded by that lock. Its grant keeps the last key.
type window struct {
	grant
	queue   *queuePair
	initial verbs.Key
	region  *region // Nil unless bound.
	reads   int     // Outstanding Reads that it is the sink of.
}

// windowBlock is a range of keys that one queue pair has claimed.
type windowBlock struct {
	number  uint32
	windows []*window
}

func (w *window) InitialKey() verbs.Key { return w.initial }

func (q *queuePair) NewWindow() (verbs.Window, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, fmt.Errorf("allocate a memory window: %w", errQueueClosed)
	}
	dev := q.domain.device
	dev.mu.Lock()
	defer dev.mu.Unlock()
	limit := dev.limits.MaxWindows
	if q.config.Type1Windows {
		limit = dev.limits.MaxType1Windows
	}
	if dev.windows >= limit {
		return nil, fmt.Errorf("allocate a memory window: the device has only %d of that type", limit)
	}
	if len(q.blocks) == 0 || len(q.blocks[len(q.blocks)-1].windows) == blockSize {
		number, ok := dev.freeBlocks.take(maxBlocks)
		if !ok {
			return nil, fmt.Errorf("allocate a memory window: all %d ranges of keys are in use; close some connections", maxBlocks)
		}
		q.blocks = append(q.blocks, windowBlock{number: number})
	}
	block := &q.blocks[len(q.blocks)-1]
	key := windowBit | verbs.Key(block.number<<16) | verbs.Key(len(block.windows)<<8)
	w := &window{grant: grant{key: key}, queue: q, initial: key}
	block.windows = append(block.windows, w)
	dev.windows++
	return w, nil
}

// boundWindow returns the window of this queue pair that is bound under key, or nil.
func (q *queuePair) boundWindow(key verbs.Key) *window {
	number, place := uint32(key&^windowBit)>>16, int(key>>8)%blockSize
	for i := range q.blocks {
		if block := &q.blocks[i]; block.number == number && place < len(block.windows) {
			if w := block.windows[place]; w.key == key && w.region != nil {
				return w
			}
		}
	}
	return nil
}

func (q *queuePair) hasWindowOn(r *region) bool {
	return r.access&verbs.BindWindows != 0 && slices.ContainsFunc(q.blocks, func(block windowBlock) bool {
		return slices.ContainsFunc(block.windows, func(w *window) bool { return w.region == r })
	})
}

func (q *queuePair) bind(request *work) {
	w, r, memory := request.window, request.region, request.head.Bytes
	needs := verbs.BindWindows
	if request.access&verbs.RemoteWrite != 0 {
		needs |= verbs.LocalWrite
	}
	_, cause := r.reach(verbs.Address(memory), len(memory), needs)
	type1 := q.config.Type1Windows
	switch {
	case w.region != nil && !type1:
		q.fail(verbs.BindFailed, "the window is still bound under key %#x", w.key)
	case type1 && request.key != w.key.Next(), request.key == w.key || (request.key^w.key)&^callerBitsMask != 0:
		q.fail(verbs.BindFailed, "key %#x cannot follow the window's key %#x", request.key, w.key)
	case len(memory) == 0 && type1:
		q.unbind(w)
		w.key = request.key
	case len(memory) == 0 || len(memory) > q.maxTransfer:
		q.fail(verbs.BindFailed, "a window opens 1 to %d bytes, not %d", q.maxTransfer, len(memory))
	case q.localGrant(r.key) != &r.grant:
		q.fail(verbs.BindFailed, "the region is closed or in another domain")
	case cause != noFault:
		q.fail(verbs.BindFailed, "%d bytes of the region with key %#x: %v", len(memory), r.key, cause)
	default:
		if w.region != nil {
			q.unbind(w)
		}
		w.grant, w.region = grant{memory: memory, key: request.key, access: request.access}, r
	}
}

// invalidate runs a local Invalidate.
func (q *queuePair) invalidate(key verbs.Key) {
	w := q.boundWindow(key)
	if w == nil || q.config.Type1Windows {
		q.fail(verbs.BindFailed, "cannot invalidate key %#x: no type 2 window is bound under it", key)
		return
	}
	q.unbind(w)
}

// unbind closes a window at its owner's request.
func (q *queuePair) unbind(w *window) {
	q.late.landIn(&w.grant)
	if q.servesPeerFrom(&w.grant) {
		q.fail(verbs.RemoteAccess, "key %#x was invalidated while the peer was using it", w.key)
	}
	w.region = nil
}
