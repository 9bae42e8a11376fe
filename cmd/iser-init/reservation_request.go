package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// reservationRequest is a subcommand of reservation with its flags. It and its report travel as JSON.
type reservationRequest struct {
	Verb    string          `json:"verb"`
	Key     reservationKey  `json:"key"`
	Victim  reservationKey  `json:"victim"`
	Type    reservationType `json:"type"`
	Persist bool            `json:"persist"`
	Abort   bool            `json:"abort"`
}

type reservationReport struct {
	Generation uint32 `json:"generation"`
	// Type is missing if the disk is not reserved.
	Type          reservationType `json:"type,omitzero"`
	Persists      bool            `json:"persists"`
	Registrations []registration  `json:"registrations"`
}

type registration struct {
	Key       reservationKey `json:"key"`
	Holder    bool           `json:"holder"`
	Initiator string         `json:"initiator,omitempty"`
}

// run carries the request out. Only status has a report.
func (r reservationRequest) run(ctx context.Context, disk initiator.Reservations) (report *reservationReport, err error) {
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

// release looks first, since a disk wants the type named, and answers GOOD to one who holds nothing.
func release(ctx context.Context, disk initiator.Reservations, key uint64) error {
	status, err := disk.Status(ctx)
	switch held := status.Reservation; {
	case err != nil || held.Type == 0:
		return err
	case held.Key != key && !held.Type.HeldByAll():
		return fmt.Errorf("the reservation is held by the key %v; release it there, or preempt it", reservationKey(held.Key))
	}
	return disk.Release(ctx, key, status.Reservation.Type)
}

func readReservations(ctx context.Context, disk initiator.Reservations) (*reservationReport, error) {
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
	report := &reservationReport{status.Generation, reservationType(held.Type), capabilities.Persists, []registration{}}
	for _, r := range registrants {
		report.Registrations = append(report.Registrations, registration{reservationKey(r.Key), r.Holder, r.Initiator})
	}
	return report, nil
}

func (r *reservationReport) String() string {
	held := "not reserved"
	if r.Type != 0 {
		held = "reserved " + r.Type.String()
	}
	if r.Persists {
		held += ", persistent"
	}
	text := fmt.Sprintf("%s, generation %d\n", held, r.Generation)
	for _, entry := range r.Registrations {
		role := "registered"
		if entry.Holder {
			role = "holder"
		}
		text += strings.TrimSpace(fmt.Sprintf("%-18v  %-10s  %s", entry.Key, role, cli.Printable(entry.Initiator))) + "\n"
	}
	return text
}
