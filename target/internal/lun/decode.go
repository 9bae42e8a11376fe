package lun

import (
	"encoding/binary"
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// smallReply bounds every reply and parameter list that has no limit of its own.
const smallReply = 4096

// decode finds the command's operation, and refuses what can be refused before
// any data moves.
func (c *Command) decode() error {
	o := lookUp(&c.CDB)
	p := c.path
	if o == nil || o.traits&anyLUN == 0 {
		if p == nil {
			return illegal(scsi.CodeLUNNotSupported)
		}
		if err := p.takeAttention(); err != nil {
			return err
		}
	}
	switch rows := rowsOf[c.CDB.Opcode()]; {
	case len(rows) == 0 || p != nil && !p.disk.offers(&rows[0]):
		return illegal(scsi.CodeInvalidOpcode)
	case o == nil:
		return badCDB(1, 4) // the service action
	case c.Attribute >= scsi.TaskACA:
		return illegal(scsi.CodeInvalidMessage)
	}
	c.operation = o
	if err := o.checkBits(&c.CDB); err != nil {
		return err
	}
	// A command that must wait for others is judged by the state that they leave.
	if p != nil && p.barriers == 0 && c.Attribute != scsi.TaskOrdered {
		if err := p.pass(o.gates); err != nil {
			return err
		}
	}
	if o.decode == nil {
		return nil
	}
	if err := o.decode(c); err != nil {
		return err
	}
	if c.Direction == scsi.DataOut && c.OfferedOut == 0 && c.OfferedIn > 0 {
		return illegal(scsi.CodeInvalidFieldInCommandIU)
	}
	return nil
}

func lookUp(cdb *scsi.CDB) *operation {
	rows := rowsOf[cdb.Opcode()]
	for i := range rows {
		if o := &rows[i]; !o.hasAction || o.bits.ServiceAction() == cdb.ServiceAction() {
			return o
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

// returns decodes a command by where its allocation length is. No reply of its
// is longer than most.
func returns(index, width int, most uint64) func(*Command) error {
	return func(c *Command) error {
		c.expect(scsi.DataIn, int(min(c.field(index, width), most)))
		return nil
	}
}

// takes decodes a command by where its parameter list length is.
func takes(index, width int, most uint64) func(*Command) error {
	return func(c *Command) error {
		length := c.field(index, width)
		if length > most || int(length) > c.OfferedOut {
			return illegal(scsi.CodeParameterListLength)
		}
		c.expect(scsi.DataOut, int(length))
		return nil
	}
}

// locate turns blocks into bytes, if they are all on the disk.
func (d *Disk) locate(lba, blocks uint64) (volume.Range, error) {
	if end := d.blocks(); lba > end || blocks > end-lba {
		return volume.Range{}, illegal(scsi.CodeLBAOutOfRange)
	}
	return volume.Range{Offset: int64(lba << d.blockShift), Length: int64(blocks << d.blockShift)}, nil
}

func decodeExtent(c *Command) (err error) {
	lba, blocks := c.CDB.Extent()
	c.extent, err = c.disk().locate(lba, uint64(blocks))
	return err
}

// decodeExtentToEnd is for PRE-FETCH, to which no blocks means all the rest.
func decodeExtentToEnd(c *Command) error {
	if err := decodeExtent(c); err != nil || c.extent.Length > 0 {
		return err
	}
	d := c.disk()
	if c.extent.Length = d.Size() - c.extent.Offset; c.extent.Length <= 0 {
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
	if c.operation.traits&(plainRead|plainWrite) != 0 {
		limit = MaxLongTransfer
	}
	if c.extent.Length > limit {
		return c.badBlockCount()
	}
	return nil
}

// badBlockCount blames the field of the CDB that counts blocks.
func (c *Command) badBlockCount() error {
	return badCDB([...]int{6: 4, 10: 7, 12: 6, 16: 10}[c.CDB.Opcode().CDBLength()], 7)
}
