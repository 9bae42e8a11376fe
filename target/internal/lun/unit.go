package lun

import (
	"cmp"
	"errors"
	"math"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// noop is the handler of a command whose only job is to be checked against the restrictions.
func noop(*Command) error { return nil }

func decodeReadCapacity10(c *Command) error {
	c.expect(scsi.DataIn, 8)
	return nil
}

// checkPartialMedium refuses a logical block address in READ CAPACITY unless the PMI bit is set.
func (c *Command) checkPartialMedium(pmiIndex int) error {
	if lba, _ := c.CDB.Extent(); lba != 0 && c.CDB[pmiIndex]&1 == 0 {
		return badCDB(2, 7)
	}
	return nil
}

func readCapacity10(c *Command) error {
	if err := c.checkPartialMedium(8); err != nil {
		return err
	}
	d := c.disk()
	b := be.AppendUint32(nil, uint32(min(d.blocks()-1, math.MaxUint32)))
	return c.reply(be.AppendUint32(b, uint32(d.blockSize())))
}

func readCapacity16(c *Command) error {
	if err := c.checkPartialMedium(14); err != nil {
		return err
	}
	const lbpme, lbprz = 0x80, 0x40
	d := c.disk()
	var b [32]byte
	be.PutUint64(b[0:], d.blocks()-1)
	be.PutUint32(b[8:], uint32(d.blockSize()))
	b[13], b[14] = byte(d.physicalExponent()), bit(d.thin(), lbpme)|bit(d.unmapsToZeros(), lbprz)
	return c.reply(b[:])
}

// requestSense has no failed command to report: the transport delivers sense
// data with the status.
func requestSense(c *Command) error {
	var condition error
	if c.itl == nil {
		condition = illegal(scsi.CodeLUNNotSupported)
	} else {
		condition = cmp.Or(c.itl.takeAttention(), c.itl.checkRestrictions(unready))
	}
	sense, _ := errors.AsType[checkCondition](condition)
	format := scsi.FixedSense
	if c.CDB[1]&1 != 0 {
		format = scsi.DescriptorSense
	}
	return c.reply(scsi.Sense(sense).Append(nil, format))
}

// startStopUnit stops the disk for the sender's session alone. Hosts send STOP UNIT when they shut down
// or save power, while others go on using the disk, and firmware never sends START UNIT at the next boot.
func startStopUnit(c *Command) error {
	const start, loadEject, noFlush = 0x01, 0x02, 0x04
	d, flags := c.disk(), c.CDB[4]
	switch {
	case flags>>4 != 0:
		return badCDB(4, 7) // there are no power conditions
	case flags&loadEject != 0:
		return badCDB(4, 1)
	case flags&start != 0:
		return c.change(func() error {
			return c.commit(func() { c.itl.stopped = false })
		})
	}
	err := c.change(func() error {
		if err := c.itl.checkRestrictions(configures); err != nil {
			return err
		}
		return c.commit(func() { c.itl.stopped = true })
	})
	if err != nil || flags&noFlush != 0 {
		return err
	}
	return d.volume.Flush()
}

// preventAllow has nothing to do: the medium can never be removed.
func preventAllow(c *Command) error {
	if prevent := c.CDB[4]&1 != 0; prevent {
		return c.itl.checkRestrictions(configures)
	}
	return nil
}

// sendDiagnostic has the default self-test only, which reads the last block.
func sendDiagnostic(c *Command) error {
	const selfTest = 0x04
	if c.CDB[1]&selfTest == 0 {
		return nil
	}
	d := c.disk()
	last := volume.Range{Offset: int64((d.blocks() - 1) << d.blockShift), Length: int64(d.blockSize())}
	return c.locked(last, func() error {
		if d.volume.Probe(last) != nil {
			return checkCondition{Key: scsi.KeyHardwareError, Code: scsi.CodeSelfTestFailed}
		}
		return nil
	})
}

// The defect lists are empty, in whichever format is asked for.
func readDefectData10(c *Command) error { return c.replyNoDefects(2, 4) }
func readDefectData12(c *Command) error { return c.replyNoDefects(1, 8) }

func (c *Command) replyNoDefects(requestIndex, headerLength int) error {
	const reservedFormat = 7
	request := c.CDB[requestIndex]
	if request&7 == reservedFormat {
		return badCDB(requestIndex, 2)
	}
	b := make([]byte, headerLength)
	b[1] = request
	return c.reply(b)
}
