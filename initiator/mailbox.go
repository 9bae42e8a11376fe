package initiator

import (
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/internal/reactor"
)

// mailbox is how other goroutines reach the owner, which handles their messages in the order of arrival.
type mailbox struct {
	member *reactor.Member // Waking this gives the owner a turn.

	pending  atomic.Bool // Whether there are messages, so that the owner can check without the lock.
	mu       sync.Mutex
	messages []message
	closed   bool

	taken []message // The owner is reading these. The two slices swap, so neither is allocated again.
}

// message is a request for the owner to submit, or else a function for it to run.
type message struct {
	request *Request
	run     func(*owner)
}

// send reports whether the owner will get the message, which it does unless the queue has been closed.
func (b *mailbox) send(m message) bool {
	b.mu.Lock()
	open := !b.closed
	if open {
		b.messages = append(b.messages, m)
		b.pending.Store(true)
	}
	b.mu.Unlock()
	b.member.Wake()
	return open
}

// post asks the owner to run f, and reports whether it will.
func (b *mailbox) post(f func(*owner)) bool { return b.send(message{run: f}) }

// take returns the messages that have arrived. Only the owner calls it, and the slice is valid until its
// next call.
func (b *mailbox) take() []message {
	if !b.pending.Load() {
		return nil
	}
	b.mu.Lock()
	b.pending.Store(false)
	b.messages, b.taken = b.taken[:0], b.messages
	b.mu.Unlock()
	return b.taken
}

// close refuses further messages. The owner must still handle those that have arrived.
func (b *mailbox) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
}
