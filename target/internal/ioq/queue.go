package ioq

import (
	"sync/atomic"

	"github.com/goiser/goiser/target/internal/volume"
)

// Queue schedules the operations on one volume. It is safe for concurrent use.
type Queue struct {
	scheduler     *Scheduler
	id            uint64
	volume        *volume.Volume
	domain        *domain
	workQueues    [classes]workQueue
	bulk          workQueue // A second queue of the data class.
	speed         speed
	checker       checker
	bufferWaiters atomic.Int32
	index         int // Its position in the scheduler's list, whose lock guards this.
}

func newQueue(s *Scheduler, id uint64, v *volume.Volume, d *domain) *Queue {
	q := &Queue{scheduler: s, id: id, volume: v, domain: d}
	for c := range classes {
		q.workQueues[c] = workQueue{queue: q, pool: &d.pools[c]}
	}
	q.bulk = workQueue{queue: q, pool: &d.pools[dataClass]}
	q.checker.op = Op{Kind: Control, Queue: q, Client: &q.checker}
	v.OnRelease(func() { q.workQueues[dataClass].submit(list{}) })
	return q
}

// Volume returns the queue's volume.
func (q *Queue) Volume() *volume.Volume { return q.volume }

// IDs returns a number for the volume and one for its failure domain. The scheduler reuses neither.
func (q *Queue) IDs() (volume, domain uint64) { return q.id, q.domain.id }

// CountBufferWaiters adds to the number of sessions whose commands for the volume wait for a buffer. If
// its domain has stalled, the volume then counts as stalled too, though no call has reached it.
func (q *Queue) CountBufferWaiters(change int32) { q.bufferWaiters.Add(change) }

func (q *Queue) submit(op *Op) {
	op.next = nil
	op.workQueue().submit(list{op, op})
}

// Interrupt ends the operations that may no longer run and are only waiting, for a worker or for a
// lock. It does not block, and reports whether any such operation still has a lock.
func (q *Queue) Interrupt() (running bool) {
	for c := range classes {
		q.workQueues[c].removeBarred()
	}
	q.bulk.removeBarred()
	return q.volume.Interrupt()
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

// internalClient is the part of a Client that the scheduler's own operations share.
type internalClient struct{}

func (internalClient) Check() error       { return nil }
func (internalClient) Aborted() bool      { return false }
func (internalClient) WriteThrough() bool { return false }

type waitedCall struct {
	internalClient
	function func() error
	result   chan error
}

func (c *waitedCall) Run() error {
	c.result <- c.function()
	return nil
}
