package scsi

import (
	"encoding/binary"
	"fmt"
	"math"
)

// SenseKey is the broad class of a failure.
type SenseKey byte

// The sense keys.
const (
	KeyNoSense        SenseKey = 0x0
	KeyRecoveredError SenseKey = 0x1
	KeyNotReady       SenseKey = 0x2
	KeyMediumError    SenseKey = 0x3
	KeyHardwareError  SenseKey = 0x4
	KeyIllegalRequest SenseKey = 0x5
	KeyUnitAttention  SenseKey = 0x6
	KeyDataProtect    SenseKey = 0x7
	KeyCopyAborted    SenseKey = 0xa
	KeyAbortedCommand SenseKey = 0xb
	KeyMiscompare     SenseKey = 0xe
)

var keyNames = map[SenseKey]string{
	KeyNoSense:        "NO SENSE",
	KeyRecoveredError: "RECOVERED ERROR",
	KeyNotReady:       "NOT READY",
	KeyMediumError:    "MEDIUM ERROR",
	KeyHardwareError:  "HARDWARE ERROR",
	KeyIllegalRequest: "ILLEGAL REQUEST",
	KeyUnitAttention:  "UNIT ATTENTION",
	KeyDataProtect:    "DATA PROTECT",
	KeyCopyAborted:    "COPY ABORTED",
	KeyAbortedCommand: "ABORTED COMMAND",
	KeyMiscompare:     "MISCOMPARE",
}

func (k SenseKey) String() string {
	if name, ok := keyNames[k]; ok {
		return name
	}
	return fmt.Sprintf("sense key %#x", byte(k))
}

// Sense says why a command ended in CHECK CONDITION.
type Sense struct {
	// Information is a block address, or the offset of a miscompare. It counts
	// only with HasInformation.
	Information uint64
	// CommandSpecific is, for EXTENDED COPY, the segment that failed.
	CommandSpecific uint32
	Code            Code
	Field           FieldPointer
	Key             SenseKey
	HasInformation  bool
}

// FieldPointer is the sense-key specific data, which for ILLEGAL REQUEST points
// at the field in error. The zero value points nowhere.
type FieldPointer [3]byte

const (
	fieldValid = 0x80
	fieldInCDB = 0x40
	bitValid   = 0x08
)

// CDBField points at the field of a CDB whose highest bit is given.
func CDBField(index, bit int) FieldPointer {
	return FieldPointer{fieldValid | fieldInCDB | bitValid | byte(bit), 0, byte(index)}
}

// ParameterField points at a byte of the parameter list.
func ParameterField(index int) FieldPointer {
	return FieldPointer{fieldValid, byte(index >> 8), byte(index)}
}

// Index returns the byte that is pointed at.
func (f FieldPointer) Index() int { return int(binary.BigEndian.Uint16(f[1:])) }

// SenseFormat is one of the two layouts of sense data, by its response code.
type SenseFormat byte

// The sense formats, for current errors.
const (
	FixedSense      SenseFormat = 0x70
	DescriptorSense SenseFormat = 0x72
)

const (
	senseHeaderLength = 8
	fixedSenseLength  = 18
	informationValid  = 0x80

	informationDescriptor     = 0x00
	commandSpecificDescriptor = 0x01
	keySpecificDescriptor     = 0x02
)

// Append appends s in the given format: 18 bytes if fixed, else at most 40.
func (s Sense) Append(b []byte, format SenseFormat) []byte {
	if format == DescriptorSense {
		return s.appendDescriptors(b)
	}
	var f [fixedSenseLength]byte
	f[0], f[2], f[7] = byte(FixedSense), byte(s.Key), fixedSenseLength-senseHeaderLength
	if s.HasInformation && s.Information <= math.MaxUint32 {
		f[0] |= informationValid
		binary.BigEndian.PutUint32(f[3:], uint32(s.Information))
	}
	binary.BigEndian.PutUint32(f[8:], s.CommandSpecific)
	binary.BigEndian.PutUint16(f[12:], uint16(s.Code))
	copy(f[15:], s.Field[:])
	return append(b, f[:]...)
}

func (s Sense) appendDescriptors(b []byte) []byte {
	start := len(b)
	b = append(b, byte(DescriptorSense), byte(s.Key), byte(s.Code>>8), byte(s.Code), 0, 0, 0, 0)
	if s.HasInformation {
		b = append(b, informationDescriptor, 10, informationValid, 0)
		b = binary.BigEndian.AppendUint64(b, s.Information)
	}
	if s.CommandSpecific != 0 {
		b = append(b, commandSpecificDescriptor, 10, 0, 0)
		b = binary.BigEndian.AppendUint64(b, uint64(s.CommandSpecific))
	}
	if s.Field != (FieldPointer{}) {
		b = append(b, keySpecificDescriptor, 6, 0, 0, s.Field[0], s.Field[1], s.Field[2], 0)
	}
	b[start+7] = byte(len(b) - start - senseHeaderLength)
	return b
}

// ParseSense reads sense data of either format, current or deferred. Fields
// that a truncated b leaves out are zero; it fails if there is no sense key.
func ParseSense(b []byte) (Sense, bool) {
	if len(b) >= senseHeaderLength {
		b = b[:min(len(b), senseHeaderLength+int(b[7]))]
	}
	const formatMask = 0x7e // leaves out VALID, and the bit that means deferred
	switch {
	case len(b) >= 3 && SenseFormat(b[0]&formatMask) == FixedSense:
		return parseFixed(b), true
	case len(b) >= 4 && SenseFormat(b[0]&formatMask) == DescriptorSense:
		return parseDescriptors(b), true
	}
	return Sense{}, false
}

func parseFixed(b []byte) Sense {
	var f [fixedSenseLength]byte
	copy(f[:], b)
	s := Sense{
		Key:             SenseKey(f[2] & 0x0f),
		CommandSpecific: binary.BigEndian.Uint32(f[8:]),
		Code:            Code(binary.BigEndian.Uint16(f[12:])),
		Field:           FieldPointer(f[15:]),
	}
	if f[0]&informationValid != 0 {
		s.Information, s.HasInformation = uint64(binary.BigEndian.Uint32(f[3:])), true
	}
	return s
}

func parseDescriptors(b []byte) Sense {
	s := Sense{Key: SenseKey(b[1] & 0x0f), Code: Code(binary.BigEndian.Uint16(b[2:]))}
	b = b[min(len(b), senseHeaderLength):]
	for ; len(b) >= 2 && len(b) >= 2+int(b[1]); b = b[2+int(b[1]):] {
		switch kind, length := b[0], b[1]; {
		case kind == informationDescriptor && length >= 10 && b[2]&informationValid != 0:
			s.Information, s.HasInformation = binary.BigEndian.Uint64(b[4:]), true
		case kind == commandSpecificDescriptor && length >= 10:
			s.CommandSpecific = binary.BigEndian.Uint32(b[8:])
		case kind == keySpecificDescriptor && length >= 6:
			s.Field = FieldPointer(b[4:])
		}
	}
	return s
}

func (s Sense) String() string { return s.Key.String() + ": " + s.Code.String() }
