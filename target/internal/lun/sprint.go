package lun

import (
	"sync/atomic"
	"time"
)

const (
	// A write was quick if it took less than this, plus a nanosecond per byte:
	// it was copied into a cache, and waited for no device.
	quickTime = 40 * time.Microsecond
	// maxSlowness bounds the lead of slow writes over quick ones. From half of it,
	// writes are expected to block.
	maxSlowness = 8
	// watchInterval is how often a sprint is checked for having stalled.
	watchInterval = 2 * time.Millisecond
)

// sprint runs a nexus's buffered writes on its owner's goroutine. They may block
// but hardly ever do, and a trip to a worker costs more than the write. If one
// does stall, a watchdog has a new goroutine take the nexus over.
type sprint struct {
	waiting queue // the owner's

	// The nexus's mu guards these.
	running  *Command
	begun    bool // a write has, since the watchdog last looked
	watching bool
	watchdog *time.Timer
}

// pace tracks whether a disk's buffered writes are quick.
type pace struct{ slowness atomic.Int32 }

func (p *pace) quick() bool { return p.slowness.Load() < maxSlowness/2 }

// note may lose a race with another write, which is as good a sample.
func (p *pace) note(took time.Duration, bytes int) {
	switch slowness := p.slowness.Load(); {
	case took >= quickTime+time.Duration(bytes):
		p.slowness.Store(min(slowness+1, maxSlowness))
	case slowness > 0:
		p.slowness.Store(slowness - 1)
	}
}

func (c *Command) isBufferedWrite() bool {
	return c.isCachedWrite() && !c.disk().properties.Uncached
}

// maySprint keeps the owner free while the ring has flights. The write may need one's claim, and
// the kernel ends them on the thread that began them.
func (n *Nexus) maySprint(c *Command) bool { return c.disk().pace.quick() && n.flights.ringed() == 0 }

// Sprint runs the writes that are expected to be quick, and reports whether there
// were any; they come back from Collect. The owner calls it between turns, when
// another goroutine could carry on in its place. If it is relieved, one has, and
// the caller must not touch the nexus again.
func (n *Nexus) Sprint() (ran, relieved bool) {
	for c := n.sprint.waiting.pop(); c != nil; c = n.sprint.waiting.pop() {
		if ran = true; !n.maySprint(c) {
			n.batch(c)
			continue
		}
		n.beginSprint(c)
		c.run()
		if !n.endSprint(c) {
			return true, true
		}
	}
	return ran, false
}

func (n *Nexus) beginSprint(c *Command) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := &n.sprint
	s.running, s.begun = c, true
	switch {
	case s.watchdog == nil:
		s.watchdog = time.AfterFunc(watchInterval, n.watchSprint)
	case !s.watching:
		s.watchdog.Reset(watchInterval)
	}
	s.watching = true
}

// endSprint delivers c, and reports whether the caller still owns the nexus.
func (n *Nexus) endSprint(c *Command) (owner bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if owner = n.sprint.running == c; owner {
		n.sprint.running = nil
	}
	n.finished.push(c)
	n.announce()
	return owner
}

// watchSprint is the watchdog. It stays armed for as long as writes keep beginning.
func (n *Nexus) watchSprint() {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := &n.sprint
	s.watching, s.begun = s.begun, false
	switch {
	case s.watching:
		s.watchdog.Reset(watchInterval)
	case s.running != nil:
		s.running.disk().pace.slowness.Store(maxSlowness)
		s.running = nil
		n.relieve()
	}
}
