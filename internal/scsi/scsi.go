// Package scsi holds the SCSI vocabulary that target and initiator share:
// operation codes, CDBs, status, sense data and LUN addresses, as SAM-5, SPC-4
// and SBC-3 define them.
package scsi

import "fmt"

// Status is how a command ended.
type Status byte

// The status codes of SAM-5.
const (
	StatusGood                Status = 0x00
	StatusCheckCondition      Status = 0x02
	StatusConditionMet        Status = 0x04
	StatusBusy                Status = 0x08
	StatusReservationConflict Status = 0x18
	StatusTaskSetFull         Status = 0x28
	StatusACAActive           Status = 0x30
	StatusTaskAborted         Status = 0x40
)

func (s Status) String() string {
	switch s {
	case StatusGood:
		return "GOOD"
	case StatusCheckCondition:
		return "CHECK CONDITION"
	case StatusConditionMet:
		return "CONDITION MET"
	case StatusBusy:
		return "BUSY"
	case StatusReservationConflict:
		return "RESERVATION CONFLICT"
	case StatusTaskSetFull:
		return "TASK SET FULL"
	case StatusACAActive:
		return "ACA ACTIVE"
	case StatusTaskAborted:
		return "TASK ABORTED"
	}
	return fmt.Sprintf("status %#02x", byte(s))
}

// Direction is the way that a command's data travels, seen from the initiator.
type Direction byte

// The directions. No command here is bidirectional.
const (
	NoData Direction = iota
	DataIn
	DataOut
)

// TaskAttribute orders a command against the others of its task set.
type TaskAttribute byte

// The task attributes, numbered as iSCSI numbers them.
const (
	TaskUntagged TaskAttribute = iota
	TaskSimple
	TaskOrdered
	TaskHeadOfQueue
	TaskACA
)

// MaxLUN is the highest number that flat space addressing can carry.
const MaxLUN = 1<<14 - 1

const (
	lunShift       = 48 // only the first of the four levels is used
	flatAddressing = 1 << 14
)

// EncodeLUN returns the eight-byte address that SAM-5 gives LUN n, which is at most
// MaxLUN: in peripheral form below 256, and in flat space form from there on.
func EncodeLUN(n uint16) uint64 {
	if n > 0xff {
		n |= flatAddressing
	}
	return uint64(n) << lunShift
}

// PlainLUN returns the address that Linux, LIO and libiscsi give LUN n: the number
// itself in the first two bytes. It differs from EncodeLUN above 255. Send it only to
// a target that lists it, because others may read just its low byte.
func PlainLUN(n uint16) uint64 { return uint64(n) << lunShift }

// DecodeLUN returns the number that an address of EncodeLUN or PlainLUN stands for.
func DecodeLUN(address uint64) (uint16, bool) {
	level := uint16(address >> lunShift)
	if address<<16 != 0 || level > flatAddressing|MaxLUN {
		return 0, false
	}
	return level & MaxLUN, true
}
