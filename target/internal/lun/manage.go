package lun

import "github.com/goiser/goiser/target/internal/ioq"

// Function is a task management function that affects whole task sets.
type Function int

// The functions. Each nexus has task sets of its own, so ClearTaskSet does what
// AbortTaskSet does.
const (
	AbortTaskSet Function = iota
	ClearTaskSet
	ResetLUN
	ResetTarget
)

// Abort is ABORT TASK, for a command that is admitted and not done. One that was
// started comes back from Collect, Silent, once the backend has let go of it.
func (n *Nexus) Abort(c *Command) {
	c.fate.Store(fateDropped)
	n.noteAborts()
}

// Manage performs a function on c.LUN, or for ResetTarget on every disk of the
// nexus. On return the affected commands are Aborted. The function is done, now
// or when c comes back from Collect, once none of them can touch the medium.
// Those that never reached the backend may come back later than c.
func (n *Nexus) Manage(c *Command, f Function) (done, exists bool) {
	c.reset(n, nil)
	paths := n.paths
	if f != ResetTarget {
		p := n.find(c.LUN)
		if p == nil {
			return true, false
		}
		paths = []*path{p}
	}
	var busy []*ioq.Queue
	for _, p := range paths {
		p.drop()
		switch f {
		case ResetLUN:
			p.resetUnit(attentionLUNReset)
		case ResetTarget:
			p.resetUnit(attentionTargetReset)
		}
		for _, q := range p.disk.queues() {
			if q.Interrupt() {
				busy = append(busy, q)
			}
		}
	}
	n.noteAborts()
	if len(busy) == 0 {
		return true, true
	}
	n.channel.Go(&c.op, func() { // not on a worker: they may all be stalled
		for _, q := range busy {
			q.Volume().Fence()
		}
	})
	return false, true
}

// resetUnit is a logical unit reset that comes through the path. Persistent reservations outlive it.
func (p *path) resetUnit(notice attention) {
	if p.readOnly {
		p.resetAlone(notice)
		return
	}
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	for each := range d.paths {
		each.reset(notice)
	}
	d.reserver = nil
	d.settings.Store(0)
	d.setGates()
}

// reset is one path's share of a reset. The caller holds the disk's mu, and sets the gates afterwards.
func (p *path) reset(notice attention) {
	p.raise(notice)
	p.abort()
	p.copies, p.stopped = nil, false
}
