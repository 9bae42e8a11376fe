package lun

import (
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

func decodeReportLUNs(c *Command) error {
	c.expect(scsi.DataIn, int(min(c.field(6, 4), uint64(8+8*len(c.nexus.itls)))))
	return nil
}

// reportLUNs lists plain addresses, as LIO does. Linux takes the first two bytes as the number, so it
// would read the flat space form of LUN 300 as 16684, which is more than its iSER driver allows.
func reportLUNs(c *Command) error {
	const ordinary, wellKnown, all = 0, 1, 2
	b := make([]byte, 8)
	switch c.CDB[2] {
	case ordinary, all:
		for _, itl := range c.nexus.itls {
			b = be.AppendUint64(b, scsi.PlainLUN(itl.lun))
		}
	case wellKnown:
	default:
		return badCDB(2, 7)
	}
	for _, itl := range c.nexus.itls {
		itl.attentions.And(^uint32(1 << attentionLUNsChanged))
	}
	be.PutUint32(b, uint32(len(b)-8))
	return c.reply(b)
}

func reportTaskManagement(c *Command) error {
	const abortTask, abortTaskSet, clearTaskSet, resetLUN, resetTarget = 0x80, 0x40, 0x10, 0x08, 0x02
	const extended = 0x80
	b := []byte{abortTask | abortTaskSet | clearTaskSet | resetLUN | resetTarget, 0, 0, 0}
	if c.CDB[2]&extended != 0 {
		b = append(b, make([]byte, 12)...) // no timeouts are stated
		b[3] = 12
	}
	return c.reply(b)
}

// The reporting options of REPORT SUPPORTED OPERATION CODES.
const (
	reportAll = iota
	reportByCode
	reportByAction
	reportByEither
)

func reportOpcodes(c *Command) error {
	withTimeouts := c.CDB[2]&0x80 != 0
	offered := c.disk().commands
	option := c.CDB[2] & 7
	if option == reportAll {
		return c.reply(listCommands(offered, withTimeouts))
	}
	code, wanted := scsi.Opcode(c.CDB[3]), c.field(4, 2)
	first := slices.IndexFunc(offered, func(spec *commandSpec) bool { return spec.bits.Opcode() == code })
	switch {
	case option > reportByEither,
		first >= 0 && option == reportByCode && offered[first].hasAction,
		first >= 0 && option == reportByAction && !offered[first].hasAction:
		return badCDB(2, 2)
	case option == reportByCode:
		wanted = 0
	}
	const unsupported, supported, timeoutsPresent = 1, 3, 0x80
	for _, spec := range offered {
		if spec.bits.Opcode() == code && uint64(spec.serviceAction()) == wanted {
			b := []byte{0, supported | bit(withTimeouts, timeoutsPresent), 0, byte(code.CDBLength())}
			return c.reply(appendTimeouts(append(b, spec.bits[:code.CDBLength()]...), withTimeouts))
		}
	}
	return c.reply([]byte{0, unsupported, 0, 0})
}

func (u *usage) serviceAction() byte { return bit(u.hasAction, byte(u.bits.ServiceAction())) }

func listCommands(offered []*commandSpec, withTimeouts bool) []byte {
	const actionValid, timeoutsPresent = 0x01, 0x02
	b := make([]byte, 4)
	for _, spec := range offered {
		code, flags := spec.bits.Opcode(), bit(spec.hasAction, actionValid)|bit(withTimeouts, timeoutsPresent)
		b = append(b, byte(code), 0, 0, spec.serviceAction(), 0, flags, 0, byte(code.CDBLength()))
		b = appendTimeouts(b, withTimeouts)
	}
	be.PutUint32(b, uint32(len(b)-4))
	return b
}

// appendTimeouts appends a descriptor that states no timeouts: they depend on
// the backend.
func appendTimeouts(b []byte, wanted bool) []byte {
	if !wanted {
		return b
	}
	return append(append(b, 0, 10), make([]byte, 10)...)
}
