package lun

import (
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// Boot firmware does not read the Block Limits page, so a READ or WRITE may be longer than MaxTransfer. It then
// runs as a series of operations on one buffer, of MaxTransfer bytes each but for the last. Between them it
// stays in the task set and holds no lock. Each piece is therefore atomic by itself, and is subject to any
// abort, restriction or hold that has come since the one before.

// MaxLongTransfer is the most data that a READ or WRITE can move, in bytes.
const MaxLongTransfer = 256 << 20

// cutFirstPiece shortens a long command's extent to its first piece, and notes how much is left. Offered is the
// initiator's expected transfer length.
func (c *Command) cutFirstPiece(offered int) {
	if c.extent.Length > MaxTransfer {
		mask := int64(c.disk().blockSize() - 1)
		wanted := (int64(offered) + mask) &^ mask
		c.rest = max(min(c.extent.Length, wanted)-MaxTransfer, 0)
		c.extent.Length = MaxTransfer
	}
}

// nextPiece is called when an operation has ended. It moves the command to its next piece, and reports whether
// there is one.
func (c *Command) nextPiece() bool {
	c.Continues = c.rest > 0 && c.Status == scsi.StatusGood && !c.Aborted()
	if c.Continues {
		c.Moved += MaxTransfer
		c.extent = volume.Range{Offset: c.extent.Offset + MaxTransfer, Length: min(c.rest, MaxTransfer)}
		c.rest -= c.extent.Length
	}
	return c.Continues
}

// Piece returns the part of Data that a WRITE which Continues needs next.
func (c *Command) Piece() []byte { return c.blocks() }
