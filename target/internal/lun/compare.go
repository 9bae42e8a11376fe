package lun

import (
	"bytes"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// The values of BYTCHK.
const (
	checkMedium   = 0
	checkBytes    = 1
	checkOneBlock = 3
)

func (c *Command) byteCheck() byte { return c.CDB[1] >> 1 & 3 }

// compare checks that an extent holds expected, repeated if it is shorter.
func (d *Disk) compare(e volume.Range, expected []byte) error {
	size := d.blockSize()
	return d.volume.Scan(e, func(piece []byte, at int) error {
		for i := 0; i < len(piece); i += size {
			position := (at + i) % len(expected)
			got, want := piece[i:i+size], expected[position:position+size]
			if !bytes.Equal(got, want) {
				return miscompare(position + firstDifference(got, want))
			}
		}
		return nil
	})
}

// firstDifference stays in bounds even if a peer has made a and b equal by now.
func firstDifference(a, b []byte) (i int) {
	for i < len(a)-1 && a[i] == b[i] {
		i++
	}
	return i
}

// miscompare returns the sense for a difference at an offset in the command's data.
func miscompare(offset int) error {
	return checkCondition{Key: scsi.KeyMiscompare, Code: scsi.CodeMiscompare, Information: uint64(offset), HasInformation: true}
}

// expectExactly is for commands whose data is useless unless it is all there.
func (c *Command) expectExactly(length int) error {
	if c.OfferedOut != length {
		return c.badBlockCount()
	}
	c.expect(scsi.DataOut, length)
	return nil
}

func decodeVerify(c *Command) error {
	if err := decodeTransfer(c); err != nil {
		return err
	}
	switch c.byteCheck() {
	case checkMedium:
		return nil
	case checkBytes:
		return c.expectExactly(int(c.extent.Length))
	case checkOneBlock:
		return c.expectExactly(min(int(c.extent.Length), c.disk().blockSize()))
	}
	return badCDB(1, 2)
}

func verify(c *Command) error {
	d := c.disk()
	if err := d.volume.Flush(); err != nil {
		return err
	}
	return c.locked(c.extent, func() error {
		if c.byteCheck() == checkMedium {
			return d.volume.Probe(c.extent)
		}
		return d.compare(c.extent, c.data())
	})
}

// writeAndVerify keeps its lock throughout, so that it cannot blame the medium
// for another initiator's write.
func writeAndVerify(c *Command) error {
	d := c.disk()
	return c.locked(c.extent, func() error {
		if err := d.volume.Write(c.blocks(), c.extent.Offset); err != nil {
			return err
		}
		if err := d.volume.Flush(); err != nil {
			return err
		}
		if c.byteCheck() == checkMedium {
			return d.volume.Probe(c.extent)
		}
		return d.compare(c.extent, c.blocks())
	})
}

// maxCompareAndWrite is the most blocks that the CDB can count and a buffer can
// hold twice.
func (d *Disk) maxCompareAndWrite() byte { return byte(min(0xff, d.blocksIn(MaxTransfer/2))) }

func decodeCompareAndWrite(c *Command) error {
	if c.CDB[13] > c.disk().maxCompareAndWrite() {
		return badCDB(13, 7)
	}
	if err := decodeExtent(c); err != nil {
		return err
	}
	return c.expectExactly(2 * int(c.extent.Length))
}

func compareAndWrite(c *Command) error {
	expected, replacement := c.blocks(), c.data()[c.extent.Length:]
	c.describeTransfer(ioq.Write, replacement)
	return c.op.Transfer(func() error { return c.disk().compare(c.extent, expected) })
}

func orWrite(c *Command) error {
	d, data := c.disk(), c.blocks()
	err := c.locked(c.extent, func() error {
		return d.volume.Scan(c.extent, func(piece []byte, at int) error {
			for i := range piece {
				piece[i] |= data[at+i]
			}
			return d.volume.Write(piece, c.extent.Offset+int64(at))
		})
	})
	if err != nil {
		return err
	}
	return d.flushIfNeeded(c.fua())
}
