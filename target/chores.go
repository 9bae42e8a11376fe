package target

import (
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// tick is the time between chores, unless the session is resting.
const tick = time.Second

var (
	errSilent = fmt.Errorf("the initiator did not answer a ping within %v", peerTimeout)
	errStuck  = fmt.Errorf("the initiator did not send or take a command's data within %v", peerTimeout)
)

// hear notes that the initiator is alive.
func (s *session) hear(request *iscsi.Header) {
	if isProbe(request) {
		s.lastHeard = s.now
	} else if s.used = true; s.resting {
		s.resting, s.deadline = false, s.now.Add(tick)
	}
}

// isProbe reports whether a request is one that idle initiators send every few seconds.
func isProbe(request *iscsi.Header) bool {
	op := request.Opcode()
	return op == iscsi.OpNOPOut || op == iscsi.OpCommand && (*scsi.CDB)(request.CDB()).Opcode() == scsi.OpTestUnitReady
}

// chores does what depends on time, and sets the next deadline.
func (s *session) chores() error {
	if s.used {
		s.used, s.lastUsed, s.lastHeard = false, s.now, s.now
	}
	for _, t := range s.tasks {
		t.ticks++
		if t.awaitsPeer() && time.Duration(t.ticks)*tick > peerTimeout {
			return errStuck
		}
	}
	leaving, silence := !s.leaveBy.IsZero(), s.now.Sub(s.lastHeard)
	switch {
	case leaving && s.inFlight == 0 && s.now.After(s.leaveBy):
		return errStopped
	case s.transport == TCP && silence >= pingInterval+peerTimeout:
		return errSilent
	case silence >= pingInterval && s.now.Sub(s.lastPing) >= pingInterval:
		s.ping()
	}

	s.deadline = s.now.Add(tick)
	if s.resting = s.now.Sub(s.lastUsed) >= trimAfter && s.inFlight == 0 && !leaving; s.resting {
		s.dropTasks()
		s.mover.Trim()
		s.deadline = s.now.Add(pingInterval - silence%pingInterval)
	}
	return nil
}

// ping tests a silent connection. On iSER it asks for no answer, which some initiators mishandle:
// there, a Send to a dead peer fails by itself.
func (s *session) ping() {
	s.lastPing = s.now
	s.reply = iscsi.NewHeader(iscsi.OpNOPIn, iscsi.Final, iscsi.NoTag)
	if s.transport != TCP {
		s.reply.Set(iscsi.TransferTag, iscsi.NoTag)
	}
	s.volunteer()
}

// askForLogout tells the initiator, once, that the server is stopping.
func (s *session) askForLogout() {
	if s.leaveBy.IsZero() {
		s.leaveBy, s.deadline = s.now.Add(logoutGrace), s.now.Add(tick)
		for _, u := range s.units {
			u.liftLimits()
		}
		s.reply = iscsi.NewHeader(iscsi.OpAsync, iscsi.Final, iscsi.NoTag)
		s.reply.SetLogoutRequest(uint16(logoutGrace / time.Second))
		s.volunteer()
	}
}

// volunteer sends the reply as a PDU that nobody asked for. A session too busy to spare a slot does
// without.
func (s *session) volunteer() {
	if s.parting != nil {
		return
	}
	if slot, ok := s.mover.Reserve(s.reply.Opcode()); ok {
		s.mover.SendControl(slot, &s.reply, nil)
	}
}
