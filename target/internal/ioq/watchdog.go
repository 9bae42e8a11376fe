package ioq

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/target/internal/volume"
)

const (
	// watchInterval is the time between the watchdog's scans. A run that it sees twice is waiting for storage, so
	// a stall holds its reactor up for 20 to 40 ms. Each scan wakes threads: at 5 ms, that cost a tenth of the
	// speed at depth 1 on two cores.
	watchInterval = 20 * time.Millisecond
	// idleScans is for how many scans the watchdog keeps watching a runner that makes no calls.
	idleScans = 5
)

// watchdog finds runners that have blocked in an inline call. It has a new goroutine take over the reactor, and
// the blocked one leaves the reactor when its call returns. It sleeps while no runner makes any calls.
type watchdog struct {
	mu      sync.Mutex
	runners []*Runner
	timer   *time.Timer
	blocked map[blockedCall]volume.Ticket
}

// blockedCall is an inline call whose reactor another goroutine has taken over.
type blockedCall struct {
	runner *Runner
	call   uint64
}

// inlineWatch is what the watchdog knows of one runner.
type inlineWatch struct {
	// calls is odd during an inline call. Whichever of the owner and the watchdog makes it even
	// again decides who owns the runner afterwards.
	calls   atomic.Uint64
	runs    atomic.Uint64 // Counts the runs of calls.
	queue   *Queue        // The queue of the latest call.
	watched atomic.Bool

	// The watchdog's lock guards these.
	seen, seenRun uint64
	unchanged     int
}

func (r *Runner) beginCall(q *Queue) (call uint64) {
	r.watch.queue = q
	call = r.watch.calls.Add(1)
	if !r.watch.watched.Load() {
		r.scheduler.watchdog.add(r)
	}
	return call
}

// endCall reports whether the caller still owns the runner.
func (r *Runner) endCall(call uint64, q *Queue) (owner bool) {
	if r.watch.calls.CompareAndSwap(call, call+1) {
		return true
	}
	w := &r.scheduler.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	key := blockedCall{r, call}
	q.domain.blocked.Add(-1)
	q.volume.End(w.blocked[key])
	delete(w.blocked, key)
	return false
}

func (w *watchdog) add(r *Runner) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r.watch.watched.Swap(true) {
		return
	}
	w.runners = append(w.runners, r)
	switch {
	case w.timer == nil:
		w.timer, w.blocked = time.AfterFunc(watchInterval, w.scan), map[blockedCall]volume.Ticket{}
	case len(w.runners) == 1:
		w.timer.Reset(watchInterval)
	}
}

func (w *watchdog) scan() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.runners = slices.DeleteFunc(w.runners, w.scanRunner)
	if len(w.runners) > 0 {
		w.timer.Reset(watchInterval)
	}
}

// scanRunner reports whether the runner needs no more watching.
func (w *watchdog) scanRunner(r *Runner) (idle bool) {
	watch := &r.watch
	call := watch.calls.Load()
	run := watch.runs.Load()
	if call%2 == 1 && run == watch.seenRun && watch.calls.CompareAndSwap(call, call+1) {
		w.takeOver(r, call)
	}
	if call%2 == 1 || call != watch.seen {
		watch.seen, watch.seenRun, watch.unchanged = call, run, 0
		return false
	}
	watch.unchanged++
	if watch.unchanged < idleScans {
		return false
	}
	// A call that begins now either finds watched false, or is found here.
	watch.watched.Store(false)
	idle = watch.calls.Load() == call
	watch.watched.Store(!idle)
	return idle
}

func (w *watchdog) takeOver(r *Runner, call uint64) {
	q := r.watch.queue
	q.disableInline()
	q.domain.blocked.Add(1)
	w.blocked[blockedCall{r, call}] = q.volume.Begin()
	r.takeOver()
}
