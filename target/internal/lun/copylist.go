package lun

import (
	"slices"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// The parameter list of EXTENDED COPY(LID1): a header, the disks, the segments.
const (
	copyHeaderLength = 16

	targetByDesignator = 0xe4
	targetLength       = 32
	maxCopyTargets     = 8

	segmentBlockToBlock = 0x02
	segmentLength       = 28
	maxCopySegments     = 64
	maxSegmentBytes     = 32 << 20

	maxDescriptorBytes = maxCopyTargets*targetLength + maxCopySegments*segmentLength
)

// copyList is a parameter list that has been checked in full.
type copyList struct {
	id       byte
	tracked  bool // RECEIVE COPY RESULTS can ask about it
	segments []segment
}

type segment struct {
	from, to            *itlNexus
	source, destination volume.Range
}

func copyAborted(code scsi.Code, segment int) error {
	return checkCondition{Key: scsi.KeyCopyAborted, Code: code, CommandSpecific: uint32(segment)}
}

func parseCopyList(list []byte, itls []*itlNexus) (copyList, error) {
	const reservedUsage, noListID = 1, 3
	if len(list) < copyHeaderLength {
		return copyList{}, illegal(scsi.CodeParameterListLength)
	}
	id, usage := list[0], list[1]>>3&3
	targetBytes, segmentBytes := int64(be.Uint16(list[2:])), int64(be.Uint32(list[8:]))
	switch total := targetBytes + segmentBytes; {
	case total > maxDescriptorBytes || copyHeaderLength+total > int64(len(list)):
		return copyList{}, illegal(scsi.CodeParameterListLength)
	case usage == reservedUsage:
		return copyList{}, badParameter(1)
	case usage == noListID && id != 0:
		return copyList{}, badParameter(0)
	case be.Uint32(list[12:]) != 0:
		return copyList{}, illegal(scsi.CodeInlineDataExceeded)
	}
	segmentsAt := copyHeaderLength + int(targetBytes)
	targets, err := parseCopyTargets(list[:segmentsAt], itls)
	if err != nil {
		return copyList{}, err
	}
	segments, err := parseSegments(list[:segmentsAt+int(segmentBytes)], segmentsAt, targets)
	return copyList{id, usage != noListID, segments}, err
}

// parseCopyTargets returns an I_T_L nexus for each descriptor, or nil if the session does not have that disk. So
// an initiator cannot tell another's disk from one that does not exist.
func parseCopyTargets(list []byte, itls []*itlNexus) (targets []*itlNexus, err error) {
	const nullDevice, deviceTypeMask = 0x20, 0x1f // LU ID TYPE means nothing in this descriptor
	for at := copyHeaderLength; at < len(list); at += targetLength {
		b := list[at:]
		switch {
		case b[0] != targetByDesignator:
			return nil, illegal(scsi.CodeUnsupportedTargetDescriptor)
		case len(b) < targetLength:
			return nil, illegal(scsi.CodeParameterListLength)
		case len(targets) == maxCopyTargets:
			return nil, illegal(scsi.CodeTooManyTargetDescriptors)
		case b[1]&nullDevice != 0:
			targets = append(targets, nil)
			continue
		case b[1]&deviceTypeMask != directAccessDevice:
			return nil, badParameter(at + 1)
		case b[7] > 20:
			return nil, badParameter(at + 7)
		}
		itl := findByDesignator(itls, designator{b[4] & 0x0f, b[5] & 0x3f, string(b[8 : 8+b[7]])})
		if size := int(be.Uint32(b[28:]) & 0xffffff); itl != nil && size != 0 && size != itl.disk.blockSize() {
			return nil, badParameter(at + 29)
		}
		targets = append(targets, itl)
	}
	return targets, nil
}

func findByDesignator(itls []*itlNexus, name designator) *itlNexus {
	for _, itl := range itls {
		if slices.Contains(itl.disk.designators(), name) {
			return itl
		}
	}
	return nil
}

func parseSegments(list []byte, at int, targets []*itlNexus) (segments []segment, err error) {
	for ; at < len(list); at += segmentLength {
		switch b := list[at:]; {
		case b[0] != segmentBlockToBlock:
			return nil, illegal(scsi.CodeUnsupportedSegmentDescriptor)
		case len(b) < segmentLength:
			return nil, illegal(scsi.CodeParameterListLength)
		case len(segments) == maxCopySegments:
			return nil, illegal(scsi.CodeTooManySegmentDescriptors)
		case be.Uint16(b[2:]) != segmentLength-4:
			return nil, badParameter(at + 2)
		}
		s, err := parseSegment(list, at, len(segments), targets)
		if err != nil {
			return nil, err
		}
		segments = append(segments, s)
	}
	return segments, nil
}

func parseSegment(list []byte, at, number int, targets []*itlNexus) (s segment, err error) {
	const countsDestination = 0x02
	b := list[at:]
	from, to := int(be.Uint16(b[4:])), int(be.Uint16(b[6:]))
	if from >= len(targets) || to >= len(targets) {
		return s, copyAborted(scsi.CodeUnreachableCopyTarget, number)
	}
	s.from, s.to = targets[from], targets[to]
	if s.from == nil || s.to == nil {
		return s, copyAborted(scsi.CodeCopyTargetNotReachable, number)
	}
	source, destination := s.from.disk, s.to.disk
	length := uint64(be.Uint16(b[10:])) << source.blockShift
	if b[1]&countsDestination != 0 {
		length = uint64(be.Uint16(b[10:])) << destination.blockShift
	}
	switch {
	case length > maxSegmentBytes:
		return s, badParameter(at + 10)
	case length%uint64(max(source.blockSize(), destination.blockSize())) != 0:
		return s, copyAborted(scsi.CodeInexactSegment, number)
	}
	if s.source, err = source.byteRange(be.Uint64(b[12:]), length>>source.blockShift); err == nil {
		s.destination, err = destination.byteRange(be.Uint64(b[20:]), length>>destination.blockShift)
	}
	if err != nil {
		return s, copyAborted(scsi.CodeNone, number)
	}
	return s, nil
}
