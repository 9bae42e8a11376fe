// Package reactor serves many connections from one thread.
//
// Give each connection a [Member] and a [Handler], and add it to a [Loop] or a [Pool]. A Loop gives a turn to each
// of its members that has input, has been woken or has reached its deadline, and sleeps only when none has. The
// goroutine that calls [Loop.Round] and [Loop.Pace] is the loop's driver. An initiator's owner drives its loop
// itself. A target's Pool has goroutines that do so, the reactors, and moves members between them to balance the
// load.
package reactor

import (
	"sync/atomic"
	"time"
)

// Handler is a member's code. Only the goroutine that drives the member's loop calls it.
type Handler interface {
	// Turn does a bounded amount of what can be done without waiting.
	Turn(now time.Time) Outcome
	// Arm asks for wake-ups with [Member.Watch]. The loop then calls Turn once more, which need not look for input
	// that the descriptor will report. If that turn is Idle, the member waits.
	Arm()
	// Rest tells a member that has gone idle to give back what others may need, such as cached buffers.
	Rest()
}

// Outcome is the result of a turn. The outcome of a round is the greatest among its turns.
type Outcome uint8

const (
	// Idle says that there was nothing to do.
	Idle Outcome = iota
	// Served says that there was work, but that the peer is not expected to send more soon: it only
	// pings, or it waits for what another goroutine is doing.
	Served
	// Worked says that there was work, and that more is likely.
	Worked
	// TakenOver says that another goroutine has taken the loop over during the turn. The caller must
	// leave the loop and all of its members alone.
	TakenOver
)

// Interest is a descriptor and what to wake for. A hang-up or an error always wakes.
type Interest struct {
	FD                 int
	Readable, Writable bool
	// Polled says that a turn can find input without a system call, whereas arming takes some, as on an RDMA
	// device. The loop then keeps polling the member for a while before it arms it.
	Polled bool
}

// Member is a connection's entry in a loop. Any goroutine may call Wake. Only the loop's driver may call the other
// methods, or, while the member is in no loop, the goroutine that owns it.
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
	queued   bool // Whether it is in the loop's ready queue.
	recent   bool // Whether it has worked since the last call of Rest.
	lastWork time.Time

	deadline time.Time // Zero unless it is in the loop's heap of deadlines.
	place    int       // Its index in that heap.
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

// Await blocks the owner of a member that is in no loop. It waits until Wake has been called since the last Await,
// or until the deadline passes. A zero deadline means none. Await may return early.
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

// SetDeadline asks for a turn at the given time, and replaces any earlier request. A member loses its deadline
// when it moves to another loop, which can happen between any two turns. So call SetDeadline in every turn; it
// costs nothing if the deadline is unchanged.
func (m *Member) SetDeadline(deadline time.Time) {
	if !deadline.Equal(m.deadline) {
		m.loop.Load().deadlines.set(m, deadline)
	}
}

// Watch asks for a turn whenever the descriptor is ready. The descriptor must not change while the member is in
// the loop.
func (m *Member) Watch(interest Interest) error {
	if m.watched && interest == m.interest {
		return nil
	}
	return m.loop.Load().watch(m, interest)
}

// Companion returns the companion of the member's loop.
func (m *Member) Companion() Companion { return m.loop.Load().companion }

// Leave takes the member out of its loop, if it is in one. Call it before closing the member's descriptor. Another
// goroutine may take over the member at once, even if Leave is called from the member's own turn.
func (m *Member) Leave() {
	if l := m.loop.Load(); l != nil {
		l.remove(m)
	}
}
