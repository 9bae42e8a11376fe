package lun

import "sync"

// flusher lets concurrent flushes share a sync, and remembers a failure for
// good: the kernel may have dropped the pages, so a later success would lie.
type flusher struct {
	sync func() error

	mu             sync.Mutex
	changed        sync.Cond
	started, ended uint64 // syncs, which run one at a time
	err            error
}

func (f *flusher) init(sync func() error) { f.sync, f.changed.L = sync, &f.mu }

// flush returns after a sync that began after the call.
func (f *flusher) flush() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for needed := f.started + 1; f.err == nil && f.ended < needed; {
		if f.started > f.ended {
			f.changed.Wait()
			continue
		}
		f.started++
		f.mu.Unlock()
		err := f.sync()
		f.mu.Lock()
		f.ended, f.err = f.started, err
		f.changed.Broadcast()
	}
	return f.err
}

// failure returns the error of the sync that failed, if one has.
func (f *flusher) failure() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.err
}
