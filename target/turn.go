package target

import (
	"runtime"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// own makes the calling goroutine the connection's owner. It takes turns until the connection ends,
// or it is relieved. With no work it spins a little, arms, looks once more, and sleeps.
func (c *connection) own() {
	for armed := false; ; {
		worked, relieved, err := c.turn()
		switch {
		case relieved:
			return
		case err != nil:
		case worked:
			armed = false
			c.spinner.Worked(c.now)
		case armed:
			armed, err = false, c.sleep()
		case !c.mayLinger() || !c.spinner.Spin(c.now):
			armed, err = true, c.arm()
		}
		if err != nil {
			c.cause = err
			if c.session == nil || !c.session.nexus.Channel().Detach() {
				c.close()
			}
			return
		}
	}
}

// relieve starts a new owner, while the last waits for storage.
func (c *connection) relieve() {
	c.server.running.Go(func() {
		if c.cause != nil {
			c.close()
			return
		}
		c.pin()
		c.own()
	})
}

// turn does all that can be done without waiting, and reports whether there was anything. Once
// relieved, the caller is no longer the owner, and must leave the connection alone.
func (c *connection) turn() (worked, relieved bool, err error) {
	c.now = time.Now()
	if c.waiter.Woken() {
		err = c.heed()
	}
	if err == nil && !c.now.Before(c.deadline) {
		err = c.chores()
	}
	if err == nil {
		worked, err = c.mover.Poll()
	}
	if err != nil {
		return false, false, err
	}
	if s := c.session; s != nil {
		ran, relieved := s.nexus.Channel().RunInline()
		if relieved {
			return true, true, nil
		}
		worked = s.advance() || ran || worked
	}
	released, err := c.mover.Flush()
	return worked || released, false, err
}

// mayLinger reports whether the owner may keep its processor while it waits. A resting session expects
// no work, and workers that have its commands need the processor more.
func (c *connection) mayLinger() bool {
	s := c.session
	return s == nil || !s.resting && !s.nexus.Channel().AwaitsWorkers()
}

// arm asks to be woken by the initiator, and by the transfers on the owner's ring.
func (c *connection) arm() error {
	interest, err := c.mover.Arm()
	c.interests = append(c.interests[:0], interest)
	if c.session != nil {
		if ring, exists := c.session.nexus.Channel().Interest(); exists {
			c.interests = append(c.interests, ring)
		}
	}
	return err
}

func (c *connection) sleep() error {
	if c.session != nil {
		c.session.trimBuffers()
	}
	if c.mayLinger() && c.spinner.Doze(c.waiter, c.interests, c.deadline.Sub(c.now)) {
		return nil
	}
	for _, interest := range c.interests {
		if err := c.waiter.Watch(interest); err != nil {
			return err
		}
	}
	c.spinner.Park(c.waiter, c.deadline)
	for _, ring := range c.interests[1:] {
		c.waiter.Forget(ring)
	}
	return nil
}

// pin moves the owner to its own among the configured processors, if there are any. Its thread stays
// locked, and so ends with it.
func (c *connection) pin() {
	cpus := c.catalog.config.CPUs
	if len(cpus) == 0 {
		return
	}
	if c.seat == 0 {
		c.seat = c.server.pinned.Add(1)
	}
	cpu := cpus[int(c.seat-1)%len(cpus)]
	set := cpuSet(cpu)
	runtime.LockOSThread()
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		c.log(zap.WarnLevel, "cannot pin a connection; choose a CPU that this process may use", zap.Int("cpu", cpu), zap.Error(err))
	}
}
