package lun

import (
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// fua reports whether a READ or WRITE forces unit access. The six-byte forms
// have address bits there.
func (c *Command) fua() bool {
	return c.CDB[1]&scsi.FlagFUA != 0 && c.CDB.Opcode().CDBLength() != 6
}

func decodeRead(c *Command) error {
	if err := decodeTransfer(c); err != nil {
		return err
	}
	c.expect(scsi.DataIn, int(c.extent.Length))
	c.cutFirstPiece(c.OfferedIn)
	return nil
}

// decodeWrite cuts the extent down to the data that the initiator offers; the
// transport reports the rest as an overflow.
func decodeWrite(c *Command) error {
	if err := decodeTransfer(c); err != nil {
		return err
	}
	c.expect(scsi.DataOut, int(c.extent.Length))
	if c.OfferedOut < c.Length {
		c.extent.Length = int64(c.OfferedOut &^ (c.disk().blockSize() - 1))
	}
	c.cutFirstPiece(c.OfferedOut)
	return nil
}

// blocks returns the data of the command's extent.
func (c *Command) blocks() []byte { return c.Data[:c.extent.Length] }

// readWithFUA flushes first, so that what it returns is on the medium.
func readWithFUA(c *Command) error {
	if err := c.disk().volume.Flush(); err != nil {
		return err
	}
	c.describeTransfer(ioq.Read, c.blocks())
	return c.op.Transfer(nil)
}

// synchronizeCache flushes the whole disk, and answers only then, even with IMMED.
func synchronizeCache(c *Command) error { return c.disk().volume.Flush() }

// prefetch reads the start of the extent, which leaves it in whatever cache the
// backend has. It never claims, with CONDITION MET, that all of it is there.
func prefetch(c *Command) error {
	e := volume.Range{Offset: c.extent.Offset, Length: min(c.extent.Length, MaxTransfer)}
	return c.locked(e, func() error { return c.disk().volume.Probe(e) })
}
