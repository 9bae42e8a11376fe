package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
)

// ReservationType says whom a persistent reservation keeps out, and from what.
type ReservationType = scsi.ReservationType

// The reservation types. The first two admit one session only, so they do not suit several paths.
const (
	WriteExclusive                 = scsi.WriteExclusive
	ExclusiveAccess                = scsi.ExclusiveAccess
	WriteExclusiveRegistrantsOnly  = scsi.WriteExclusiveRegistrantsOnly
	ExclusiveAccessRegistrantsOnly = scsi.ExclusiveAccessRegistrantsOnly
	WriteExclusiveAllRegistrants   = scsi.WriteExclusiveAllRegistrants
	ExclusiveAccessAllRegistrants  = scsi.ExclusiveAccessAllRegistrants
)

// Reservations reads and changes a disk's persistent reservations, from any goroutine. A registration belongs to
// the initiator name and ISID, so one that must outlive the process needs [Options.ISID].
type Reservations struct{ registrar *registrar }

// registrar is a queue's state for persistent reservations. Any goroutine may use it.
type registrar struct {
	mailbox   *mailbox
	pathCount int
	// wanted is the latest registration, or nil. A path that has missed it makes it after its next inspection.
	wanted atomic.Pointer[registration]
}

// registration is what all of a queue's sessions should have.
type registration struct {
	key     uint64
	persist bool
}

// Register registers the key for every session, in place of any earlier key. A key of zero unregisters. A path
// that is down is registered when it returns, unless the key has been removed meanwhile. With persist the disk
// keeps its reservations through a loss of power (APTPL).
func (r Reservations) Register(ctx context.Context, key uint64, persist bool) error {
	wanted := &registration{key, persist}
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err != nil {
		return err
	}
	if err := sessions[0].register(ctx, wanted); err != nil {
		return err
	}
	r.registrar.wanted.Store(wanted)
	for _, s := range sessions[1:] {
		failure := s.register(ctx, wanted)
		if pathFault(failure) == nil && !errors.Is(failure, ErrInterrupted) {
			err = cmp.Or(err, failure)
		}
	}
	// A path may have come up since the sessions were listed.
	r.registrar.mailbox.post(func(o *owner) {
		for _, p := range o.paths.all {
			if p.session != nil && p.registered.Load() != wanted {
				p.session.requestInspection()
			}
		}
	})
	return err
}

func (s *session) register(ctx context.Context, wanted *registration) error {
	_, err := s.run(ctx, scsi.PersistentReserveOut(scsi.ActionRegisterAndIgnore, 0), scsi.AppendReserveOut(nil, 0, wanted.key, wanted.persist), 0)
	if err == nil {
		s.path.registered.Store(wanted)
	}
	return err
}

// registerIfMissed makes a registration that the path has missed while it was down. It does not if the disk no
// longer has the key: another host has then preempted or cleared it, and registering again would undo that.
func (s *session) registerIfMissed(ctx context.Context) error {
	wanted := s.path.shared.registrar.wanted.Load()
	if wanted == nil || wanted == s.path.registered.Load() {
		return nil
	}
	_, keys, err := s.readKeys(ctx)
	if err != nil || wanted.key != 0 && !slices.Contains(keys, wanted.key) {
		return err
	}
	return s.register(ctx, wanted)
}

// Reserve takes the reservation with a registered key.
func (r Reservations) Reserve(ctx context.Context, key uint64, t ReservationType) error {
	if r.registrar.pathCount > 1 && t.Valid() && !t.AdmitsRegistrants() {
		return fmt.Errorf("%v would keep this initiator's other sessions out; use %v-registrants-only", t, t)
	}
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err != nil {
		return err
	}
	// If we hold the reservation already, the target refuses every session but the holder, so try each.
	for _, s := range sessions {
		failure := s.reserveOut(ctx, scsi.ActionReserve, t, key, 0)
		if failure == nil {
			return nil
		}
		err = cmp.Or(err, failure)
		if !errors.Is(failure, ErrReservationConflict) {
			break
		}
	}
	return err
}

// Release gives the reservation up, through whichever session holds it.
func (r Reservations) Release(ctx context.Context, key uint64, t ReservationType) error {
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	for i, s := range sessions {
		failure := s.reserveOut(ctx, scsi.ActionRelease, t, key, 0)
		if i == 0 || pathFault(failure) == nil {
			err = cmp.Or(err, failure)
		}
	}
	if err != nil || r.registrar.pathCount == len(sessions) {
		return err
	}
	held, err := sessions[0].readReservation(ctx)
	if err == nil && held.Type != 0 && held.Key == key {
		return errors.New("the reservation is still held, by a path that is down; wait for it, or preempt the key")
	}
	return err
}

// Clear removes the reservation and every registration.
func (r Reservations) Clear(ctx context.Context, key uint64) error {
	return r.out(ctx, scsi.ActionClear, 0, key, 0)
}

// Preempt removes the victim's registrations and, if it holds the reservation, takes that as type t.
func (r Reservations) Preempt(ctx context.Context, key, victim uint64, t ReservationType) error {
	return r.out(ctx, scsi.ActionPreempt, t, key, victim)
}

// PreemptAndAbort is Preempt that also ends the victim's commands.
func (r Reservations) PreemptAndAbort(ctx context.Context, key, victim uint64, t ReservationType) error {
	return r.out(ctx, scsi.ActionPreemptAndAbort, t, key, victim)
}

func (r Reservations) out(ctx context.Context, action scsi.ServiceAction, t ReservationType, key, actionKey uint64) error {
	sessions, err := r.registrar.mailbox.liveSessions(ctx)
	if err != nil {
		return err
	}
	return sessions[0].reserveOut(ctx, action, t, key, actionKey)
}

func (s *session) reserveOut(ctx context.Context, action scsi.ServiceAction, t ReservationType, key, actionKey uint64) error {
	_, err := s.run(ctx, scsi.PersistentReserveOut(action, t), scsi.AppendReserveOut(nil, key, actionKey, false), 0)
	return err
}
