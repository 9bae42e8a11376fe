package lun

import (
	"encoding/binary"
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// smallReply bounds every reply and parameter list that has no limit of its own.
const smallReply = 4096

// decode finds the command in the command table, and refuses what can be refused before any data moves.
func (c *Command) decode() error {
	spec := lookUp(&c.CDB)
	itl := c.itl
	if spec == nil || spec.traits&anyLUN == 0 {
		if itl == nil {
			return illegal(scsi.CodeLUNNotSupported)
		}
		if err := itl.takeAttention(); err != nil {
			return err
		}
	}
	switch rows := rowsOf[c.CDB.Opcode()]; {
	case len(rows) == 0 || itl != nil && !itl.disk.offers(&rows[0]):
		return illegal(scsi.CodeInvalidOpcode)
	case spec == nil:
		return badCDB(1, 4) // the service action
	case c.Attribute >= scsi.TaskACA:
		return illegal(scsi.CodeInvalidMessage)
	}
	c.spec = spec
	if err := spec.checkBits(&c.CDB); err != nil {
		return err
	}
	// A command that must wait for others is checked when it runs, since they may change the restrictions.
	if itl != nil && itl.barriers == 0 && c.Attribute != scsi.TaskOrdered {
		if err := itl.checkRestrictions(spec.blockedBy); err != nil {
			return err
		}
	}
	if spec.decode == nil {
		return nil
	}
	if err := spec.decode(c); err != nil {
		return err
	}
	if c.Direction == scsi.DataOut && c.OfferedOut == 0 && c.OfferedIn > 0 {
		return illegal(scsi.CodeInvalidFieldInCommandIU)
	}
	return nil
}

func lookUp(cdb *scsi.CDB) *commandSpec {
	rows := rowsOf[cdb.Opcode()]
	for i := range rows {
		if spec := &rows[i]; !spec.hasAction || spec.bits.ServiceAction() == cdb.ServiceAction() {
			return spec
		}
	}
	return nil
}

// checkBits refuses a CDB that sets a bit which is reserved, or stands for
// something that the disk lacks, such as protection information or ACA.
func (u *usage) checkBits(cdb *scsi.CDB) error {
	word := binary.NativeEndian.Uint64
	if word(cdb[:8])&word(u.refused[:8])|word(cdb[8:])&word(u.refused[8:]) == 0 {
		return nil
	}
	i := 0
	for cdb[i]&u.refused[i] == 0 {
		i++
	}
	return badCDB(i, bits.Len8(cdb[i]&u.refused[i])-1)
}

// field returns a big-endian field of the CDB.
func (c *Command) field(index, width int) (value uint64) {
	for _, b := range c.CDB[index : index+width] {
		value = value<<8 | uint64(b)
	}
	return value
}

// allocationLengthAt returns the decoder of a command whose CDB has an allocation length at index. No reply to
// the command is longer than most.
func allocationLengthAt(index, width int, most uint64) func(*Command) error {
	return func(c *Command) error {
		c.expect(scsi.DataIn, int(min(c.field(index, width), most)))
		return nil
	}
}

// parameterLengthAt returns the decoder of a command whose CDB has a parameter list length at index. It refuses
// a list that is longer than most.
func parameterLengthAt(index, width int, most uint64) func(*Command) error {
	return func(c *Command) error {
		length := c.field(index, width)
		if length > most || int(length) > c.OfferedOut {
			return illegal(scsi.CodeParameterListLength)
		}
		c.expect(scsi.DataOut, int(length))
		return nil
	}
}

// byteRange turns blocks into bytes, if they are all on the disk.
func (d *Disk) byteRange(lba, blocks uint64) (volume.Range, error) {
	if end := d.blocks(); lba > end || blocks > end-lba {
		return volume.Range{}, illegal(scsi.CodeLBAOutOfRange)
	}
	return volume.Range{Offset: int64(lba << d.blockShift), Length: int64(blocks << d.blockShift)}, nil
}

func decodeExtent(c *Command) (err error) {
	lba, blocks := c.CDB.Extent()
	c.extent, err = c.disk().byteRange(lba, uint64(blocks))
	return err
}

// decodeExtentToEnd is for PRE-FETCH, to which no blocks means all the rest.
func decodeExtentToEnd(c *Command) error {
	if err := decodeExtent(c); err != nil || c.extent.Length > 0 {
		return err
	}
	d := c.disk()
	c.extent.Length = d.Size() - c.extent.Offset
	if c.extent.Length <= 0 {
		return illegal(scsi.CodeLBAOutOfRange)
	}
	return nil
}

// decodeTransfer is for the commands whose length has a limit.
func decodeTransfer(c *Command) error {
	if err := decodeExtent(c); err != nil {
		return err
	}
	limit := int64(MaxTransfer)
	if c.spec.traits&(plainRead|plainWrite) != 0 {
		limit = MaxLongTransfer
	}
	if c.extent.Length > limit {
		return c.badBlockCount()
	}
	return nil
}

// badBlockCount returns INVALID FIELD IN CDB for the field that counts blocks.
func (c *Command) badBlockCount() error {
	return badCDB([...]int{6: 4, 10: 7, 12: 6, 16: 10}[c.CDB.Opcode().CDBLength()], 7)
}
