package transfer

import (
	"encoding/binary"
	"encoding/hex"

	"github.com/goiser/goiser/internal/scsi"
)

// Our parameter list for EXTENDED COPY (LID1) is a header, a descriptor for each of the two disks,
// and one segment descriptor.
const (
	listHeaderLength = 16
	diskLength       = 32
	segmentLength    = 28

	// cdbLengthAt is where EXTENDED COPY and RECEIVE COPY RESULTS have the length of their data.
	cdbLengthAt = 10

	noListID            = 0x18
	diskByDesignator    = 0xe4
	codeSetBinary       = 0x01
	designatorNAA       = 0x03
	longestNAA          = 16
	segmentBlockToBlock = 0x02
)

// listPrefix returns the header and the disks, or nil if a disk has no NAA to name it by.
func listPrefix(from, to *remote) []byte {
	list := make([]byte, listHeaderLength)
	list[1] = noListID
	binary.BigEndian.PutUint16(list[2:], 2*diskLength)
	binary.BigEndian.PutUint32(list[8:], segmentLength)
	for _, disk := range []*remote{from, to} {
		naa, err := hex.DecodeString(disk.Info().NAA)
		if err != nil || len(naa) == 0 || len(naa) > longestNAA {
			return nil
		}
		descriptor := [diskLength]byte{0: diskByDesignator, 4: codeSetBinary, 5: designatorNAA, 7: byte(len(naa))}
		copy(descriptor[8:], naa)
		binary.BigEndian.PutUint32(descriptor[28:], uint32(disk.blockSize))
		list = append(list, descriptor[:]...)
	}
	return list
}

// appendList appends the list that copies a range to the same offset of the other disk. The count of
// blocks is in the source's.
func (o *offload) appendList(b []byte, offset, length int64) []byte {
	const descriptorHeaderLength, destinationIndex = 4, 1
	segment := [segmentLength]byte{0: segmentBlockToBlock, 3: segmentLength - descriptorHeaderLength, 7: destinationIndex}
	binary.BigEndian.PutUint16(segment[10:], uint16(length/o.from.blockSize))
	binary.BigEndian.PutUint64(segment[12:], uint64(offset/o.from.blockSize))
	binary.BigEndian.PutUint64(segment[20:], uint64(offset/o.to.blockSize))
	return append(append(b, o.prefix...), segment[:]...)
}

func (o *offload) cdb() scsi.CDB {
	cdb := scsi.CDB{byte(scsi.OpExtendedCopy), byte(scsi.ActionExtendedCopyLID1)}
	binary.BigEndian.PutUint32(cdb[cdbLengthAt:], uint32(len(o.prefix)+segmentLength))
	return cdb
}
