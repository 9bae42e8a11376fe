package initiator

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// status is what the owner shows to other goroutines.
type status struct {
	info atomic.Pointer[Info]

	mu    sync.Mutex
	paths []PathStatus
	stats Stats
}

// Info describes the disk as it was last seen. Its size follows the target's announcements.
func (q *Queue) Info() Info { return *q.status.info.Load() }

// Paths describes the sessions, in the order of their URLs.
func (q *Queue) Paths() []PathStatus {
	q.status.mu.Lock()
	defer q.status.mu.Unlock()
	return slices.Clone(q.status.paths)
}

// Stats counts what recovery has done so far.
func (q *Queue) Stats() Stats {
	q.status.mu.Lock()
	defer q.status.mu.Unlock()
	return q.status.stats
}

func (q *Queue) count(counter *int64) {
	q.status.mu.Lock()
	defer q.status.mu.Unlock()
	*counter++
}

func (q *Queue) describe(d *description) {
	q.disk = d
	q.status.info.Store(&d.Info)
}

func (q *Queue) publish() {
	paths := make([]PathStatus, len(q.paths))
	for i, p := range q.paths {
		paths[i] = PathStatus{
			URL: p.url.String(), Transport: p.url.Transport, ISID: fmt.Sprintf("%x", p.isid),
			State: p.state, Since: p.since, Reconnects: p.reconnects,
		}
		if q.closed {
			paths[i].State = PathClosed
		} else if p.err != nil {
			paths[i].Error = p.err.Error()
		}
	}
	q.status.mu.Lock()
	defer q.status.mu.Unlock()
	q.status.paths = paths
}
