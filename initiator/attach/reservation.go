package attach

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/reservation"
)

// ReservationRequest is a subcommand of `iser-init reservation`, with its flags.
type ReservationRequest = reservation.Request

// ReservationReport is a disk's registrations and its reservation.
type ReservationReport = reservation.Report

// Reservation has the attachment's server run a request on the sessions that carry the device's I/O,
// and waits this long for the disk. Only the verb "status" has a report.
func (a *Attachment) Reservation(ctx context.Context, r ReservationRequest, timeout time.Duration) (*ReservationReport, error) {
	timeout = min(timeout, initiator.Forever/2)
	reply, err := a.ask(ctx, query{Reservation: &r, Timeout: timeout}, timeout+statusTimeout)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w; attach it again", a.name, err)
	case reply.Error != "":
		return nil, errors.New(reply.Error)
	}
	return reply.Reservations, nil
}

// reservation registers on every queue. Anything else is done once, on the first.
func (s *server) reservation(ctx context.Context, r ReservationRequest, timeout time.Duration) (report *ReservationReport, err error) {
	queues, sessions := s.device.Queues(), len(s.status().Paths)
	switch kind := initiator.ReservationType(r.Type); {
	case (r.Verb == "reserve" || r.Verb == "preempt") && sessions > 1 && !kind.AdmitsRegistrants():
		return nil, fmt.Errorf("%v would keep all but one of the device's %d sessions out; use %[1]v-registrants-only, "+
			"or attach with one URL and --queues 1", kind, sessions)
	case r.Verb == "preempt" && sessions > 1 && r.Victim == r.Key:
		return nil, errors.New("preempting our own key would unregister the device's other sessions; release it instead")
	case r.Verb != "register" && r.Verb != "unregister":
		queues = queues[:1]
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for _, q := range queues {
		report, err = r.Run(ctx, q.Reservations())
		if errors.Is(err, context.DeadlineExceeded) {
			return nil, fmt.Errorf("the disk did not answer within %v; see iser-init list, then repeat the command", timeout)
		} else if err != nil {
			return nil, err
		}
	}
	return report, nil
}
