package lun

import (
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

// reserveOutRequest is a PERSISTENT RESERVE OUT. It works on a copy of the reservations, so that either all of
// it takes effect or none.
type reserveOutRequest struct {
	reservations
	list           []byte
	action         scsi.ServiceAction
	scopeAndType   byte
	from           nexusID
	key, actionKey uint64
	canPersist     bool
	ports          uint16 // how many the disk has
	effects        effects
}

// Offsets and flags of the parameter list.
const (
	actionKeyOffset = 8
	flagsOffset     = 20

	flagPersist        = 0x01
	flagAllTargetPorts = 0x04
	flagSpecifyPorts   = 0x08
)

func persistentReserveOut(c *Command, apply func(*reserveOutRequest) error) error {
	d := c.disk()
	r, err := newReserveOutRequest(c)
	if err != nil {
		return err
	}
	if d.shared() {
		return r.changeShared(c, apply)
	}
	return c.change(func() error {
		old := d.reservations.Load()
		if err := r.computeState(d, old, apply); err != nil {
			return err
		}
		if old.Persist || r.Persist {
			if err := r.save(d.reservationFile); err != nil {
				return err
			}
		}
		// Unlike Command.commit, this goes ahead after an abort, because the new state may be on disk already.
		state := r.reservations
		d.mu.Lock()
		defer d.mu.Unlock()
		d.reservations.Store(&state)
		d.notify(r.effects, c)
		d.updateRestrictions()
		return nil
	})
}

// computeState applies the request to a copy of old, and leaves the result in r.
func (r *reserveOutRequest) computeState(d *Disk, old *reservations, apply func(*reserveOutRequest) error) error {
	if err := d.checkNoReserve6(); err != nil {
		return err
	}
	r.reservations, r.effects = *old, nil
	r.Registrations = slices.Clone(old.Registrations)
	if !r.authorized() {
		return errConflict
	}
	if r.action != scsi.ActionReserve && r.action != scsi.ActionRelease {
		r.generation++
	}
	return apply(r)
}

func newReserveOutRequest(c *Command) (*reserveOutRequest, error) {
	list, action := c.parameters(), c.CDB.ServiceAction()
	basic := action != scsi.ActionRegisterAndMove
	switch {
	case len(list) < scsi.ReserveOutLength:
		return nil, illegal(scsi.CodeParameterListLength)
	case basic && list[flagsOffset]&flagSpecifyPorts != 0:
		return nil, badParameter(flagsOffset)
	case basic && len(list) != scsi.ReserveOutLength:
		return nil, illegal(scsi.CodeParameterListLength)
	}
	return &reserveOutRequest{
		list: list, action: action, scopeAndType: c.CDB[2], from: c.nexus.id,
		key: be.Uint64(list), actionKey: be.Uint64(list[actionKeyOffset:]),
		canPersist: c.disk().canPersist(), ports: c.disk().alua.Load().count,
	}, nil
}

func (r *reserveOutRequest) authorized() bool {
	registered := r.keyOf(r.from)
	switch r.action {
	case scsi.ActionRegisterAndIgnore:
		return true
	case scsi.ActionRegister:
		return r.key == registered
	}
	return r.key == registered && registered != 0
}

// notifyRegistrants leaves a unit attention for everyone who is registered, but the sender.
func (r *reserveOutRequest) notifyRegistrants(notice attention) {
	for _, entry := range r.Registrations {
		if entry.Port != r.from {
			r.effects = append(r.effects, effect{Port: entry.Port, Notice: notice})
		}
	}
}

// requestedType returns the type in the CDB, whose scope must be the whole disk.
func (r *reserveOutRequest) requestedType() (scsi.ReservationType, error) {
	t := scsi.ReservationType(r.scopeAndType)
	switch {
	case t>>4 != 0:
		return 0, badCDB(2, 7)
	case !t.Valid():
		return 0, badCDB(2, 3)
	}
	return t, nil
}

func (r *reserveOutRequest) takeReservation(t scsi.ReservationType) {
	r.Type, r.Holder = t, r.from
	if t.HeldByAll() {
		r.Holder = nexusID{}
	}
}

func (r *reserveOutRequest) endReservation() {
	if r.Type.AdmitsRegistrants() {
		r.notifyRegistrants(attentionReservationsReleased)
	}
	r.Type, r.Holder = 0, nexusID{}
}

func (r *reserveOutRequest) setPersist(offset int) error {
	r.Persist = r.list[offset]&flagPersist != 0
	if r.Persist && !r.canPersist {
		return badParameter(offset)
	}
	return nil
}

// addRegistration registers a port with the service action key, or changes its key.
func (r *reserveOutRequest) addRegistration(p nexusID, allTargetPorts bool) error {
	switch i := r.index(p); {
	case i >= 0:
		r.Registrations[i].Key = r.actionKey
	case len(r.Registrations) >= maxRegistrations:
		return illegal(scsi.CodeInsufficientRegistrationResources)
	default:
		r.Registrations = append(r.Registrations, registration{p, r.actionKey, allTargetPorts})
	}
	return nil
}

// remove ends the registrations that match, and the reservation with its last
// holder. It returns the ports that it removed.
func (r *reserveOutRequest) remove(match func(registration) bool) (removed []nexusID) {
	r.Registrations = slices.DeleteFunc(r.Registrations, func(entry registration) bool {
		if !match(entry) {
			return false
		}
		removed = append(removed, entry.Port)
		return true
	})
	if len(r.Registrations) == 0 || slices.Contains(removed, r.Holder) {
		r.endReservation()
	}
	return removed
}

func (r *reserveOutRequest) unregister() {
	r.remove(func(entry registration) bool { return entry.Port == r.from })
}

func (r *reserveOutRequest) register() error {
	if r.actionKey == 0 && r.index(r.from) < 0 {
		return nil
	}
	if err := r.setPersist(flagsOffset); err != nil {
		return err
	}
	if r.actionKey == 0 {
		r.unregister()
		return nil
	}
	return r.addRegistration(r.from, r.list[flagsOffset]&flagAllTargetPorts != 0)
}

func (r *reserveOutRequest) reserve() error {
	t, err := r.requestedType()
	if err != nil {
		return err
	}
	if r.Type != 0 && (r.Type != t || !r.heldBy(r.from)) {
		return errConflict
	}
	r.takeReservation(t)
	return nil
}

func (r *reserveOutRequest) release() error {
	if !r.heldBy(r.from) {
		return nil
	}
	if r.scopeAndType != byte(r.Type) {
		return illegal(scsi.CodeInvalidRelease)
	}
	r.endReservation()
	return nil
}

func (r *reserveOutRequest) clear() error {
	r.notifyRegistrants(attentionReservationsPreempted)
	r.Registrations, r.Type, r.Holder = nil, 0, nexusID{}
	return nil
}

// preempt removes the registrations that have the service action key. If the key
// is the holder's, the sender takes the reservation; a key of zero stands for
// the holders of a reservation that all registrants hold.
func (r *reserveOutRequest) preempt() error {
	if r.actionKey == 0 && !r.Type.HeldByAll() {
		return badParameter(actionKeyOffset)
	}
	takesOver := r.Type != 0 && r.actionKey == r.keyOf(r.Holder)
	if takesOver {
		t, err := r.requestedType()
		if err != nil {
			return err
		}
		if t != r.Type {
			r.notifyRegistrants(attentionReservationsReleased)
		}
		r.takeReservation(t)
	}
	removed := r.remove(func(entry registration) bool {
		return (entry.Key == r.actionKey || r.actionKey == 0) && (!takesOver || entry.Port != r.from)
	})
	if !takesOver && len(removed) == 0 {
		return errConflict
	}
	for _, p := range removed {
		r.effects = slices.DeleteFunc(r.effects, func(e effect) bool { return e.Port == p })
		r.effects = append(r.effects, effect{p, attentionRegistrationsPreempted, r.action == scsi.ActionPreemptAndAbort})
	}
	return nil
}

// move is REGISTER AND MOVE, whose parameter list has a layout of its own.
func (r *reserveOutRequest) move() error {
	const moveFlagsOffset, portOffset, idLengthOffset, idOffset = 17, 18, 20, 24
	const flagUnregister = 0x02
	to, valid := parseTransportID(r.list[idOffset:], r.from.Target)
	relativePort := be.Uint16(r.list[portOffset:])
	switch {
	case r.Type.HeldByAll() || !r.heldBy(r.from):
		return errConflict
	case r.actionKey == 0:
		return badParameter(actionKeyOffset)
	case relativePort == 0 || relativePort > r.ports:
		return badParameter(portOffset)
	case be.Uint32(r.list[idLengthOffset:]) != uint32(len(r.list)-idOffset):
		return badParameter(idLengthOffset)
	case !valid || to == r.from:
		return badParameter(idOffset)
	}
	if err := r.setPersist(moveFlagsOffset); err != nil {
		return err
	}
	r.Holder = to
	if err := r.addRegistration(to, false); err != nil {
		return err
	}
	if r.list[moveFlagsOffset]&flagUnregister != 0 {
		r.unregister()
	}
	return nil
}
