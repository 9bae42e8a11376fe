package initiator_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/goiser/goiser/initiator"
)

func wantStatus(t *testing.T, disk *initiator.Disk, held initiator.Reservation, keys ...uint64) {
	t.Helper()
	status, err := disk.Reservations().Status(t.Context())
	check(t, err)
	slices.Sort(status.Keys)
	if status.Reservation != held || !slices.Equal(status.Keys, keys) {
		t.Fatalf("the status is %+v, want %+v and keys %v", status, held, keys)
	}
}

func TestReservationsCoverEverySession(t *testing.T) {
	const shared = initiator.WriteExclusiveRegistrantsOnly
	s, ctx := serveMemory(t), t.Context()
	a := dial(t, s.url(initiator.TCP), initiator.Options{InitiatorName: "iqn.a", Paths: []string{s.url(initiator.ISERTCP)}})
	b := dial(t, s.url(initiator.ISERTCP), initiator.Options{InitiatorName: "iqn.b"})
	ofA, ofB := a.Reservations(), b.Reservations()

	check(t, ofA.Register(ctx, 9, true))
	check(t, ofA.Register(ctx, 1, true))
	wantError(t, ofA.Reserve(ctx, 1, initiator.WriteExclusive), nil, "use "+shared.String())
	check(t, ofA.Reserve(ctx, 1, shared))
	wantStatus(t, b, initiator.Reservation{Key: 1, Type: shared}, 1, 1)
	wantError(t, write(b, make([]byte, 512), 0), initiator.ErrReservationConflict, "")
	if c, err := ofB.Capabilities(ctx); err != nil || !c.Persists || len(c.Types) != 6 {
		t.Errorf("the capabilities are %+v, %v", c, err)
	}
	check(t, ofA.Release(ctx, 1, shared))
	wantStatus(t, b, initiator.Reservation{}, 1, 1)

	check(t, ofA.Reserve(ctx, 1, shared))
	check(t, ofB.Register(ctx, 2, true))
	check(t, ofB.PreemptAndAbort(ctx, 2, 1, shared))
	check(t, s.Close())
	s.start(t)
	wantError(t, write(a, make([]byte, 512), 0), initiator.ErrReservationConflict, "")
	roundTrip(t, b, 1)
	wantStatus(t, a, initiator.Reservation{Key: 2, Type: shared}, 2)
	check(t, ofB.Clear(ctx, 2))
	wantStatus(t, a, initiator.Reservation{})
}

func TestReservationStaysWithAStoredISID(t *testing.T) {
	s, ctx := serveMemory(t), t.Context()
	options := initiator.Options{InitiatorName: "iqn.holder", ISID: initiator.NewISID()}
	first := dial(t, s.url(initiator.TCP), options)
	check(t, first.Reservations().Register(ctx, 1, false))
	check(t, first.Reservations().Reserve(ctx, 1, initiator.ExclusiveAccess))
	check(t, first.Close())

	next := dial(t, s.url(initiator.ISERTCP), options)
	want := []initiator.Registrant{{Key: 1, Initiator: fmt.Sprintf("iqn.holder,i,0x%x", options.ISID), Holder: true}}
	if got, err := next.Reservations().Registrants(ctx); err != nil || !slices.Equal(got, want) {
		t.Errorf("the registrants are %+v, %v", got, err)
	}
	roundTrip(t, next, 1)
}
