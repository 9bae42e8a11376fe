package initiator

import (
	"context"
	"slices"
)

// abort fails every request and drops every session, without a logout.
func (o *owner) abort() {
	o.refuseRequests()
	o.paths.dropFailed(func(*session) error { return ErrClosed })
	o.paths.reselect()
}

// refuseRequests fails what has not been sent, and all that is submitted later.
func (o *owner) refuseRequests() {
	o.closed, o.paths.failure = true, ErrClosed
	o.shared.stop()
	o.io.failWaiting(func(task) bool { return true }, ErrClosed)
}

// disconnect logs the sessions out, waits for the queue's goroutines, and leaves the driver's loop.
func (o *owner) disconnect() {
	o.refuseRequests()
	for _, p := range o.paths.all {
		if p.session != nil {
			p.session.leaving = true
		}
	}
	o.now = o.clock.Now()
	o.housekeepingWithin(0)
	ctx, cancel := context.WithTimeout(context.Background(), logoutTimeout)
	defer cancel()
	_ = o.driver.runUntil(ctx, func() bool {
		return !slices.ContainsFunc(o.paths.all, func(p *path) bool { return p.session != nil })
	})
	o.abort() // This drops the sessions that have not logged out in time.
	o.shared.mailbox.close()
	o.readMailbox()
	o.shared.goroutines.Wait()
	o.member.Leave()
	o.driver.removeQueue()
}

// unmap frees the memory of a queue that has disconnected.
func (o *owner) unmap() error {
	for _, p := range o.paths.all {
		<-p.scratch // Another goroutine may still be copying a response out of this buffer.
	}
	if o.driver.queues > 0 {
		o.driver.disownBuffers(o.io.memory.mapping)
	}
	return o.io.memory.unmap()
}
