package reactor

import (
	"slices"
	"sync/atomic"
	"time"
)

// A reactor's load is the percentage of a period that it has spent in rounds that found work.
const (
	period = 100 * time.Millisecond
	// At fullLoad or more, a reactor moves some of its members to a less busy one.
	fullLoad = 85
	// Below spareLoad, a reactor has room for more members.
	spareLoad = 50
)

// meter measures a reactor's load. Any goroutine may call load.
type meter struct {
	began, lastRound time.Time
	working          bool // Whether the last round found work.
	busy             time.Duration

	percent atomic.Int32
	// stale is when percent expires, in Unix nanoseconds. It must expire, because a sleeping reactor does not
	// update it.
	stale atomic.Int64
}

// count records the start of a round, and reports whether a period has ended.
func (m *meter) count(now time.Time, worked bool) (ended bool) {
	if m.working {
		m.busy += now.Sub(m.lastRound)
	}
	m.lastRound, m.working = now, worked
	elapsed := now.Sub(m.began)
	if elapsed < period {
		return false
	}
	m.publish(int(100*m.busy/elapsed), now)
	m.began, m.busy = now, 0
	return true
}

func (m *meter) publish(load int, now time.Time) {
	m.percent.Store(int32(load))
	m.stale.Store(now.Add(2 * period).UnixNano())
}

func (m *meter) load(now time.Time) int {
	if now.UnixNano() > m.stale.Load() {
		return 0
	}
	return int(m.percent.Load())
}

// balance moves members to other reactors. Only a reactor's own driver can take them out of its loop.
func (r *reactor) balance() {
	p, now := r.pool, r.loop.now
	p.mu.Lock()
	defer p.mu.Unlock()
	defer func() { clear(r.loop.selected) }() // Otherwise the scratch slice would keep ended sessions in memory.
	switch load := r.meter.load(now); {
	case r.retired.Load():
		for _, m := range r.loop.membersSince(time.Time{}) {
			if to, err := p.choose(m.node, now); err == nil { // Otherwise it is served here until the next try.
				move(m, to)
			}
		}
	case len(p.placements) == 1:
	case load >= fullLoad:
		r.spread(load, now)
	case load < spareLoad:
		r.consolidate(load, now)
	}
}

// spread gives another reactor as many of the busy members as would even out the two loads.
func (r *reactor) spread(load int, now time.Time) {
	busy := r.loop.membersSince(now.Add(-period))
	if len(busy) < 2 {
		return
	}
	node := busy[0].node
	to, err := r.pool.choose(node, now)
	if err == nil && to == r { // A core on another node is better than staying on this busy one.
		to, err = r.pool.choose(AnyNode, now)
	}
	if err != nil || to.meter.load(now) >= fullLoad {
		return
	}
	count := (len(busy)*(load-to.meter.load(now)) + load) / (2 * load)
	for _, m := range busy[:count] {
		move(m, to)
	}
	to.meter.expect(load*count/len(busy), now)
}

// consolidate gives the busy members to an older reactor on the same node, if that has room for them all.
// One batch costs less than two, and this reactor can then sleep.
func (r *reactor) consolidate(load int, now time.Time) {
	reactors := r.pool.reactors
	for _, to := range reactors[:slices.Index(reactors, r)] {
		if to.placement.node == r.placement.node && to.meter.load(now)+load < spareLoad {
			for _, m := range r.loop.membersSince(now.Add(-period)) {
				move(m, to)
			}
			to.meter.expect(load, now)
			return
		}
	}
}

// expect adds the load of members that have just arrived, so that other reactors do not send theirs too.
func (m *meter) expect(load int, now time.Time) { m.publish(m.load(now)+load, now) }

func move(m *Member, to *reactor) {
	m.handler.Rest()
	m.Leave()
	to.loop.Add(m, m.handler)
}

// membersSince returns those that have worked since the given time, or all for the zero time.
func (l *Loop) membersSince(since time.Time) []*Member {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.selected = l.selected[:0]
	for _, m := range l.members {
		if !m.lastWork.Before(since) {
			l.selected = append(l.selected, m)
		}
	}
	return l.selected
}
