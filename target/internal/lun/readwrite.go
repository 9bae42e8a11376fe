package lun

import "github.com/goiser/goiser/internal/scsi"

// fua reports whether a READ or WRITE forces unit access. The six-byte forms
// have address bits there.
func (c *Command) fua() bool {
	return c.CDB[1]&scsi.FlagFUA != 0 && c.CDB.Opcode().CDBLength() != 6
}

func decodeRead(c *Command) error {
	if err := decodeTransfer(c); err != nil {
		return err
	}
	c.expect(scsi.DataIn, int(c.extent.length))
	return nil
}

// decodeWrite cuts the extent down to the data that the initiator offers; the
// transport reports the rest as an overflow.
func decodeWrite(c *Command) error {
	if err := decodeTransfer(c); err != nil {
		return err
	}
	c.expect(scsi.DataOut, int(c.extent.length))
	if c.OfferedOut < c.Length {
		c.extent.length = int64(c.OfferedOut &^ (c.disk().blockSize() - 1))
	}
	return nil
}

// blocks returns the data of the command's extent.
func (c *Command) blocks() []byte { return c.Data[:c.extent.length] }

// attempt is claim.during for a session's goroutine, which cannot wait.
func (c *Command) attempt(try func(*Command) bool) error {
	claims, cl := &c.disk().claims, c.claim(c.extent)
	shards := cl.shards()
	if !claims.tryAcquire(&cl, shards) {
		return errWouldBlock
	}
	err := cl.check()
	if err == nil && !try(c) {
		err = errWouldBlock
	}
	claims.release(&cl, shards)
	return err
}

func tryRead(c *Command) error {
	if c.disk().tryReader == nil || c.fua() {
		return errWouldBlock
	}
	return c.attempt(func(c *Command) bool { return c.disk().tryReader.TryReadAt(c.blocks(), c.extent.offset) })
}

func read(c *Command) error {
	d := c.disk()
	if c.fua() {
		if err := d.flush(); err != nil {
			return err
		}
	}
	return c.claim(c.extent).during(func() error { return d.read(c.blocks(), c.extent.offset) })
}

// isCachedWrite reports whether c is a WRITE that may end in the cache.
func (c *Command) isCachedWrite() bool {
	return c.operation.traits&plainWrite != 0 && !c.fua() && !c.disk().has(writeThrough)
}

func tryWrite(c *Command) error {
	if c.disk().tryWriter == nil || !c.isCachedWrite() {
		return errWouldBlock
	}
	return c.attempt(func(c *Command) bool { return c.disk().tryWriter.TryWriteAt(c.blocks(), c.extent.offset) })
}

func write(c *Command) error {
	return c.store(c.blocks(), !c.isCachedWrite(), nil)
}

// store writes data to the command's extent, durably if asked. If there is a
// precondition, it is checked under the same claim.
func (c *Command) store(data []byte, durable bool, precondition func() error) error {
	d := c.disk()
	direct := durable && d.durable != nil
	err := c.claim(c.extent).during(func() error {
		if precondition != nil {
			if err := precondition(); err != nil {
				return err
			}
		}
		if direct {
			return d.writeWith(d.durable.WriteDurableAt, data, c.extent.offset)
		}
		return d.write(data, c.extent.offset)
	})
	switch {
	case err != nil:
		return err
	case direct:
		return d.flushSense(d.flusher.failure())
	}
	return d.settle(durable)
}

// synchronizeCache flushes the whole disk, and answers only then, even with IMMED.
func synchronizeCache(c *Command) error { return c.disk().flush() }

// prefetch reads the start of the extent, which leaves it in whatever cache the
// backend has. It never claims, with CONDITION MET, that all of it is there.
func prefetch(c *Command) error {
	e := extent{c.extent.offset, min(c.extent.length, MaxTransfer)}
	return c.claim(e).during(func() error { return c.disk().probe(e) })
}
