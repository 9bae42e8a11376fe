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

func (op *Op) lane() *lane {
	switch op.Kind {
	case Bulk:
		return &op.Queue.bulk
	case Control:
		return &op.Queue.lanes[controlClass]
	case Copy:
		return &op.Queue.lanes[copyClass]
	}
	return &op.Queue.lanes[dataClass]
}

// lane is one volume's operations of one class. Its pool's lock guards it.
type lane struct {
	queue   *Queue
	pool    *pool
	waiting list
	running int
	listed  bool // Whether it is in the pool's ready queue.
}

// pool is one domain's workers for one class. Each calls the next to the queue before it starts, so
// a session wakes only one for a batch.
type pool struct {
	class class
	limit int
	total *atomic.Int32 // The workers that are running in the whole server.

	mu       sync.Mutex
	called   sync.Cond
	ready    fifo.Queue[*lane] // Those with operations that wait. They take turns.
	running  int
	peak     int // The most that have run at once since the last trim.
	idle     int
	surplus  int  // Workers that have been woken to exit.
	calling  bool // A worker has been called, and has yet to look at the queue.
	stopping bool
	exited   sync.WaitGroup
}

func (p *pool) init(c class, total *atomic.Int32) {
	p.class, p.limit, p.total, p.called.L = c, domainWorkers, total, &p.mu
	if c == controlClass {
		p.limit = controlWorkers
	}
}

// submit queues operations for the lane's workers.
func (l *lane) submit(ops list) {
	if l.pool.class == dataClass { // The others may wait for what is not this volume's storage.
		for op := ops.head; op != nil; op = op.next {
			op.ticket = l.queue.volume.Begin()
		}
	}
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.waiting.join(ops)
	l.offer()
}

// offer lets the pool's workers know if the lane has work.
func (l *lane) offer() {
	if !l.listed && !l.waiting.empty() {
		l.listed = true
		l.pool.ready.Push(l)
	}
	l.pool.staff()
}

// finish gives back an operation that was queued in the lane.
func (l *lane) finish(op *Op, err error) {
	if l.pool.class == dataClass {
		l.queue.volume.End(op.ticket)
	}
	if op.channel != nil { // The scheduler's own operations have none, and may be queued again by now.
		op.Err = err
		op.channel.deliver(op)
	}
}

// sweep ends the operations that wait for a worker and may no longer run. A stalled backend could
// keep them in the queue for ever.
func (l *lane) sweep() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	all := l.waiting.take()
	for op := all.pop(); op != nil; op = all.pop() {
		// A write that waits for its flush has been stored, so it is too late to refuse it.
		if err := op.Client.Check(); err != nil && (op.Kind != flush || op.Client.Aborted()) {
			l.finish(op, err)
		} else {
			l.waiting.push(op)
		}
	}
}

func (p *pool) hasRoom() bool {
	return p.running == 0 || p.running < min(p.limit, (serverWorkers-int(p.total.Load()))/domainShare)
}

// mayRun leaves the data of a held volume in its queue, where it keeps no worker from other volumes.
func (l *lane) mayRun() bool {
	q, running := l.queue, l.running
	if l.pool.class == dataClass {
		if q.volume.Held() || l == &q.bulk && l.running >= q.bulkWorkers() {
			return false
		}
		running = q.lanes[dataClass].running + q.bulk.running
	}
	return running < l.pool.limit-l.pool.running
}

// bulkWorkers returns how many Bulk operations may run at once. On a cache they use the processor or
// wait for the file's lock, so a second would only take time from the reactors, and lock more against readers.
func (q *Queue) bulkWorkers() int {
	if q.volume.Cached() {
		return 1
	}
	return VolumeWorkers / 2
}

// next moves a lane that may run to the front of the ready queue, and reports whether there is one.
func (p *pool) next() bool {
	if !p.hasRoom() {
		return false
	}
	for range p.ready.Len() {
		l := p.ready.Front()
		if !l.waiting.empty() && l.mayRun() {
			return true
		}
		p.ready.Pop()
		l.listed = !l.waiting.empty()
		if l.listed {
			p.ready.Push(l)
		}
	}
	return false
}

// staff calls a worker, unless one is about to come to the queue anyway.
func (p *pool) staff() {
	if p.calling || !p.next() {
		return
	}
	p.calling = true
	if p.idle > 0 {
		p.idle--
		p.called.Signal()
	} else {
		p.exited.Go(p.work)
	}
}

func (p *pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.stopping {
		p.calling = false
		for p.next() {
			p.runNext()
		}
		if p.stopping {
			return
		}
		p.idle++
		p.called.Wait()
		if p.surplus > 0 {
			p.surplus--
			return
		}
	}
}

// runNext runs the first operation of the first lane, without the lock.
func (p *pool) runNext() {
	l := p.ready.Pop()
	op := l.waiting.pop()
	l.listed = false
	l.running++
	p.running++
	p.peak = max(p.peak, p.running)
	p.total.Add(1)
	l.offer()
	p.mu.Unlock()

	l.finish(op, op.run())

	p.mu.Lock()
	l.running--
	p.running--
	p.total.Add(-1)
}

// trim ends idle workers, down to twice as many as have run at once since the last call. A steady load
// then starts no new ones, though each worker calls another before it runs.
func (p *pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; p.idle > 2*p.peak-p.running; p.idle-- {
		p.surplus++
		p.called.Signal()
	}
	p.peak = p.running
}

func (p *pool) stop() {
	p.mu.Lock()
	p.stopping = true
	p.called.Broadcast()
	p.mu.Unlock()
	p.exited.Wait()
}
