package volume

import (
	"errors"
	"sync"
	"sync/atomic"
)

// flusher lets concurrent flushes share a sync, and remembers a failure for good. The kernel may have dropped
// the pages that it could not write, so a later sync can succeed although data is lost.
type flusher struct {
	mu             sync.Mutex
	changed        sync.Cond
	started, ended uint64 // Counts of syncs, which run one at a time.
	lost           atomic.Pointer[Error]
	needed         atomic.Bool // Whether the volume has ever been writable.
}

// AllowWrites says that the volume may be written from now on. Until then, Flush does not call the
// backend, which may have nothing to sync with.
func (v *Volume) AllowWrites() { v.flusher.needed.Store(v.backend != nil) }

// Flush returns after a sync that began after the call.
func (v *Volume) Flush() error {
	if !v.flusher.needed.Load() {
		return nil
	}
	f := &v.flusher
	f.mu.Lock()
	defer f.mu.Unlock()
	for needed := f.started + 1; f.lost.Load() == nil && f.ended < needed; {
		if f.started > f.ended {
			f.changed.Wait()
			continue
		}
		f.started++
		f.mu.Unlock()
		err := v.Call(v.backend.Sync)
		if lost, ok := errors.AsType[*Error](v.failure(err, flushing, 0)); ok {
			f.lost.Store(lost)
		}
		f.mu.Lock()
		f.ended = f.started
		f.changed.Broadcast()
	}
	return v.LostFlush()
}

// LostFlush returns the error of the sync that failed, if one has. No write is durable after that,
// since what it depends on may be gone.
func (v *Volume) LostFlush() error {
	if lost := v.flusher.lost.Load(); lost != nil {
		return lost
	}
	return nil
}
