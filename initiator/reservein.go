package initiator

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/goiser/goiser/internal/scsi"
)

// Reservation is a disk's persistent reservation. Its type is zero if there is none.
type Reservation struct {
	// Key is the holder's, and zero if all registrants hold it.
	Key  uint64          `json:"key"`
	Type ReservationType `json:"type"`
}

// ReservationStatus is who has registered with a disk, and who holds it.
type ReservationStatus struct {
	// Generation counts the changes to the registrations.
	Generation uint32 `json:"generation"`
	// Keys has one entry for each registered session.
	Keys        []uint64    `json:"keys"`
	Reservation Reservation `json:"reservation,omitzero"`
}

// Registrant is a registered session.
type Registrant struct {
	Key uint64 `json:"key"`
	// Initiator is name,i,0xISID, and empty if the session is not an iSCSI one.
	Initiator string `json:"initiator"`
	Holder    bool   `json:"holder"`
}

// ReservationCapabilities is what a disk's reservations can do.
type ReservationCapabilities struct {
	// CanPersist says that they can outlive a loss of power, and Persists that they now do.
	CanPersist bool `json:"can_persist"`
	Persists   bool `json:"persists"`
	// Types is empty if the disk does not tell.
	Types []ReservationType `json:"types"`
}

// Status reads the keys and the reservation.
func (r Reservations) Status(ctx context.Context) (status ReservationStatus, err error) {
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err == nil {
		status.Generation, status.Keys, err = sessions[0].readKeys(ctx)
	}
	if err == nil {
		status.Reservation, err = sessions[0].readReservation(ctx)
	}
	return status, err
}

// Registrants reads which initiator has registered each key. Not every target supports that.
func (r Reservations) Registrants(ctx context.Context) ([]Registrant, error) {
	const fixedSize, idHeaderSize, iscsiProtocol, holderBit = 24, 4, 0x5, 0x01
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err != nil {
		return nil, err
	}
	_, b, err := sessions[0].readList(ctx, scsi.ActionReadFullStatus)
	var registrants []Registrant
	for len(b) >= fixedSize {
		end := min(int64(len(b)), fixedSize+int64(binary.BigEndian.Uint32(b[20:])))
		registrant := Registrant{Key: binary.BigEndian.Uint64(b), Holder: b[12]&holderBit != 0}
		if id := b[fixedSize:end]; len(id) > idHeaderSize && id[0]&0x0f == iscsiProtocol {
			name, _, _ := bytes.Cut(id[idHeaderSize:], []byte{0})
			registrant.Initiator = label(name)
		}
		registrants, b = append(registrants, registrant), b[end:]
	}
	return registrants, err
}

// Capabilities reads what the disk's reservations can do.
func (r Reservations) Capabilities(ctx context.Context) (c ReservationCapabilities, err error) {
	const size, typesValid = 8, 0x80
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err != nil {
		return c, err
	}
	b, err := sessions[0].run(ctx, scsi.PersistentReserveIn(scsi.ActionReportCapabilities, size), nil, size)
	b = padded(b, size)
	c.CanPersist, c.Persists = b[2]&1 != 0, b[3]&1 != 0
	for t := WriteExclusive; t <= ExclusiveAccessAllRegistrants && b[3]&typesValid != 0; t++ {
		if t.Valid() && binary.LittleEndian.Uint16(b[4:])&(1<<t) != 0 {
			c.Types = append(c.Types, t)
		}
	}
	return c, err
}

func (s *session) readKeys(ctx context.Context) (generation uint32, keys []uint64, err error) {
	const keySize = 8
	generation, b, err := s.readList(ctx, scsi.ActionReadKeys)
	for ; len(b) >= keySize; b = b[keySize:] {
		keys = append(keys, binary.BigEndian.Uint64(b))
	}
	return generation, keys, err
}

func (s *session) readReservation(ctx context.Context) (Reservation, error) {
	const size = 16
	_, b, err := s.readList(ctx, scsi.ActionReadReservation)
	b = padded(b, size)
	return Reservation{Key: binary.BigEndian.Uint64(b), Type: ReservationType(b[13] & 0x0f)}, err
}

// readList returns an answer to PERSISTENT RESERVE IN without its header.
func (s *session) readList(ctx context.Context, action scsi.ServiceAction) (generation uint32, list []byte, err error) {
	const headerSize = 8
	size := min(scratchSize, s.capacity.Transfer)
	b, err := s.run(ctx, scsi.PersistentReserveIn(action, uint16(size)), nil, size)
	if err != nil {
		return 0, nil, err
	}
	b = padded(b, headerSize)
	length := int64(binary.BigEndian.Uint32(b[4:]))
	if length > int64(len(b)-headerSize) {
		return 0, nil, fmt.Errorf("the disk lists %d bytes of registrations, and %d could be read; remove some", length, len(b)-headerSize)
	}
	return binary.BigEndian.Uint32(b), b[headerSize:][:length], nil
}
