package reactor

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// Pool has at most one reactor for each usable core. It starts them as the load grows, and a reactor ends when its
// last member leaves. It is safe for concurrent use.
type Pool struct {
	log          *zap.Logger
	budget       *CPUBudget
	newCompanion func(takeOver func()) Companion
	running      sync.WaitGroup

	mu         sync.Mutex
	placements []*placement
	reactors   []*reactor // Those that have one of the placements, oldest first.
}

// reactor is a loop with a goroutine that drives it.
type reactor struct {
	pool      *Pool
	placement *placement
	loop      *Loop
	retired   atomic.Bool // Whether Place has replaced it.
	meter     meter
}

// NewPool returns a pool with no reactors. It calls newCompanion for each reactor that it starts. If a turn
// blocks, any goroutine may call takeOver, which starts a new goroutine to drive the loop. When the blocked turn
// resumes, it must not touch the loop or any member, and must return TakenOver.
func NewPool(log *zap.Logger, newCompanion func(takeOver func()) Companion) *Pool {
	return &Pool{log: log, budget: NewCPUBudget(), newCompanion: newCompanion, placements: placementsFor(nil)}
}

// Place restricts the reactors to the given CPUs, with at most one pinned to each. With no CPUs, the reactors may
// use any that the process can. Members move to the new reactors within a round.
func (p *Pool) Place(cpus []int) {
	placements := placementsFor(cpus)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.reactors {
		r.retired.Store(true)
		r.loop.Interrupt()
	}
	p.placements, p.reactors = placements, nil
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

// choose returns the reactor for a new member: the oldest that is not busy, so that a light load is served in one
// batch, or else a new one, or else the least busy. The caller holds mu.
func (p *Pool) choose(node int, now time.Time) (*reactor, error) {
	if !slices.ContainsFunc(p.placements, func(s *placement) bool { return s.suits(node) }) {
		node = AnyNode
	}
	var least *reactor
	for _, r := range p.reactors {
		switch load := r.meter.load(now); {
		case !r.placement.suits(node):
		case load < spareLoad:
			return r, nil
		case least == nil || load < least.meter.load(now):
			least = r
		}
	}
	for _, s := range p.placements {
		if !s.suits(node) || slices.ContainsFunc(p.reactors, func(r *reactor) bool { return r.placement == s }) {
			continue
		}
		if r, err := p.start(s); err == nil || least == nil {
			return r, err
		}
	}
	return least, nil
}

// start starts a reactor. The caller holds mu, and must give the reactor a member before releasing it.
func (p *Pool) start(s *placement) (*reactor, error) {
	loop, err := NewLoop(p.budget)
	if err != nil {
		return nil, err
	}
	r := &reactor{pool: p, placement: s, loop: loop, meter: meter{began: time.Now()}}
	takeOver := func() { p.running.Go(r.drive) }
	loop.companion, loop.pacer.serves = p.newCompanion(takeOver), true
	p.reactors = append(p.reactors, r)
	takeOver()
	return r, nil
}

// drive runs rounds until the reactor has no members, or another goroutine takes it over.
func (r *reactor) drive() {
	if err := r.placement.pinThread(); err != nil {
		r.pool.log.Warn("cannot pin a reactor; choose CPUs that this process may use", zap.Ints("cpus", r.placement.cpus), zap.Error(err))
	}
	l := r.loop
	for {
		outcome := l.Round()
		if outcome == TakenOver {
			return
		}
		if r.meter.count(l.now, outcome != Idle) || r.retired.Load() {
			r.balance()
		}
		if l.memberCount.Load() == 0 && r.end() {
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
	empty := r.loop.memberCount.Load() == 0
	if empty {
		p.reactors = slices.DeleteFunc(p.reactors, func(other *reactor) bool { return other == r })
	}
	return empty
}
