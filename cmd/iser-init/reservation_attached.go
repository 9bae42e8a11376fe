package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// sendThrough has the server of an attached disk run the request, on the sessions that carry its I/O.
func (r reservationRequest) sendThrough(ctx context.Context, device string, conn *connection) (*reservationReport, error) {
	if conn.isid != (isid{}) || conn.name != "" {
		return nil, cli.Usagef("an attached disk has its own ISID and initiator name; drop those flags, or give a URL")
	}
	a, err := findAttachment(device)
	if err != nil {
		return nil, err
	}
	patience := min(time.Duration(conn.failAfter), initiator.Forever/2)
	reply, err := a.ask(ctx, attachRequest{Reservation: &r, Patience: patience}, patience+statusPatience)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w; attach it again", a.name, err)
	case reply.Error != "":
		return nil, errors.New(reply.Error)
	}
	return reply.Reservations, nil
}

// reservation registers on every queue. Anything else is done once, on the first.
func (s *attachServer) reservation(ctx context.Context, r reservationRequest, patience time.Duration) (report *reservationReport, err error) {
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
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, q := range queues {
		if report, err = r.run(ctx, q.Reservations()); errors.Is(err, context.DeadlineExceeded) {
			return nil, fmt.Errorf("the disk did not answer within %v; see iser-init list, then repeat the command", patience)
		} else if err != nil {
			return nil, err
		}
	}
	return report, nil
}
