package lun

import (
	"sync"
	"time"
)

// maxWorkers bounds the calls that one disk has in its backend, sprints aside.
const maxWorkers = 64

// workers run the commands of one disk that are expected to block. Each calls the
// next to the queue before it starts, so a session wakes only one for a batch.
type workers struct {
	mu      sync.Mutex
	called  sync.Cond
	waiting queue

	count, idle int
	calling     bool // a worker has been called, and has yet to look at the queue
	stopping    bool
	exited      sync.WaitGroup
}

func (w *workers) init() { w.called.L = &w.mu }

func (w *workers) submit(batch queue) {
	w.mu.Lock()
	w.waiting.join(batch)
	w.staff()
	w.mu.Unlock()
}

// staff calls a worker, unless one is about to come to the queue anyway.
func (w *workers) staff() {
	switch {
	case w.waiting.empty() || w.calling:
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
		for c := w.waiting.pop(); c != nil; c = w.waiting.pop() {
			w.staff()
			w.mu.Unlock()
			c.run()
			c.deliver()
			w.mu.Lock()
		}
		if w.stopping {
			return
		}
		w.idle++
		w.called.Wait()
	}
}

// run runs a command that may block.
func (c *Command) run() {
	buffered, began := c.isBufferedWrite(), time.Now()
	c.finish(c.execute(c.operation.run))
	if buffered {
		c.disk().pace.note(time.Since(began), c.Length)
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
			c.deliver()
		} else {
			w.waiting.push(c)
		}
	}
}

func (w *workers) stop() {
	w.mu.Lock()
	w.stopping = true
	w.called.Broadcast()
	w.mu.Unlock()
	w.exited.Wait()
}
