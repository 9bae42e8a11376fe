package lun

import (
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// client is a Command as its queue and its volume see it.
type client Command

// Check implements volume.Owner.
func (cl *client) Check() error {
	c := (*Command)(cl)
	return c.mayUse(c.itl, c.spec.blockedBy)
}

// Aborted implements ioq.Client.
func (cl *client) Aborted() bool { return (*Command)(cl).Aborted() }

// WriteThrough implements ioq.Client.
func (cl *client) WriteThrough() bool { return cl.itl.disk.has(writeThrough) }

// Run implements ioq.Client.
func (cl *client) Run() error { return cl.spec.run((*Command)(cl)) }

// mayUse returns the reason, if any, why the command may not use a disk: it is aborted, or a restriction blocks
// it.
func (c *Command) mayUse(itl *itlNexus, blockedBy restriction) error {
	switch {
	case c.Aborted():
		return errAborted
	case itl == nil:
		return nil
	}
	return itl.checkRestrictions(blockedBy)
}

// dispatch answers a command that needs no storage, and starts an operation for any other.
func (n *Nexus) dispatch(c *Command) (done bool) {
	if spec := c.spec; spec.answer != nil || c.Aborted() {
		err := c.mayUse(c.itl, spec.blockedBy)
		if err == nil {
			err = spec.answer(c)
		}
		c.finish(err)
		return true
	}
	c.op.Queue = c.disk().queue
	switch traits := c.spec.traits; {
	case traits&plainRead != 0 && !c.fua():
		c.describeTransfer(ioq.Read, c.blocks())
	case traits&plainWrite != 0:
		c.describeTransfer(ioq.Write, c.blocks())
	case traits&changesState != 0:
		c.op.Kind = ioq.Control
	case traits&bulk != 0:
		c.op.Kind = ioq.Bulk
	case traits&thirdParty != 0:
		c.op.Kind = ioq.Copy
	default:
		c.op.Kind = ioq.Call
	}
	n.channel.Start(&c.op)
	return false
}

// describeTransfer makes the command's operation a read or a write of its extent.
func (c *Command) describeTransfer(kind ioq.Kind, data []byte) {
	c.op.Kind, c.op.Offset, c.op.Data, c.op.Durable = kind, c.extent.Offset, data, c.fua()
}

// locked holds a range of the command's disk while use runs. Only workers may call it. The lock is
// exclusive if the command is one that write protection would refuse.
func (c *Command) locked(r volume.Range, use func() error) error {
	c.lock = volume.Lock{Range: r, Exclusive: c.spec.blockedBy&restrictReadOnly != 0, Owner: (*client)(c)}
	return withLock(c.disk().volume, &c.lock, use)
}

// fenceable runs use under an empty range lock. That blocks no other command, but makes a fence wait for use.
func (c *Command) fenceable(use func() error) error { return c.locked(volume.Range{}, use) }

func withLock(v *volume.Volume, l *volume.Lock, use func() error) error {
	if err := v.Lock(l); err != nil {
		return err
	}
	defer v.Unlock(l)
	return use()
}

// flushIfNeeded ends a command that changed the medium, by flushing if the command
// asks for that or the write cache is off.
func (d *Disk) flushIfNeeded(fua bool) error {
	if fua || d.has(writeThrough) {
		return d.volume.Flush()
	}
	return nil
}

// change runs a command that changes the disk's state, and then waits for the commands that the change forbids.
// So once it answers GOOD, none of them is running. It runs on a worker, and apply may block.
func (c *Command) change(apply func() error) error {
	d := c.disk()
	// Wait for any hold before taking d.changing. A new volume is held until the former one's commands have
	// ended, and one of those may be waiting for d.changing.
	if err := c.fenceable(func() error { return nil }); err != nil {
		return err
	}
	d.changing.Lock()
	err := c.fenceable(apply)
	d.changing.Unlock()
	if err != nil {
		return err
	}
	for _, q := range d.queues() {
		q.Volume().Fence()
	}
	return nil
}

// commit makes a change visible to other nexuses. It is atomic with resets: one that comes first aborts the
// command, and the change is not made.
func (c *Command) commit(apply func()) error {
	d := c.disk()
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.Aborted() {
		return errAborted
	}
	apply()
	d.updateRestrictions()
	return nil
}
