package reactor

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// Pool has at most one reactor for each usable core. It starts them as the load needs them, and each
// ends with its last member. It is safe for concurrent use.
type Pool struct {
	log          *zap.Logger
	crowd        *Crowd
	newCompanion func(relieve func()) Companion
	running      sync.WaitGroup

	mu       sync.Mutex
	seats    []*seat
	reactors []*reactor // Those that have one of the seats, oldest first.
}

// reactor is a loop with a goroutine that drives it.
type reactor struct {
	pool    *Pool
	seat    *seat
	loop    *Loop
	retired atomic.Bool // Whether it has lost its seat.
	meter   meter
}

// NewPool returns a pool with no reactors. Each gets a companion from newCompanion. When a turn has
// blocked, any goroutine may call relieve to have a new one drive the loop. The turn must then touch
// nothing that is the loop's or a member's, and end as Relieved.
func NewPool(log *zap.Logger, newCompanion func(relieve func()) Companion) *Pool {
	return &Pool{log: log, crowd: NewCrowd(), newCompanion: newCompanion, seats: seatsFor(nil)}
}

// Place pins one reactor at most to each of the CPUs, or lets the reactors use the process's own if
// there are none. Members move to the new reactors within a round.
func (p *Pool) Place(cpus []int) {
	seats := seatsFor(cpus)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.reactors {
		r.retired.Store(true)
		r.loop.Interrupt()
	}
	p.seats, p.reactors = seats, nil
}

// Add gives a member to a reactor, on the NUMA node if it can.
func (p *Pool) Add(m *Member, h Handler, node int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	m.node = node
	r, err := p.choose(node, time.Now())
	if err == nil {
		r.loop.Add(m, h)
	}
	return err
}

// Wait returns once every member has left, and every turn that has blocked has returned.
func (p *Pool) Wait() { p.running.Wait() }

// choose returns the reactor for a newcomer: the oldest that is not busy, so that a light load stays
// in one batch, or else a new one, or else the least busy. The caller holds mu.
func (p *Pool) choose(node int, now time.Time) (*reactor, error) {
	if !slices.ContainsFunc(p.seats, func(s *seat) bool { return s.suits(node) }) {
		node = AnyNode
	}
	var least *reactor
	for _, r := range p.reactors {
		switch load := r.meter.load(now); {
		case !r.seat.suits(node):
		case load < spareLoad:
			return r, nil
		case least == nil || load < least.meter.load(now):
			least = r
		}
	}
	for _, s := range p.seats {
		if !s.suits(node) || slices.ContainsFunc(p.reactors, func(r *reactor) bool { return r.seat == s }) {
			continue
		}
		if r, err := p.start(s); err == nil || least == nil {
			return r, err
		}
	}
	return least, nil
}

// start needs mu, and the caller gives the reactor a member before it lets go of that.
func (p *Pool) start(s *seat) (*reactor, error) {
	loop, err := NewLoop(p.crowd)
	if err != nil {
		return nil, err
	}
	r := &reactor{pool: p, seat: s, loop: loop, meter: meter{began: time.Now()}}
	relieve := func() { p.running.Go(r.drive) }
	loop.companion, loop.pacer.serves = p.newCompanion(relieve), true
	p.reactors = append(p.reactors, r)
	relieve()
	return r, nil
}

// drive takes rounds until the reactor has no members, or the caller is relieved.
func (r *reactor) drive() {
	if err := r.seat.take(); err != nil {
		r.pool.log.Warn("cannot pin a reactor; choose CPUs that this process may use", zap.Ints("cpus", r.seat.cpus), zap.Error(err))
	}
	l := r.loop
	for {
		outcome := l.Round()
		if outcome == Relieved {
			return
		}
		if r.meter.count(l.now, outcome != Idle) || r.retired.Load() {
			r.balance()
		}
		if l.population.Load() == 0 && r.end() {
			l.Close()
			l.companion.Close()
			return
		}
		l.Pace(outcome)
	}
}

// end takes the reactor out of the pool, unless it has just been given a member.
func (r *reactor) end() bool {
	p := r.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	empty := r.loop.population.Load() == 0
	if empty {
		p.reactors = slices.DeleteFunc(p.reactors, func(other *reactor) bool { return other == r })
	}
	return empty
}
