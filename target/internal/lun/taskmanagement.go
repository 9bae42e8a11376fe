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
	c.abortState.Store(abortedByOwnNexus)
	n.noteAborts()
}

// Manage performs a function on c.LUN, or for ResetTarget on every disk of the
// nexus. On return the affected commands are Aborted. The function is done, now
// or when c comes back from Collect, once none of them can touch the medium.
// Those that never reached the backend may come back later than c.
func (n *Nexus) Manage(c *Command, f Function) (done, exists bool) {
	c.reset(n, nil)
	itls := n.itls
	if f != ResetTarget {
		itl := n.find(c.LUN)
		if itl == nil {
			return true, false
		}
		itls = []*itlNexus{itl}
	}
	var busy []*ioq.Queue
	for _, itl := range itls {
		itl.abortOwnTasks()
		switch f {
		case ResetLUN:
			itl.resetUnit(attentionLUNReset)
		case ResetTarget:
			itl.resetUnit(attentionTargetReset)
		}
		for _, q := range itl.disk.queues() {
			if q.Interrupt() {
				busy = append(busy, q)
			}
		}
	}
	n.noteAborts()
	if len(busy) == 0 {
		return true, true
	}
	n.channel.Go(&c.op, func() { // This needs its own goroutine, because all workers may be stalled.
		for _, q := range busy {
			q.Volume().Fence()
		}
	})
	return false, true
}

// resetUnit is a logical unit reset that this I_T_L nexus has asked for. Persistent reservations outlive it.
func (itl *itlNexus) resetUnit(notice attention) {
	if itl.readOnly {
		itl.resetReadOnly(notice)
		return
	}
	d := itl.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	for each := range d.itls {
		each.reset(notice)
	}
	d.reserve6Holder = nil
	d.settings.Store(0)
	d.updateRestrictions()
}

// reset is what a reset does to one I_T_L nexus. The caller holds the disk's mu, and updates the restrictions
// afterwards.
func (itl *itlNexus) reset(notice attention) {
	itl.raise(notice)
	itl.abort()
	itl.copies, itl.stopped = nil, false
}
