package lun

import (
	"sync"
	"time"
)

const (
	// maxWorkers bounds the calls that one disk has in its backend.
	maxWorkers = 64

	// A write was quick if it took less than this, plus a nanosecond per byte:
	// it was copied into a cache, and waited for no device.
	quickTime = 40 * time.Microsecond
	// maxSlowness bounds the lead of slow writes over quick ones. From half of it,
	// writes are expected to block.
	maxSlowness = 8
	// batchTime is how much work a sprinter does before it delivers.
	batchTime = 35 * time.Microsecond
	// watchInterval is how often a sprinter is checked for having stalled.
	watchInterval = 2 * time.Millisecond
)

// workers run the commands of one disk that may block.
//
// Most of those are buffered writes, which may block but hardly ever do. Waking
// a goroutine for each would cost more than the write, so one worker, the
// sprinter, runs them back to back and delivers them in batches. Before a worker
// starts on anything that is expected to block, it calls another to the queue,
// which keeps a real device busy. A watchdog replaces a sprinter that stalls.
type workers struct {
	mu      sync.Mutex
	called  sync.Cond
	waiting queue

	count, idle int
	calling     bool // a worker has been called, and has yet to look at the queue
	stopping    bool
	exited      sync.WaitGroup

	sprinter *Command // what the sprinter is running
	slowness int
	held     queue // done, but not delivered
	heldTime time.Duration

	watchdog *time.Timer
	watching bool
	sprinted bool // a sprint has begun since the watchdog last looked
}

func (w *workers) init() {
	w.called.L = &w.mu
	w.watchdog = time.AfterFunc(time.Hour, w.watch)
	w.watchdog.Stop()
}

func (w *workers) submit(batch queue) {
	w.mu.Lock()
	w.waiting.join(batch)
	w.staff()
	w.mu.Unlock()
}

// staff calls a worker, unless one is about to come to the queue anyway.
func (w *workers) staff() {
	switch {
	case w.waiting.empty() || w.calling || w.sprinter != nil:
	case w.idle > 0:
		w.idle--
		w.calling = true
		w.called.Signal()
	case w.count < maxWorkers:
		w.count++
		w.calling = true
		w.exited.Go(w.work)
	}
}

func (w *workers) work() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.stopping {
		w.calling = false
		for w.sprinter == nil && !w.waiting.empty() {
			w.run(w.waiting.pop())
		}
		if w.stopping {
			return
		}
		w.idle++
		w.called.Wait()
	}
}

// run runs one command. It is called with mu held, and lets go of it meanwhile.
func (w *workers) run(c *Command) {
	cached := c.isCachedWrite() && !c.disk().properties.Uncached
	if cached && w.slowness < maxSlowness/2 {
		w.beginSprint(c)
	} else {
		w.staff()
		w.deliver()
	}
	w.mu.Unlock()
	began := time.Now()
	c.finish(c.execute(c.operation.run))
	took := time.Since(began)
	w.mu.Lock()

	if cached && took < quickTime+time.Duration(c.Length) {
		w.slowness = max(w.slowness-1, 0)
	} else if cached {
		w.slowness = min(w.slowness+1, maxSlowness)
	}
	w.held.push(c)
	w.heldTime += took
	sprinting := w.sprinter == c
	if sprinting {
		w.sprinter = nil
	}
	if !sprinting || w.waiting.empty() || w.heldTime >= batchTime {
		w.deliver()
	}
}

func (w *workers) beginSprint(c *Command) {
	w.sprinter, w.sprinted = c, true
	if !w.watching {
		w.watching = true
		w.watchdog.Reset(watchInterval)
	}
}

// deliver returns the held commands to their nexuses. It lets go of mu
// meanwhile, since waking a session can take a system call.
func (w *workers) deliver() {
	if w.held.empty() {
		return
	}
	done := w.held.take()
	w.heldTime = 0
	w.mu.Unlock()
	deliver(done)
	w.mu.Lock()
}

// watch is the watchdog. It stays armed for as long as sprints keep beginning.
func (w *workers) watch() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sprinted && !w.stopping {
		w.sprinted = false
		w.watchdog.Reset(watchInterval)
		return
	}
	w.watching = false
	if w.sprinter != nil {
		w.sprinter, w.slowness = nil, maxSlowness
		w.staff()
		w.deliver()
	}
}

// sweep takes aborted commands out of the queue, where a stalled backend could
// keep them for ever.
func (w *workers) sweep() {
	w.mu.Lock()
	defer w.mu.Unlock()
	all := w.waiting.take()
	for c := all.pop(); c != nil; c = all.pop() {
		if c.Aborted() {
			w.held.push(c)
		} else {
			w.waiting.push(c)
		}
	}
	w.deliver()
}

func (w *workers) stop() {
	w.mu.Lock()
	w.stopping = true
	w.watchdog.Stop()
	w.called.Broadcast()
	w.mu.Unlock()
	w.exited.Wait()
}
