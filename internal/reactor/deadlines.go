package reactor

import (
	"container/heap"
	"time"
)

// deadlines is a heap of members, with the earliest deadline first.
type deadlines []*Member

// set moves a member to its place. The zero deadline takes it out.
func (d *deadlines) set(m *Member, deadline time.Time) {
	listed := !m.deadline.IsZero()
	m.deadline = deadline
	switch {
	case listed && deadline.IsZero():
		heap.Remove(d, m.place)
	case listed:
		heap.Fix(d, m.place)
	case !deadline.IsZero():
		heap.Push(d, m)
	}
}

// next returns the earliest deadline, or zero if there is none.
func (d *deadlines) next() time.Time {
	if len(*d) == 0 {
		return time.Time{}
	}
	return (*d)[0].deadline
}

// popDue takes out a member whose deadline has come, or returns nil.
func (d *deadlines) popDue(now time.Time) *Member {
	if len(*d) == 0 || now.Before(d.next()) {
		return nil
	}
	m := (*d)[0]
	d.set(m, time.Time{})
	return m
}

func (d *deadlines) Len() int { return len(*d) }

func (d *deadlines) Less(i, j int) bool { return (*d)[i].deadline.Before((*d)[j].deadline) }

func (d *deadlines) Swap(i, j int) {
	h := *d
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i, j
}

func (d *deadlines) Push(member any) {
	m := member.(*Member)
	m.place, *d = len(*d), append(*d, m)
}

func (d *deadlines) Pop() any {
	last := len(*d) - 1
	m := (*d)[last]
	(*d)[last], *d = nil, (*d)[:last]
	return m
}
