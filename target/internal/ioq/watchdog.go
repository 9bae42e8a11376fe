package ioq

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/target/internal/volume"
)

const (
	// watchInterval is the time between the watchdog's looks. A RunInline that it sees twice is
	// waiting for storage, so a stall holds its session up for 20 to 40 ms. Each look wakes threads:
	// at 5 ms, that cost a tenth of the speed at depth 1 on two cores.
	watchInterval = 20 * time.Millisecond
	// idleLooks is how long the watchdog keeps watching a channel that makes no calls.
	idleLooks = 5
)

// watchdog relieves the owners of channels that have blocked in an inline call. It sleeps while no
// channel makes any.
type watchdog struct {
	mu       sync.Mutex
	channels []*Channel
	timer    *time.Timer
	blocked  map[blockedCall]volume.Ticket
}

// blockedCall is an inline call whose goroutine has been relieved.
type blockedCall struct {
	channel *Channel
	call    uint64
}

// inlineWatch is what the watchdog knows of one channel.
type inlineWatch struct {
	// calls is odd during an inline call. Whichever of the owner and the watchdog makes it even
	// again decides who owns the channel afterwards.
	calls   atomic.Uint64
	runs    atomic.Uint64 // Counts the calls of RunInline.
	queue   *Queue        // That of the latest call.
	watched atomic.Bool

	// The watchdog's lock guards these.
	seen, seenRun uint64
	unchanged     int
}

func (c *Channel) beginCall(q *Queue) (call uint64) {
	c.watch.queue = q
	call = c.watch.calls.Add(1)
	if !c.watch.watched.Load() {
		c.scheduler.watchdog.add(c)
	}
	return call
}

// endCall reports whether the caller still owns the channel.
func (c *Channel) endCall(call uint64, q *Queue) (owner bool) {
	if c.watch.calls.CompareAndSwap(call, call+1) {
		return true
	}
	w := &c.scheduler.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	key := blockedCall{c, call}
	q.domain.blocked.Add(-1)
	q.volume.End(w.blocked[key])
	delete(w.blocked, key)
	return false
}

func (w *watchdog) add(c *Channel) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.watch.watched.Swap(true) {
		return
	}
	w.channels = append(w.channels, c)
	switch {
	case w.timer == nil:
		w.timer, w.blocked = time.AfterFunc(watchInterval, w.look), map[blockedCall]volume.Ticket{}
	case len(w.channels) == 1:
		w.timer.Reset(watchInterval)
	}
}

func (w *watchdog) look() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.channels = slices.DeleteFunc(w.channels, w.lookAt)
	if len(w.channels) > 0 {
		w.timer.Reset(watchInterval)
	}
}

// lookAt reports whether the channel needs no more watching.
func (w *watchdog) lookAt(c *Channel) (idle bool) {
	watch := &c.watch
	call := watch.calls.Load()
	run := watch.runs.Load()
	if call%2 == 1 && run == watch.seenRun && watch.calls.CompareAndSwap(call, call+1) {
		w.relieve(c, call)
	}
	if call%2 == 1 || call != watch.seen {
		watch.seen, watch.seenRun, watch.unchanged = call, run, 0
		return false
	}
	watch.unchanged++
	if watch.unchanged < idleLooks {
		return false
	}
	// A call that begins now either finds watched false, or is found here.
	watch.watched.Store(false)
	idle = watch.calls.Load() == call
	watch.watched.Store(!idle)
	return idle
}

func (w *watchdog) relieve(c *Channel, call uint64) {
	q := c.watch.queue
	q.trip()
	q.domain.blocked.Add(1)
	w.blocked[blockedCall{c, call}] = q.volume.Begin()
	c.relieve()
}
