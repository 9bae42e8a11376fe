package initiator

import (
	"cmp"
	"context"
	"slices"

	"github.com/goiser/goiser/internal/arena"
)

// Abort drops every session at the owner's next Poll, Wait or Arm. All requests then come back with
// [ErrClosed], later ones too. The queue must still be closed.
func (q *Queue) Abort() { q.post(q.abort) }

func (q *Queue) abort() {
	q.refuse()
	q.dropFailed(func(*session) error { return ErrClosed })
	q.reroute()
}

// refuse fails what has not been sent, and all that is submitted later.
func (q *Queue) refuse() {
	q.closed, q.failure = true, ErrClosed
	q.stop()
	q.failWaiting(func(task) bool { return true }, ErrClosed)
}

// Close logs out and unmaps the memory. Commands in flight get two seconds to finish. It does not flush.
func (q *Queue) Close() error {
	if q.mapping == nil {
		return nil
	}
	q.disconnect()
	return q.unmap()
}

func (q *Queue) disconnect() {
	q.refuse()
	for _, p := range q.paths {
		if p.session != nil {
			p.session.leaving = true
		}
	}
	q.now = q.clock.Now()
	q.soon(0)
	ctx, cancel := context.WithTimeout(context.Background(), logoutTimeout)
	defer cancel()
	_ = q.runUntil(ctx, func() bool { // What has not logged out by then is dropped.
		return !slices.ContainsFunc(q.paths, func(p *path) bool { return p.session != nil })
	})
	q.abort()
	q.closeMailbox()
	q.helpers.Wait()
	q.member.Leave()
	q.leave()
}

// disownFinished takes the buffers from those of the queue's requests that a sibling has yet to return.
func (q *Queue) disownFinished() {
	for _, r := range q.finished {
		for _, buffer := range []*[]byte{&r.Data, &r.Command.In, &r.Command.Out} {
			if _, ours := arena.Offset(q.mapping, *buffer); ours {
				*buffer, r.Err = nil, cmp.Or(r.Err, ErrClosed)
			}
		}
	}
}

func (q *Queue) unmap() error {
	for _, p := range q.paths {
		<-p.scratch // Its user may still be reading an answer.
	}
	if q.queues > 0 {
		q.disownFinished()
	}
	mapping := q.mapping
	q.mapping = nil
	return arena.Unmap(mapping)
}
