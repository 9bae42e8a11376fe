package lun

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/statefile"
)

const (
	maxRegistrations    = 512
	reservationsVersion = 1
)

// nexusID names an I_T nexus in a way that outlives its session. Every field is in lower case.
type nexusID struct {
	Initiator string `json:"initiator"`
	ISID      string `json:"isid"` // in hex
	Target    string `json:"target"`
}

type registration struct {
	Port           nexusID `json:"port"`
	Key            uint64  `json:"key,string"`
	AllTargetPorts bool    `json:"all_target_ports,omitzero"`
}

// reservations is a disk's persistent reservation state, and its stored form.
type reservations struct {
	Registrations []registration       `json:"registrations,omitempty"`
	Type          scsi.ReservationType `json:"type,omitzero"`
	Holder        nexusID              `json:"holder,omitzero"` // zero if all registrants hold it
	Persist       bool                 `json:"persist"`         // APTPL

	generation uint32
}

func loadReservations(path string) (*reservations, error) {
	r := new(reservations)
	if path == "" {
		return r, nil
	}
	if err := statefile.Load(path, reservationsVersion, r); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return r, nil
}

// save stores what should be there after a power loss.
func (r *reservations) save(path string) error {
	if !r.Persist {
		r = new(reservations)
	}
	return statefile.Save(path, reservationsVersion, r)
}

// Validate refuses a stored state that no commands could have led to.
func (r *reservations) Validate() error {
	for i, entry := range r.Registrations {
		if entry.Key == 0 || entry.Port.Initiator == "" || r.index(entry.Port) != i {
			return errors.New("a registration is incomplete or repeated")
		}
	}
	held := slices.ContainsFunc(r.Registrations, func(entry registration) bool { return r.heldBy(entry.Port) })
	if r.Type != 0 && (!r.Type.Valid() || !held) {
		return errors.New("the reservation has an unknown type or no holder")
	}
	return nil
}

func (r *reservations) index(p nexusID) int {
	return slices.IndexFunc(r.Registrations, func(entry registration) bool { return entry.Port == p })
}

// keyOf returns the key that p is registered with, or zero.
func (r *reservations) keyOf(p nexusID) uint64 {
	if i := r.index(p); i >= 0 {
		return r.Registrations[i].Key
	}
	return 0
}

func (r *reservations) heldBy(p nexusID) bool {
	if r.Type.HeldByAll() {
		return r.index(p) >= 0
	}
	return r.Type != 0 && r.Holder == p
}

// excludes reports whether there is a reservation that gives p no access.
func (r *reservations) excludes(p nexusID) bool {
	if r.Type.AdmitsRegistrants() {
		return r.index(p) < 0
	}
	return r.Type != 0 && r.Holder != p
}

// ReservationSummary is a disk's reservations, for people and their tools.
type ReservationSummary struct {
	Registrations []Registrant `json:"registrations,omitempty"`
	// Type is empty if nothing is reserved, and "reserve-6" for the old kind.
	Type string `json:"type,omitempty"`
	// Holder is an initiator's name. It is empty if all registrants hold.
	Holder string `json:"holder,omitempty"`
	// Persistent says that the registrations outlive a restart.
	Persistent bool `json:"persistent,omitempty"`
}

// Registrant is an initiator port and its reservation key, both numbers in hex.
type Registrant struct {
	Initiator string `json:"initiator"`
	ISID      string `json:"isid"`
	Key       string `json:"key"`
	Holds     bool   `json:"holds,omitempty"`
}

// Reservations describes the disk's reservations.
func (d *Disk) Reservations() ReservationSummary {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.reservations.Load()
	s := ReservationSummary{Persistent: r.Persist}
	for _, e := range r.Registrations {
		s.Registrations = append(s.Registrations, Registrant{e.Port.Initiator, e.Port.ISID, fmt.Sprintf("%#x", e.Key), r.heldBy(e.Port)})
	}
	switch {
	case d.reserve6Holder != nil:
		s.Type, s.Holder = "reserve-6", d.reserve6Holder.id.Initiator
	case r.Type != 0:
		s.Type, s.Holder = r.Type.String(), r.Holder.Initiator
	}
	return s
}

// reserve is RESERVE(6) and RESERVE(10).
func reserve(c *Command) error {
	return c.changeReserve6(func(d *Disk) { d.reserve6Holder = c.nexus })
}

// release is RELEASE(6) and RELEASE(10). From any but the holder it does nothing.
func release(c *Command) error {
	return c.changeReserve6(func(d *Disk) {
		if d.reserve6Holder == c.nexus {
			d.reserve6Holder = nil
		}
	})
}

// changeReserve6 runs RESERVE or RELEASE, which must not mix with persistent reservations. While anyone is
// registered they end in RESERVATION CONFLICT, except that they succeed and do nothing for a nexus that a
// persistent reservation gives access.
func (c *Command) changeReserve6(apply func(*Disk)) error {
	d := c.disk()
	return c.change(func() error {
		switch r := d.reservations.Load(); {
		case len(r.Registrations) == 0:
			return c.commit(func() { apply(d) })
		case r.Type == 0 || r.excludes(c.nexus.id):
			return errConflict
		}
		return nil
	})
}

// checkNoReserve6 makes the persistent reservation commands conflict while
// anyone, their sender included, holds RESERVE(6). It also refuses them on a disk
// that does not know its stored reservations.
func (d *Disk) checkNoReserve6() error {
	if d.anonymous {
		return restrictNoMedium.refusal()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.reserve6Holder != nil {
		return errConflict
	}
	return nil
}

func (d *Disk) canPersist() bool { return d.reservationFile != "" || d.shared() }
