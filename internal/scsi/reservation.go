package scsi

import (
	"encoding/binary"
	"fmt"
)

// ReservationType says whom a persistent reservation keeps out, and from what.
// Zero stands for no reservation.
type ReservationType byte

// The persistent reservation types.
const (
	WriteExclusive                 ReservationType = 1
	ExclusiveAccess                ReservationType = 3
	WriteExclusiveRegistrantsOnly  ReservationType = 5
	ExclusiveAccessRegistrantsOnly ReservationType = 6
	WriteExclusiveAllRegistrants   ReservationType = 7
	ExclusiveAccessAllRegistrants  ReservationType = 8
)

// Valid reports whether t is one of the six types.
func (t ReservationType) Valid() bool {
	return t == WriteExclusive || t == ExclusiveAccess || t.AdmitsRegistrants()
}

// AdmitsRegistrants reports whether every registered initiator has access.
func (t ReservationType) AdmitsRegistrants() bool {
	return t >= WriteExclusiveRegistrantsOnly && t <= ExclusiveAccessAllRegistrants
}

// HeldByAll reports whether every registered initiator is a holder.
func (t ReservationType) HeldByAll() bool {
	return t == WriteExclusiveAllRegistrants || t == ExclusiveAccessAllRegistrants
}

// AllowsReads reports whether initiators that are kept out may still read.
func (t ReservationType) AllowsReads() bool {
	return t == WriteExclusive || t == WriteExclusiveRegistrantsOnly || t == WriteExclusiveAllRegistrants
}

func (t ReservationType) String() string {
	switch t {
	case WriteExclusive:
		return "write-exclusive"
	case ExclusiveAccess:
		return "exclusive-access"
	case WriteExclusiveRegistrantsOnly:
		return "write-exclusive-registrants-only"
	case ExclusiveAccessRegistrantsOnly:
		return "exclusive-access-registrants-only"
	case WriteExclusiveAllRegistrants:
		return "write-exclusive-all-registrants"
	case ExclusiveAccessAllRegistrants:
		return "exclusive-access-all-registrants"
	}
	return fmt.Sprintf("reservation type %d", byte(t))
}

// ReserveOutLength is the length of the basic parameter list of PERSISTENT
// RESERVE OUT.
const ReserveOutLength = 24

// AppendReserveOut appends the basic parameter list of PERSISTENT RESERVE OUT.
// With persist, a registration asks that the reservations outlive a power loss.
func AppendReserveOut(b []byte, key, actionKey uint64, persist bool) []byte {
	b = binary.BigEndian.AppendUint64(b, key)
	b = binary.BigEndian.AppendUint64(b, actionKey)
	return append(b, 0, 0, 0, 0, flag(persist, 0x01), 0, 0, 0)
}
