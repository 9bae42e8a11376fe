// Package reservation runs the subcommands of `iser-init reservation`. A [Request] is a plain value, so the
// command can run it itself or send it to the server of an attached disk.
package reservation

import (
	"context"
	"errors"
	"fmt"

	"github.com/goiser/goiser/initiator"
)

// Request is a subcommand with its flags. It and its report travel as JSON.
type Request struct {
	// Verb is status, register, unregister, reserve, release, preempt or clear.
	Verb    string `json:"verb"`
	Key     Key    `json:"key"`
	Victim  Key    `json:"victim"`
	Type    Type   `json:"type"`
	Persist bool   `json:"persist"`
	Abort   bool   `json:"abort"`
}

// Report is a disk's registrations and its reservation.
type Report struct {
	Generation uint32 `json:"generation"`
	// Type is missing if the disk is not reserved.
	Type          Type           `json:"type,omitzero"`
	Persists      bool           `json:"persists"`
	Registrations []Registration `json:"registrations"`
}

// Registration is a registered session.
type Registration struct {
	Key       Key    `json:"key"`
	Holder    bool   `json:"holder"`
	Initiator string `json:"initiator,omitempty"`
}

// Run carries the request out. Only status has a report.
func (r Request) Run(ctx context.Context, disk initiator.Reservations) (report *Report, err error) {
	key, kind := uint64(r.Key), initiator.ReservationType(r.Type)
	switch r.Verb {
	case "status":
		return readReservations(ctx, disk)
	case "register", "unregister":
		err = disk.Register(ctx, key, r.Persist)
	case "reserve":
		err = disk.Reserve(ctx, key, kind)
	case "release":
		err = release(ctx, disk, key)
	case "preempt":
		preempt := disk.Preempt
		if r.Abort {
			preempt = disk.PreemptAndAbort
		}
		err = preempt(ctx, key, uint64(r.Victim), kind)
	case "clear":
		err = disk.Clear(ctx, key)
	default:
		err = fmt.Errorf("unknown request %q", r.Verb)
	}
	if errors.Is(err, initiator.ErrReservationConflict) {
		err = fmt.Errorf("%w; compare the keys, the ISID and the holder with `iser-init reservation status`", initiator.ErrReservationConflict)
	}
	return nil, err
}

// release reads the reservation first. RELEASE must name its type, and a disk answers GOOD, without releasing
// anything, to an initiator that is not the holder.
func release(ctx context.Context, disk initiator.Reservations, key uint64) error {
	status, err := disk.Status(ctx)
	switch held := status.Reservation; {
	case err != nil || held.Type == 0:
		return err
	case held.Key != key && !held.Type.HeldByAll():
		return fmt.Errorf("the reservation is held by the key %v; release it there, or preempt it", Key(held.Key))
	}
	return disk.Release(ctx, key, status.Reservation.Type)
}

func readReservations(ctx context.Context, disk initiator.Reservations) (*Report, error) {
	status, err := disk.Status(ctx)
	if err != nil {
		return nil, err
	}
	held := status.Reservation
	// Not every target answers the other two questions.
	capabilities, _ := disk.Capabilities(ctx)
	registrants, err := disk.Registrants(ctx)
	if err != nil {
		for _, key := range status.Keys {
			registrants = append(registrants, initiator.Registrant{Key: key, Holder: held.Type.HeldByAll() || key == held.Key})
		}
	}
	report := &Report{status.Generation, Type(held.Type), capabilities.Persists, []Registration{}}
	for _, r := range registrants {
		report.Registrations = append(report.Registrations, Registration{Key(r.Key), r.Holder, r.Initiator})
	}
	return report, nil
}
