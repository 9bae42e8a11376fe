package initiator

import (
	"sync"
	"sync/atomic"
)

// mailbox is how other goroutines reach the owner. It keeps their order.
type mailbox struct {
	pending atomic.Bool // Whether there are letters.
	mu      sync.Mutex
	letters []letter
	closed  bool

	reading []letter // The owner's.
}

// letter is a request to submit, or else a function to run.
type letter struct {
	request *Request
	run     func()
}

func (q *Queue) mail(l letter) bool {
	m := &q.mailbox
	m.mu.Lock()
	open := !m.closed
	if open {
		m.letters = append(m.letters, l)
		m.pending.Store(true)
	}
	m.mu.Unlock()
	q.member.Wake()
	return open
}

// post has the owner run f, and reports whether it will.
func (q *Queue) post(f func()) bool { return q.mail(letter{run: f}) }

// readMail reports whether there was any.
func (q *Queue) readMail() bool {
	m := &q.mailbox
	if !m.pending.Load() {
		return false
	}
	m.mu.Lock()
	m.pending.Store(false)
	m.letters, m.reading = m.reading[:0], m.letters
	m.mu.Unlock()
	for _, l := range m.reading {
		if l.request != nil {
			q.Submit(l.request)
		} else {
			l.run()
		}
	}
	clear(m.reading)
	return true
}

func (q *Queue) closeMailbox() {
	q.mailbox.mu.Lock()
	q.mailbox.closed = true
	q.mailbox.mu.Unlock()
	q.readMail()
}
