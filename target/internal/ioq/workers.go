package ioq

import (
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/internal/fifo"
)

// A worker that is blocked in the kernel costs a thread, so the workers that run at once are bounded
// at three levels. At each level, one that stalls leaves room for the rest:
//
//   - A volume gets another worker only while it has fewer than its domain has left, so it takes at
//     most half of those.
//   - A domain gets another only while it has less than a quarter of what the server has left.
//   - A domain always gets one.
const (
	serverWorkers  = 768
	domainShare    = 4
	domainWorkers  = 128
	controlWorkers = 64
	// VolumeWorkers is the most calls of one class that a volume has in its backend at once.
	VolumeWorkers = domainWorkers / 2
)

// class is a set of kinds that share workers.
type class uint8

const (
	dataClass class = iota
	controlClass
	copyClass
	classes
)

func (op *Op) workQueue() *workQueue {
	switch op.Kind {
	case Bulk:
		return &op.Queue.bulk
	case Control:
		return &op.Queue.workQueues[controlClass]
	case Copy:
		return &op.Queue.workQueues[copyClass]
	}
	return &op.Queue.workQueues[dataClass]
}

// workQueue is one volume's operations of one class. Its pool's lock guards it.
type workQueue struct {
	queue   *Queue
	pool    *pool
	waiting list
	running int
	listed  bool // Whether it is in the pool's ready queue.
}

// pool is one domain's workers for one class. A worker that takes an operation first wakes another worker for
// the next, so a session wakes only one for a whole batch.
type pool struct {
	class class
	limit int
	total *atomic.Int32 // The workers that are running in the whole server.

	mu       sync.Mutex
	wakeup   sync.Cond
	ready    fifo.Queue[*workQueue] // The queues with operations that wait, served round robin.
	running  int
	peak     int // The most that have run at once since the last trim.
	idle     int
	surplus  int  // Workers that have been woken to exit.
	waking   bool // Whether a worker has been woken, and has yet to look at the queue.
	stopping bool
	exited   sync.WaitGroup
}

func (p *pool) init(c class, total *atomic.Int32) {
	p.class, p.limit, p.total, p.wakeup.L = c, domainWorkers, total, &p.mu
	if c == controlClass {
		p.limit = controlWorkers
	}
}

// submit queues operations for the workers.
func (w *workQueue) submit(ops list) {
	if w.pool.class == dataClass { // Other classes may wait for something else than this volume's storage, which is no stall.
		for op := ops.head; op != nil; op = op.next {
			op.ticket = w.queue.volume.Begin()
		}
	}
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.waiting.join(ops)
	w.offer()
}

// offer tells the pool's workers if the queue has work.
func (w *workQueue) offer() {
	if !w.listed && !w.waiting.empty() {
		w.listed = true
		w.pool.ready.Push(w)
	}
	w.pool.wakeWorker()
}

// finish returns an operation that was in the queue to its channel.
func (w *workQueue) finish(op *Op, err error) {
	if w.pool.class == dataClass {
		w.queue.volume.End(op.ticket)
	}
	if op.channel != nil { // The scheduler's own operations have none, and may be queued again by now.
		op.Err = err
		op.channel.deliver(op)
	}
}

// removeBarred ends the operations that wait for a worker and may no longer run. A stalled backend could
// keep them in the queue for ever.
func (w *workQueue) removeBarred() {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	all := w.waiting.take()
	for op := all.pop(); op != nil; op = all.pop() {
		// A write that waits for its flush has been stored, so it is too late to refuse it.
		if err := op.Client.Check(); err != nil && (op.Kind != flush || op.Client.Aborted()) {
			w.finish(op, err)
		} else {
			w.waiting.push(op)
		}
	}
}

func (p *pool) hasRoom() bool {
	return p.running == 0 || p.running < min(p.limit, (serverWorkers-int(p.total.Load()))/domainShare)
}

// mayRun reports whether the queue may have another worker. The data operations of a held volume stay queued, so
// that they take no workers from other volumes.
func (w *workQueue) mayRun() bool {
	q, running := w.queue, w.running
	if w.pool.class == dataClass {
		if q.volume.Held() || w == &q.bulk && w.running >= q.bulkWorkers() {
			return false
		}
		running = q.workQueues[dataClass].running + q.bulk.running
	}
	return running < w.pool.limit-w.pool.running
}

// bulkWorkers returns how many Bulk operations may run at once. On cached storage they only use the processor or
// wait for the file's lock. A second one would gain nothing, take time from the reactors, and lock more bytes
// against readers.
func (q *Queue) bulkWorkers() int {
	if q.volume.Cached() {
		return 1
	}
	return VolumeWorkers / 2
}

// next moves a queue that may run to the front of ready, and reports whether there is one.
func (p *pool) next() bool {
	if !p.hasRoom() {
		return false
	}
	for range p.ready.Len() {
		w := p.ready.Front()
		if !w.waiting.empty() && w.mayRun() {
			return true
		}
		p.ready.Pop()
		w.listed = !w.waiting.empty()
		if w.listed {
			p.ready.Push(w)
		}
	}
	return false
}

// wakeWorker wakes or starts a worker if there is work, unless one is already on its way.
func (p *pool) wakeWorker() {
	if p.waking || !p.next() {
		return
	}
	p.waking = true
	if p.idle > 0 {
		p.idle--
		p.wakeup.Signal()
	} else {
		p.exited.Go(p.work)
	}
}

func (p *pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.stopping {
		p.waking = false
		for p.next() {
			p.runNext()
		}
		if p.stopping {
			return
		}
		p.idle++
		p.wakeup.Wait()
		if p.surplus > 0 {
			p.surplus--
			return
		}
	}
}

// runNext runs the first operation of the first ready queue. It unlocks the pool meanwhile.
func (p *pool) runNext() {
	w := p.ready.Pop()
	op := w.waiting.pop()
	w.listed = false
	w.running++
	p.running++
	p.peak = max(p.peak, p.running)
	p.total.Add(1)
	w.offer()
	p.mu.Unlock()

	w.finish(op, op.run())

	p.mu.Lock()
	w.running--
	p.running--
	p.total.Add(-1)
}

// trim ends idle workers, down to twice as many as have run at once since the last call. That margin keeps a
// steady load from starting new ones, although each worker wakes another before it runs.
func (p *pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; p.idle > 2*p.peak-p.running; p.idle-- {
		p.surplus++
		p.wakeup.Signal()
	}
	p.peak = p.running
}

func (p *pool) stop() {
	p.mu.Lock()
	p.stopping = true
	p.wakeup.Broadcast()
	p.mu.Unlock()
	p.exited.Wait()
}
