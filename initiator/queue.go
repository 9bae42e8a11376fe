package initiator

import (
	"context"
	"time"
)

// Queue is a remote disk with one owner: one goroutine at a time may call Submit, Poll, Wait, Arm,
// OpenSibling and Close. Its other methods are safe for any goroutine.
//
// The sessions send and receive only inside Poll, Wait and Arm, so the owner keeps calling them even when
// it has nothing to submit. Otherwise a target may drop the session, which costs the next request a login.
type Queue struct {
	owner  owner       // Only the owner's goroutine may use this.
	shared shared      // Any goroutine may use this.
	memory queueMemory // This is laid out when the queue opens, and stays so until it closes.
}

// Only the owner may call the methods from here to Close.

// Submit queues a request, which the next Poll, Wait or Arm sends. There is no limit on how many may
// wait. A bad request comes back like any other, with its error.
func (q *Queue) Submit(r *Request) { q.owner.io.submit(r) }

// Poll sends what was submitted and returns the requests that have finished, without blocking. The
// slice is valid until the next Poll or Wait.
func (q *Queue) Poll() []*Request { return q.owner.driver.poll(&q.owner.clock) }

// Wait is Poll that polls briefly and then sleeps until a request has finished. It returns none after
// a Wake, and fails only when ctx ends or the queue has been closed.
func (q *Queue) Wait(ctx context.Context) ([]*Request, error) {
	if !q.memory.mapped() {
		return nil, ErrClosed
	}
	return q.owner.driver.wait(ctx, &q.owner.clock)
}

// Arm is for an owner that sleeps by its own means. If idle, it may sleep until fd is readable or the
// deadline has passed; otherwise there is work now. Either way it then calls Poll. The descriptor is
// always the same.
func (q *Queue) Arm() (fd int, deadline time.Time, idle bool) { return q.owner.driver.arm() }

// OpenSibling is [OpenQueue] for a queue with the same owner as q, so that one thread drives many
// disks or sessions, and sleeps only when all are idle. Poll, Wait, Arm and Wake on any sibling act
// for all of them, and return the requests of all. Each has its own Memory, and is closed by itself.
// A request that is returned after its queue was closed has lost its buffer, and then has an error.
func (q *Queue) OpenSibling(ctx context.Context, url string, memory int, options Options) (*Queue, error) {
	if !q.memory.mapped() {
		return nil, ErrClosed
	}
	return openQueue(ctx, url, memory, options, q.owner.driver)
}

// Close logs out and unmaps the memory. Commands in flight get two seconds to finish. It does not flush.
func (q *Queue) Close() error {
	if !q.memory.mapped() {
		return nil
	}
	q.owner.disconnect()
	return q.owner.unmap()
}

// Any goroutine may call the methods from here on.

// Memory returns the buffers that requests' data must lie in. They are mapped until Close.
func (q *Queue) Memory() []byte { return q.memory.buffers }

// Info describes the disk as it was last seen. Its size follows the target's announcements.
func (q *Queue) Info() Info { return *q.shared.status.info.Load() }

// Paths describes the sessions, in the order of their URLs.
func (q *Queue) Paths() []PathStatus { return q.shared.status.copyPaths() }

// Stats counts what recovery has done so far.
func (q *Queue) Stats() Stats { return q.shared.status.copyStats() }

// Wake ends the owner's present or next sleep.
func (q *Queue) Wake() { q.shared.wake() }

// Abort drops every session at the owner's next Poll, Wait or Arm. All requests then come back with
// [ErrClosed], later ones too. The queue must still be closed.
func (q *Queue) Abort() { q.shared.mailbox.post((*owner).abort) }

// Sync makes durable every write that has finished. It waits for the owner to poll, so the owner must
// not call it, and submits [OpFlush] instead.
func (q *Queue) Sync(ctx context.Context) error { return q.shared.mailbox.flush(ctx) }

// Reservations returns the disk's reservations. Their methods wait for the owner to poll, so the owner
// must not call them.
func (q *Queue) Reservations() Reservations { return Reservations{&q.shared.registrar} }
