package target

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// recorder is a datamover that notes which unsolicited PDUs are sent, and when.
type recorder struct {
	iscsi.TargetMover
	session *session
	sent    []iscsi.Header
	times   []time.Duration
	trims   int
}

func (r *recorder) Reserve(iscsi.Opcode) (iscsi.Slot, bool) { return 0, true }
func (r *recorder) Trim()                                   { r.trims++ }
func (r *recorder) SendControl(_ iscsi.Slot, h *iscsi.Header, _ []byte) {
	r.sent, r.times = append(r.sent, *h), append(r.times, r.elapsed())
}

func (r *recorder) elapsed() time.Duration { return r.session.now.Sub(r.session.since) }

func (r *recorder) noteRead() { r.session.noteRequest(new(commandHeader(scsi.OpRead10))) }

func commandHeader(op scsi.Opcode) iscsi.Header {
	h := iscsi.NewHeader(iscsi.OpCommand, iscsi.Final, 1)
	h.CDB()[0] = byte(op)
	return h
}

func newRecorder(transport Transport) *recorder {
	r, now := &recorder{}, time.Unix(1, 0)
	c := &connection{server: &Server{}, transport: transport, mover: r, since: now, now: now, deadline: now.Add(housekeepingInterval)}
	r.session = &session{connection: c, lastUsed: now, lastHeard: now}
	return r
}

// pass moves the clock from deadline to deadline, and returns how many there were.
func (r *recorder) pass(span time.Duration, each func()) (wakeups int, err error) {
	for s := r.session; err == nil && s.deadline.Sub(s.since) <= span; wakeups++ {
		s.now = s.deadline
		each()
		err = s.housekeeping()
	}
	return wakeups, err
}

func TestSilentInitiatorIsPingedAndThenDropped(t *testing.T) {
	r := newRecorder(TCP)
	wakeups, err := r.pass(time.Hour, func() {})
	if !errors.Is(err, errPingTimeout) || r.elapsed() != pingInterval+peerTimeout {
		t.Errorf("ended with %v after %v", err, r.elapsed())
	}
	if !slices.Equal(r.times, []time.Duration{pingInterval, 2 * pingInterval}) || r.sent[0].Get(iscsi.TransferTag) == iscsi.NoTag {
		t.Errorf("sent %x at %v, want two pings that ask for an answer", r.sent, r.times)
	}
	if r.trims == 0 || wakeups > 8 {
		t.Errorf("%d trims and %d wake-ups: an idle session must rest", r.trims, wakeups)
	}
}

func TestProbesDoNotEndARest(t *testing.T) {
	for _, probe := range []iscsi.Header{iscsi.NewHeader(iscsi.OpNOPOut, iscsi.Final, 1), commandHeader(scsi.OpTestUnitReady)} {
		r := newRecorder(TCP)
		wakeups, err := r.pass(10*pingInterval, func() { r.session.noteRequest(&probe) })
		if err != nil || len(r.sent) > 0 || r.trims == 0 || wakeups > 15 {
			t.Errorf("with probes: %v after %d pings, %d trims and %d wake-ups", err, len(r.sent), r.trims, wakeups)
		}
		r.trims = 0
		if _, err := r.pass(20*pingInterval, r.noteRead); err != nil || r.trims > 0 {
			t.Errorf("with reads: %v after %d trims", err, r.trims)
		}
	}
}

func TestARestingSessionKeepsOnlyTheTaskOfItsProbes(t *testing.T) {
	const probeSlot = 7
	r := newRecorder(ISER)
	s, probe := r.session, commandHeader(scsi.OpTestUnitReady)
	s.grant = &grant{}
	use := func(slot iscsi.Slot) *task {
		used := s.newTask(slot, iscsi.PDU{Header: &probe})
		s.inFlight--
		return used
	}
	for slot := range iscsi.Slot(2 * probeSlot) {
		use(slot)
	}
	if _, err := r.pass(2*trimAfter, func() {}); err != nil || !s.resting {
		t.Fatalf("got %v, and resting is %v", err, s.resting)
	}
	first := use(probeSlot)
	if _, err := r.pass(10*pingInterval, func() { use(probeSlot) }); err != nil {
		t.Fatal(err)
	}
	if kept := slices.Collect(s.eachTask); !slices.Equal(kept, []*task{first}) {
		t.Errorf("it has %d tasks, want only the one that the first probe made", len(kept))
	}
}

func TestPingsOnISERNeedNoAnswer(t *testing.T) {
	r := newRecorder(ISER)
	if _, err := r.pass(10*pingInterval, func() {}); err != nil || len(r.sent) != 10 || r.sent[0].Get(iscsi.TransferTag) != iscsi.NoTag {
		t.Errorf("got %v after sending %x", err, r.sent)
	}
}

func TestOnlyThePeerIsBlamedForASlowTask(t *testing.T) {
	for waitsIn, want := range map[stage]error{
		awaitingBuffer: nil, running: nil, managementAwaitingDisks: nil,
		awaitingUnsolicited: errDataTimeout, awaitingSolicited: errDataTimeout, discardingData: errDataTimeout, responding: errDataTimeout,
	} {
		r := newRecorder(TCP)
		r.session.tasks, r.session.inFlight = []*task{{stage: waitsIn}}, 1
		if _, err := r.pass(3*peerTimeout, r.noteRead); !errors.Is(err, want) || r.elapsed() < peerTimeout {
			t.Errorf("stage %d: got %v after %v, want %v", waitsIn, err, r.elapsed(), want)
		}
	}
}

func TestLogoutRequestWaitsForCommands(t *testing.T) {
	r := newRecorder(TCP)
	r.session.inFlight = 1
	r.session.askForLogout()
	r.session.askForLogout()
	if _, err := r.pass(3*logoutGrace, r.noteRead); err != nil || len(r.sent) != 1 || r.sent[0].Event() != iscsi.EventLogoutRequest {
		t.Fatalf("got %v after sending %x", err, r.sent)
	}
	r.session.inFlight = 0
	if _, err := r.pass(4*logoutGrace, r.noteRead); !errors.Is(err, errStopped) {
		t.Errorf("got %v once idle", err)
	}
}
