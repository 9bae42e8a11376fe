package scsi

import (
	"encoding/binary"
	"math"
)

// CDB is a command descriptor block, padded with zeros.
type CDB [16]byte

// Flags in the second byte of a CDB.
const (
	FlagFUA   = 0x08 // READ and WRITE: go to the medium, not just the cache
	FlagUnmap = 0x08 // WRITE SAME: the blocks may be unmapped
	FlagEVPD  = 0x01 // INQUIRY: return a VPD page
)

// Opcode returns the operation code.
func (c *CDB) Opcode() Opcode { return Opcode(c[0]) }

// ServiceAction returns the service action, for an operation code that has them.
func (c *CDB) ServiceAction() ServiceAction { return ServiceAction(c[1] & 0x1f) }

// Extent returns the logical block address and the number of blocks of a block command. Their positions depend on
// the length of the CDB.
func (c *CDB) Extent() (lba uint64, blocks uint32) {
	switch c.Opcode().CDBLength() {
	case 6:
		blocks = uint32(c[4])
		if blocks == 0 {
			blocks = 256
		}
		return uint64(binary.BigEndian.Uint32(c[0:]) & 0x1fffff), blocks
	case 10:
		return uint64(binary.BigEndian.Uint32(c[2:])), uint32(binary.BigEndian.Uint16(c[7:]))
	case 12:
		return uint64(binary.BigEndian.Uint32(c[2:])), binary.BigEndian.Uint32(c[6:])
	}
	return binary.BigEndian.Uint64(c[2:]), binary.BigEndian.Uint32(c[10:])
}

func flag(set bool, bit byte) byte {
	if set {
		return bit
	}
	return 0
}

func cdb10(op Opcode, flags byte, lba uint32, length uint16) CDB {
	c := CDB{byte(op), flags}
	binary.BigEndian.PutUint32(c[2:], lba)
	binary.BigEndian.PutUint16(c[7:], length)
	return c
}

func cdb12(op Opcode, flags byte, length uint32) CDB {
	c := CDB{byte(op), flags}
	binary.BigEndian.PutUint32(c[6:], length)
	return c
}

func cdb16(op Opcode, flags byte, lba uint64, length uint32) CDB {
	c := CDB{byte(op), flags}
	binary.BigEndian.PutUint64(c[2:], lba)
	binary.BigEndian.PutUint32(c[10:], length)
	return c
}

// transfer prefers the ten-byte form, which every disk has.
func transfer(op10, op16 Opcode, flags byte, lba uint64, blocks uint32) CDB {
	if blocks <= math.MaxUint16 && lba <= math.MaxUint32-uint64(blocks) {
		return cdb10(op10, flags, uint32(lba), uint16(blocks))
	}
	return cdb16(op16, flags, lba, blocks)
}

// Read returns READ(10), or READ(16) if the extent needs it.
func Read(lba uint64, blocks uint32) CDB {
	return transfer(OpRead10, OpRead16, 0, lba, blocks)
}

// Write returns WRITE(10), or WRITE(16) if the extent needs it.
func Write(lba uint64, blocks uint32, fua bool) CDB {
	return transfer(OpWrite10, OpWrite16, flag(fua, FlagFUA), lba, blocks)
}

// CompareAndWrite returns COMPARE AND WRITE. Its data is the expected blocks,
// then the new ones.
func CompareAndWrite(lba uint64, blocks uint8) CDB {
	return cdb16(OpCompareAndWrite, 0, lba, uint32(blocks))
}

// WriteSame16 returns WRITE SAME(16). Its data is one block. A count of zero
// means up to the end of the disk.
func WriteSame16(lba uint64, blocks uint32, unmap bool) CDB {
	return cdb16(OpWriteSame16, flag(unmap, FlagUnmap), lba, blocks)
}

// Unmap returns UNMAP for a parameter list of the given length.
func Unmap(length uint16) CDB { return cdb10(OpUnmap, 0, 0, length) }

// UnmapListLength is the length of what AppendUnmapList appends.
const UnmapListLength = 24

// AppendUnmapList appends an UNMAP parameter list that names one extent.
func AppendUnmapList(b []byte, lba uint64, blocks uint32) []byte {
	b = append(b, 0, UnmapListLength-2, 0, UnmapListLength-8, 0, 0, 0, 0)
	b = binary.BigEndian.AppendUint64(b, lba)
	b = binary.BigEndian.AppendUint32(b, blocks)
	return append(b, 0, 0, 0, 0)
}

// GetLBAStatus returns GET LBA STATUS.
func GetLBAStatus(lba uint64, length uint32) CDB {
	return cdb16(OpServiceActionIn16, byte(ActionGetLBAStatus), lba, length)
}

// SynchronizeCache returns SYNCHRONIZE CACHE(10) for the whole disk.
func SynchronizeCache() CDB { return CDB{byte(OpSynchronizeCache10)} }

// TestUnitReady returns TEST UNIT READY.
func TestUnitReady() CDB { return CDB{byte(OpTestUnitReady)} }

// RequestSense returns REQUEST SENSE for fixed-format sense data.
func RequestSense(length uint8) CDB { return CDB{0: byte(OpRequestSense), 4: length} }

// Inquiry returns INQUIRY for the standard data.
func Inquiry(length uint16) CDB {
	return CDB{byte(OpInquiry), 0, 0, byte(length >> 8), byte(length)}
}

// InquiryVPD returns INQUIRY for a page of vital product data.
func InquiryVPD(page VPDPage, length uint16) CDB {
	c := Inquiry(length)
	c[1], c[2] = FlagEVPD, byte(page)
	return c
}

// ReadCapacity10 returns READ CAPACITY(10), which answers with eight bytes.
func ReadCapacity10() CDB { return CDB{byte(OpReadCapacity10)} }

// ReadCapacity16 returns READ CAPACITY(16).
func ReadCapacity16(length uint32) CDB {
	return cdb16(OpServiceActionIn16, byte(ActionReadCapacity16), 0, length)
}

// ReportLUNs returns REPORT LUNS.
func ReportLUNs(length uint32) CDB { return cdb12(OpReportLUNs, 0, length) }

// ReportTargetPortGroups returns REPORT TARGET PORT GROUPS.
func ReportTargetPortGroups(length uint32) CDB {
	return cdb12(OpMaintenanceIn, byte(ActionReportTargetPortGroups), length)
}

// ModeSense6 returns MODE SENSE(6) for a page's current values, without block
// descriptors.
func ModeSense6(page ModePage, length uint8) CDB {
	const disableBlockDescriptors = 0x08
	return CDB{byte(OpModeSense6), disableBlockDescriptors, byte(page), 0, length}
}

// PersistentReserveIn returns PERSISTENT RESERVE IN.
func PersistentReserveIn(action ServiceAction, length uint16) CDB {
	return cdb10(OpPersistentReserveIn, byte(action), 0, length)
}

// PersistentReserveOut returns PERSISTENT RESERVE OUT for the parameter list
// that AppendReserveOut builds.
func PersistentReserveOut(action ServiceAction, t ReservationType) CDB {
	c := cdb10(OpPersistentReserveOut, byte(action), 0, ReserveOutLength)
	c[2] = byte(t)
	return c
}
