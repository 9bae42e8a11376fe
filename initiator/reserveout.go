package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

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

// Reservations works a disk's persistent reservations, from any goroutine. A registration belongs to
// the initiator name and ISID, so one that must outlive the process needs [Options.ISID].
type Reservations struct{ queue *Queue }

// Reservations returns the disk's reservations. Their calls need the owner to be polling, so it cannot
// be the caller.
func (q *Queue) Reservations() Reservations { return Reservations{q} }

// registration is what all of a queue's sessions should have.
type registration struct {
	key     uint64
	persist bool
}

// Register gives every session the key, whatever it had; zero unregisters. A path that is down follows
// when it returns, unless the key has been removed meanwhile. With persist the disk keeps its
// reservations through a loss of power.
func (r Reservations) Register(ctx context.Context, key uint64, persist bool) error {
	wish := &registration{key, persist}
	sessions, err := r.queue.liveSessions(ctx)
	if err != nil {
		return err
	}
	if err := sessions[0].register(ctx, wish); err != nil {
		return err
	}
	r.queue.registration.Store(wish)
	for _, s := range sessions[1:] {
		failure := s.register(ctx, wish)
		if pathFault(failure) == nil && !errors.Is(failure, ErrInterrupted) {
			err = cmp.Or(err, failure)
		}
	}
	// A path may have come up since the sessions were listed.
	r.queue.post(func() {
		for _, p := range r.queue.paths {
			if p.session != nil && p.registered.Load() != wish {
				p.session.doubt()
			}
		}
	})
	return err
}

func (s *session) register(ctx context.Context, wish *registration) error {
	_, err := s.run(ctx, scsi.PersistentReserveOut(scsi.ActionRegisterAndIgnore, 0), scsi.AppendReserveOut(nil, 0, wish.key, wish.persist), 0)
	if err == nil {
		s.path.registered.Store(wish)
	}
	return err
}

// catchUp makes a registration that the path has missed. A key that the disk no longer has was
// preempted or cleared, and registering it again would undo that fence.
func (s *session) catchUp(ctx context.Context) error {
	wish := s.path.queue.registration.Load()
	if wish == nil || wish == s.path.registered.Load() {
		return nil
	}
	_, keys, err := s.readKeys(ctx)
	if err != nil || wish.key != 0 && !slices.Contains(keys, wish.key) {
		return err
	}
	return s.register(ctx, wish)
}

// Reserve takes the reservation with a registered key.
func (r Reservations) Reserve(ctx context.Context, key uint64, t ReservationType) error {
	if len(r.queue.paths) > 1 && t.Valid() && !t.AdmitsRegistrants() {
		return fmt.Errorf("%v would keep this initiator's other sessions out; use %v-registrants-only", t, t)
	}
	sessions, err := r.queue.liveSessions(ctx)
	if err != nil {
		return err
	}
	// If it is held already, only the holder's session is not refused.
	for _, s := range sessions {
		failure := s.reserveOut(ctx, scsi.ActionReserve, t, key, 0)
		if err = cmp.Or(err, failure); failure == nil {
			return nil
		} else if !errors.Is(failure, ErrReservationConflict) {
			break
		}
	}
	return err
}

// Release gives the reservation up, through whichever session holds it.
func (r Reservations) Release(ctx context.Context, key uint64, t ReservationType) error {
	sessions, err := r.queue.liveSessions(ctx)
	for i, s := range sessions {
		if failure := s.reserveOut(ctx, scsi.ActionRelease, t, key, 0); i == 0 || pathFault(failure) == nil {
			err = cmp.Or(err, failure)
		}
	}
	if err != nil || len(r.queue.paths) == len(sessions) {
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
	sessions, err := r.queue.liveSessions(ctx)
	if err != nil {
		return err
	}
	return sessions[0].reserveOut(ctx, action, t, key, actionKey)
}

func (s *session) reserveOut(ctx context.Context, action scsi.ServiceAction, t ReservationType, key, actionKey uint64) error {
	_, err := s.run(ctx, scsi.PersistentReserveOut(action, t), scsi.AppendReserveOut(nil, key, actionKey, false), 0)
	return err
}
