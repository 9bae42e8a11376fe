// Package reactor serves many connections from one thread.
//
// A [Loop] gives a turn to each of its members that has input, has been woken or has reached its
// deadline, and sleeps only when none has. An initiator's owner drives a loop itself. A target's
// [Pool] has goroutines that do so, the reactors, and moves members between them as the load asks.
package reactor

import (
	"sync/atomic"
	"time"
)

// Handler is a member's code. Only the goroutine that drives the member's loop calls it.
type Handler interface {
	// Turn does a bounded amount of what can be done without waiting.
	Turn(now time.Time) Outcome
	// Arm asks for wake-ups with [Member.Watch]. A Turn follows at once, which need not look for
	// input that the descriptor will show. If that is Idle, the member waits.
	Arm()
	// Rest says that the member has stopped working for now, and should give back what others may need.
	Rest()
}

// Outcome is what came of a turn. That of a round is the greatest among its turns.
type Outcome uint8

const (
	// Idle says that there was nothing to do.
	Idle Outcome = iota
	// Served says that there was work, but that the peer is not expected to send more soon: it only
	// pings, or it waits for what another goroutine is doing.
	Served
	// Worked says that there was work, and that more is likely.
	Worked
	// Relieved says that another goroutine has taken the loop over during the turn. The caller must
	// leave the loop and all of its members alone.
	Relieved
)

// Interest is a descriptor and what to wake for. A hang-up or an error always wakes.
type Interest struct {
	FD                 int
	Readable, Writable bool
	// Polled says that a turn finds input without a system call, while arming costs some, as on an
	// RDMA device. The loop then keeps giving turns for a while before it arms.
	Polled bool
}

// Member is a connection's place in a loop. Any goroutine may call Wake. The other methods belong to
// the loop's driver, or to whoever has the member while it is in no loop.
type Member struct {
	handler Handler
	loop    atomic.Pointer[Loop] // It changes under that loop's lock.
	index   int                  // In the loop's members, under its lock.
	woken   atomic.Bool          // Whether a Wake has yet to be answered with a turn.
	outside chan struct{}        // Takes the wake-ups while it is in no loop.
	node    int                  // The NUMA node that it prefers, or AnyNode.

	interest Interest
	watched  bool // Whether the epoll set has the interest.
	signaled bool // Whether the descriptor has been ready since the last turn.
	queued   bool // Whether it is in the loop's ready queue,
	recent   bool // and among those that have not rested since they worked.
	lastWork time.Time

	deadline time.Time // Zero unless it is in the loop's heap,
	place    int       // at this index.
}

// NewMember returns a member that is in no loop.
func NewMember() *Member { return &Member{outside: make(chan struct{}, 1), node: AnyNode} }

// Wake gives the member a turn soon, or ends its Await. It does not block.
func (m *Member) Wake() {
	if m.woken.Swap(true) {
		return
	}
	for l := m.loop.Load(); l != nil; l = m.loop.Load() {
		if l.post(m) {
			return
		}
	}
	select {
	case m.outside <- struct{}{}:
	default:
	}
}

// Await is for a member that is in no loop. It waits until Wake has been called since the last Await,
// or until the deadline passes. The zero deadline never does. Await may return early.
func (m *Member) Await(deadline time.Time) {
	if m.woken.Swap(false) {
		return
	}
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	select {
	case <-m.outside:
	case <-expired:
	}
}

// Schedule is Wake for the loop's own driver, and costs no lock.
func (m *Member) Schedule() { m.loop.Load().enqueue(m) }

// SetDeadline asks for a turn at the given time, in place of the last deadline. A member has none
// after it has joined a loop, and it may move to another between any two turns. So each turn sets
// the deadline, which costs nothing if it is unchanged.
func (m *Member) SetDeadline(deadline time.Time) {
	if !deadline.Equal(m.deadline) {
		m.loop.Load().deadlines.set(m, deadline)
	}
}

// Watch asks for a turn whenever the descriptor is ready. That must be the same for as long as the
// member is in the loop.
func (m *Member) Watch(interest Interest) error {
	if m.watched && interest == m.interest {
		return nil
	}
	return m.loop.Load().watch(m, interest)
}

// Companion returns that of the member's loop.
func (m *Member) Companion() Companion { return m.loop.Load().companion }

// Leave takes the member out of its loop, if it is in one, and must come before its descriptor is
// closed. Another goroutine may then have the member at once, even during the member's own turn.
func (m *Member) Leave() {
	if l := m.loop.Load(); l != nil {
		l.remove(m)
	}
}
