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
	return c.mayUse(c.path, c.operation.gates)
}

// Aborted implements ioq.Client.
func (cl *client) Aborted() bool { return (*Command)(cl).Aborted() }

// WriteThrough implements ioq.Client.
func (cl *client) WriteThrough() bool { return cl.path.disk.has(writeThrough) }

// Run implements ioq.Client.
func (cl *client) Run() error { return cl.operation.run((*Command)(cl)) }

// mayUse returns the reason, if any, why the command may not go on to a disk.
func (c *Command) mayUse(p *path, gates gate) error {
	switch {
	case c.Aborted():
		return errAborted
	case p == nil:
		return nil
	}
	return p.pass(gates)
}

// dispatch answers a command that needs no storage, and starts an operation for any other.
func (n *Nexus) dispatch(c *Command) (done bool) {
	if o := c.operation; o.answer != nil || c.Aborted() {
		err := c.mayUse(c.path, o.gates)
		if err == nil {
			err = o.answer(c)
		}
		c.finish(err)
		return true
	}
	c.op.Queue = c.disk().queue
	switch traits := c.operation.traits; {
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
	c.lock = volume.Lock{Range: r, Exclusive: c.operation.gates&gateReadOnly != 0, Owner: (*client)(c)}
	return withLock(c.disk().volume, &c.lock, use)
}

// fenceable runs use under a lock that is in nobody's way, but that a fence waits for.
func (c *Command) fenceable(use func() error) error { return c.locked(volume.Range{}, use) }

func withLock(v *volume.Volume, l *volume.Lock, use func() error) error {
	if err := v.Lock(l); err != nil {
		return err
	}
	defer v.Unlock(l)
	return use()
}

// settle ends a command that changed the medium, by flushing if the command
// asks for that or the write cache is off.
func (d *Disk) settle(fua bool) error {
	if fua || d.has(writeThrough) {
		return d.volume.Flush()
	}
	return nil
}
