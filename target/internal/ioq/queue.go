package ioq

import (
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/target/internal/volume"
)

// Queue schedules the operations on one volume. It is safe for concurrent use.
type Queue struct {
	scheduler *Scheduler
	id        uint64
	volume    *volume.Volume
	domain    *domain
	lanes     [classes]lane
	bulk      lane // A second lane of the data class.
	speed     speed
	checker   checker
	starved   atomic.Int32
	place     int // In the scheduler's list, whose lock guards this.
}

func newQueue(s *Scheduler, id uint64, v *volume.Volume, d *domain) *Queue {
	q := &Queue{scheduler: s, id: id, volume: v, domain: d}
	for c := range classes {
		q.lanes[c] = lane{queue: q, pool: &d.pools[c]}
	}
	q.bulk = lane{queue: q, pool: &d.pools[dataClass]}
	q.checker.op = Op{Kind: Control, Queue: q, Client: &q.checker}
	v.OnRelease(func() { q.lanes[dataClass].submit(list{}) })
	return q
}

// Volume returns the queue's volume.
func (q *Queue) Volume() *volume.Volume { return q.volume }

// IDs returns a number for the volume and one for its failure domain. The scheduler reuses neither.
func (q *Queue) IDs() (volume, domain uint64) { return q.id, q.domain.id }

// CountStarved adds to the number of sessions whose commands for the volume wait for a buffer. If
// its domain has stalled, the volume then counts as stalled too, though no call has reached it.
func (q *Queue) CountStarved(change int32) { q.starved.Add(change) }

func (q *Queue) submit(op *Op) {
	op.next = nil
	op.lane().submit(list{op, op})
}

// Interrupt ends the operations that may no longer run and are only waiting, for a worker or for a
// lock. It does not block, and reports whether any such operation still has a lock.
func (q *Queue) Interrupt() (running bool) {
	for c := range classes {
		q.lanes[c].sweep()
	}
	q.bulk.sweep()
	return q.volume.Interrupt()
}

// check has a worker ask whether the volume's storage is still in place, if its backend can say.
func (q *Queue) check() {
	if q.volume.Checkable() {
		q.checker.start()
	}
}

// Inspect asks the backend for its size, and whether its storage is still in place. It does not
// block. A worker calls answer with the size, which is zero if the backend cannot say.
func (q *Queue) Inspect(answer func(size int64)) {
	q.checker.mu.Lock()
	q.checker.asking = append(q.checker.asking, answer)
	q.checker.mu.Unlock()
	q.checker.start()
}

// Flush flushes the volume, and waits for that.
func (q *Queue) Flush() error { return q.call(q.volume.Flush) }

// Close flushes the volume, and returns when its backend has no call left. No operation may follow.
func (q *Queue) Close() error {
	q.checker.close()
	defer q.scheduler.forget(q)
	return q.call(q.volume.Close)
}

// call waits while a worker runs a function, so that many such calls cost a bounded number of threads.
func (q *Queue) call(function func() error) error {
	c := &waitedCall{function: function, result: make(chan error, 1)}
	q.submit(&Op{Kind: Control, Queue: q, Client: c})
	return <-c.result
}

// housekeeping is the part of a Client that the scheduler's own operations share.
type housekeeping struct{}

func (housekeeping) Check() error       { return nil }
func (housekeeping) Aborted() bool      { return false }
func (housekeeping) WriteThrough() bool { return false }

type waitedCall struct {
	housekeeping
	function func() error
	result   chan error
}

func (c *waitedCall) Run() error {
	c.result <- c.function()
	return nil
}

// checker asks a backend about its storage. It has one call at a time, so a stalled volume costs
// one worker however often it is asked.
type checker struct {
	housekeeping
	op Op

	mu     sync.Mutex
	busy   bool
	closed bool
	asking []func(size int64)
	idle   sync.WaitGroup
}

func (c *checker) start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.busy && !c.closed {
		c.busy = true
		c.idle.Add(1)
		c.op.Queue.submit(&c.op)
	}
}

// Run goes on until it has answered everyone who has asked, each with a size read after the question.
func (c *checker) Run() error {
	defer c.idle.Done()
	v := c.op.Queue.volume
	for first := true; ; first = false {
		c.mu.Lock()
		asking := c.asking
		c.asking, c.busy = nil, first || len(asking) > 0
		done := !c.busy
		c.mu.Unlock()
		if done {
			return nil
		}
		v.Check()
		if len(asking) > 0 {
			size := v.StorageSize()
			for _, answer := range asking {
				answer(size)
			}
		}
	}
}

func (c *checker) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.idle.Wait()
}
