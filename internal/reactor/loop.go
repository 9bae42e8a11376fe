package reactor

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/fifo"
)

const (
	// lingerTime is how long after its last work a member counts as busy. Until then it is not told to
	// rest, and if its interest is Polled it gets a turn in every round.
	lingerTime = 2 * time.Millisecond
	// epollInterval is the least time between two calls to epoll while some members are ready anyway.
	epollInterval = 20 * time.Microsecond
)

// Companion is work that belongs to a loop's thread and not to one member, such as an io_uring.
type Companion interface {
	// Turn is called at the end of each round.
	Turn() Outcome
	// Interest returns what the loop must wake up for, if there is anything. In that case the loop blocks its own
	// thread, instead of parking its goroutine.
	Interest() (_ Interest, exists bool)
	// Close is the last call, and may block.
	Close()
}

// Loop is a set of members that one goroutine at a time drives. Only Add and Interrupt are safe for any goroutine.
type Loop struct {
	poller    *poller
	companion Companion // Nil if there is none.
	pacer     pacer

	now       time.Time // The start of this round.
	ready     fifo.Queue[*Member]
	current   *Member // The one that has its turn, unless it has left.
	deadlines deadlines
	watched   []*Member // By descriptor.
	watching  int       // The number of members in watched.
	polling   int       // How many of those are Polled and in the ready queue. Only the others need epoll.
	nextEpoll time.Time
	arming    bool // Whether this round arms every member, because sleep is to follow.

	recent    []*Member // Those that have not rested since they worked.
	nextRests time.Time

	selected []*Member // Scratch for membersSince, so that a steady load allocates nothing.

	woken       atomic.Bool  // Whether the loop must run another round before it sleeps.
	memberCount atomic.Int32 // The length of members.
	mu          sync.Mutex
	inbox       []*Member // Those that have been woken.
	members     []*Member
}

// NewLoop returns a loop with no members. With a nil CPUBudget, the loop never busy-polls or keeps its thread while it
// waits.
func NewLoop(budget *CPUBudget) (*Loop, error) {
	p, err := newPoller()
	if err != nil {
		return nil, err
	}
	return &Loop{poller: p, pacer: pacer{budget: budget}}, nil
}

// RunAlone drives a loop with one member on the calling goroutine, and returns when the member has left. Use it
// for a login, which may block.
func RunAlone(m *Member, h Handler) error {
	l, err := NewLoop(nil)
	if err != nil {
		return err
	}
	defer l.Close()
	l.Add(m, h)
	for outcome := l.Round(); m.loop.Load() == l; outcome = l.Round() {
		l.Pace(outcome)
	}
	return nil
}

// Close frees a loop that has no members.
func (l *Loop) Close() {
	l.pacer.leave()
	l.poller.close()
}

// Add takes a member that is in no loop, and gives it a first turn.
func (l *Loop) Add(m *Member, h Handler) {
	l.mu.Lock()
	m.handler, m.index = h, len(l.members)
	l.members = append(l.members, m)
	l.memberCount.Add(1)
	m.loop.Store(l)
	l.mu.Unlock()
	l.post(m)
}

// post queues a wake-up for a member. It returns false if the member has left this loop.
func (l *Loop) post(m *Member) bool {
	l.mu.Lock()
	ours := m.loop.Load() == l
	if ours {
		l.inbox = append(l.inbox, m)
		l.woken.Store(true)
	}
	l.mu.Unlock()
	l.poller.wake()
	return ours
}

// Interrupt makes the driver take another round, even if no member wants one.
func (l *Loop) Interrupt() {
	l.woken.Store(true)
	l.poller.wake()
}

func (l *Loop) remove(m *Member) {
	isM := func(other *Member) bool { return other == m }
	if m.queued {
		l.ready.DeleteFunc(isM)
		l.setQueued(m, false)
	}
	if m.watched {
		l.watching--
		l.poller.forget(m.interest.FD)
		l.watched[m.interest.FD] = nil
	}
	if m.recent {
		l.recent = slices.DeleteFunc(l.recent, isM)
	}
	if l.current == m {
		l.current = nil
	}
	l.deadlines.set(m, time.Time{})
	m.watched, m.recent = false, false

	l.mu.Lock()
	defer l.mu.Unlock()
	last := len(l.members) - 1
	l.members[m.index], l.members[last].index = l.members[last], m.index
	l.members = slices.Delete(l.members, last, last+1)
	l.inbox = slices.DeleteFunc(l.inbox, isM)
	l.memberCount.Add(-1)
	m.loop.Store(nil)
}

func (l *Loop) watch(m *Member, interest Interest) error {
	if err := l.poller.watch(interest, m.watched); err != nil {
		return err
	}
	if missing := interest.FD + 1 - len(l.watched); missing > 0 {
		l.watched = append(l.watched, make([]*Member, missing)...)
	}
	if !m.watched {
		l.watching++
	}
	queued := m.queued
	l.setQueued(m, false)
	l.watched[interest.FD], m.interest, m.watched = m, interest, true
	l.setQueued(m, queued)
	return nil
}

func (l *Loop) enqueue(m *Member) {
	if !m.queued {
		l.setQueued(m, true)
		l.ready.Push(m)
	}
}

func (l *Loop) setQueued(m *Member, queued bool) {
	switch {
	case m.queued == queued || !m.watched || !m.interest.Polled:
	case queued:
		l.polling++
	default:
		l.polling--
	}
	m.queued = queued
}

// Round gives one turn to each member that has a reason for one. It does not wait.
func (l *Loop) Round() (outcome Outcome) {
	l.now = time.Now()
	l.gather()
	// A turn may take other members out of the queue, and those that it adds wait for the next round.
	for left := l.ready.Len(); left > 0 && l.ready.Len() > 0; left-- {
		outcome = max(outcome, l.serveNext())
		if outcome == TakenOver {
			return outcome
		}
	}
	if l.companion != nil {
		outcome = max(outcome, l.companion.Turn())
	}
	if outcome != TakenOver && len(l.recent) > 0 && l.now.After(l.nextRests) {
		l.restSince(l.now.Add(-lingerTime))
	}
	return outcome
}

// gather queues the members that have been woken, have reached their deadlines or have input.
func (l *Loop) gather() {
	if l.current != nil { // Another goroutine took the loop over during this member's turn.
		l.enqueue(l.current)
	}
	if l.woken.Load() {
		l.mu.Lock()
		for _, m := range l.inbox {
			m.woken.Store(false)
			l.enqueue(m)
		}
		clear(l.inbox)
		l.inbox = l.inbox[:0]
		l.woken.Store(false)
		l.mu.Unlock()
	}
	for m := l.deadlines.popDue(l.now); m != nil; m = l.deadlines.popDue(l.now) {
		l.enqueue(m)
	}
	if l.nextEpoll.IsZero() || l.watching > l.polling && (l.ready.Len() == 0 || l.now.After(l.nextEpoll)) {
		l.nextEpoll = l.now.Add(epollInterval)
		for _, event := range l.poller.ready() {
			if event.Fd != eventFDTag {
				m := l.watched[event.Fd]
				m.signaled = true
				l.enqueue(m)
			}
		}
	}
}

// serveNext gives the first member of the ready queue its turn, and arms it unless it stays there.
func (l *Loop) serveNext() (outcome Outcome) {
	m := l.ready.Pop()
	l.setQueued(m, false)
	l.current = m
	if m.signaled || m.interest.Polled {
		m.signaled = false
		outcome = l.turn(m)
		if outcome == TakenOver || l.current == nil {
			return outcome
		}
		if l.lingers(m) {
			l.current = nil
			l.enqueue(m)
			return outcome
		}
	}
	m.handler.Arm()
	last := l.turn(m)
	if last != TakenOver && l.current != nil {
		l.current = nil
		if last != Idle {
			l.enqueue(m)
		}
	}
	return max(outcome, last)
}

func (l *Loop) turn(m *Member) Outcome {
	outcome := m.handler.Turn(l.now)
	if outcome == Idle || outcome == TakenOver || l.current == nil {
		return outcome
	}
	m.lastWork = l.now
	if !m.recent {
		m.recent, l.recent = true, append(l.recent, m)
	}
	return outcome
}

// lingers reports whether a member has worked so recently that it is polled in every round, instead of being
// armed.
func (l *Loop) lingers(m *Member) bool {
	return m.interest.Polled && !l.arming && l.now.Sub(m.lastWork) < lingerTime
}

// restSince tells the members that have done no work since the given time to rest.
func (l *Loop) restSince(since time.Time) {
	l.nextRests = l.now.Add(lingerTime)
	l.recent = slices.DeleteFunc(l.recent, func(m *Member) bool {
		m.recent = m.lastWork.After(since)
		if !m.recent {
			m.handler.Rest()
		}
		return !m.recent
	})
}
