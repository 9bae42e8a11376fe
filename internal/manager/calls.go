package manager

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/config"
)

// callsPerFilesystem bounds the concurrent calls into one filesystem, and so the threads that a stalled one can
// block.
const callsPerFilesystem = 16

// call is a piece of work on one store.
type call struct {
	store   config.Store
	done    <-chan struct{}
	err     error // Valid once done is closed.
	overdue bool  // Whether a change has given up waiting for it. The manager's turn guards this.
}

func (c *call) ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// calls runs work on stores in the background. The calls for one store run in order, so that a file is closed
// before it is opened again.
type calls struct {
	mu     sync.Mutex
	mounts mountTable
	latest map[string]*call         // By the store's name, until it ends.
	slots  map[string]chan struct{} // By mount point.
}

func newCalls() *calls {
	return &calls{latest: map[string]*call{}, slots: map[string]chan struct{}{}}
}

func (cs *calls) refreshMounts() {
	mounts := readMounts()
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.mounts = mounts
}

// start runs work once the store's earlier calls have ended and, unless it is nil, after has been closed.
func (cs *calls) start(store config.Store, after <-chan struct{}, work func() error) *call {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	done := make(chan struct{})
	c, earlier, slots := &call{store: store, done: done}, cs.latest[store.Name], cs.slotsOf(store)
	cs.latest[store.Name] = c
	go func() {
		if earlier != nil {
			<-earlier.done
		}
		if after != nil {
			<-after
		}
		slots <- struct{}{}
		c.err = work()
		<-slots
		cs.mu.Lock()
		defer cs.mu.Unlock()
		if cs.latest[store.Name] == c {
			delete(cs.latest, store.Name)
		}
		close(done)
	}()
	return c
}

// unfinished returns the last call of each store that has any.
func (cs *calls) unfinished() []*call {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return slices.Collect(maps.Values(cs.latest))
}

// slotsOf returns the semaphore of a store's filesystem. Any other kind of store has its own.
func (cs *calls) slotsOf(store config.Store) chan struct{} {
	if !store.HasPath() || store.IsDevice() {
		return make(chan struct{}, 1)
	}
	mount := cs.mounts.pointOf(store.Path)
	if cs.slots[mount] == nil {
		cs.slots[mount] = make(chan struct{}, callsPerFilesystem)
	}
	return cs.slots[mount]
}

// await waits for the calls. It gives up when ctx ends, or when the timeout passes without any call ending. It
// returns the calls that it gave up on, and marks them so that a later await skips them.
func await(ctx context.Context, timeout time.Duration, all []*call) (overdue []*call) {
	var pending []*call
	for _, c := range all {
		if !c.overdue && !c.ended() {
			pending = append(pending, c)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	progress := make(chan struct{}, len(pending))
	for _, c := range pending {
		go func() {
			select {
			case <-c.done:
			case <-ctx.Done():
			}
			progress <- struct{}{}
		}()
	}
	timer := time.AfterFunc(timeout, cancel)
	defer timer.Stop()
	for range pending {
		<-progress
		timer.Reset(timeout)
	}
	for _, c := range pending {
		if !c.ended() {
			c.overdue, overdue = true, append(overdue, c)
		}
	}
	return overdue
}
