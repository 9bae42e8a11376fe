package target

import (
	"fmt"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// housekeepingInterval is how often a session checks its timeouts. A resting session, which has been idle for
// trimAfter, checks only when a ping is due.
const housekeepingInterval = time.Second

var (
	errPingTimeout = fmt.Errorf("the initiator did not answer a ping within %v", peerTimeout)
	errDataTimeout = fmt.Errorf("the initiator did not send or take a command's data within %v", peerTimeout)
)

// noteRequest notes that the initiator is alive.
func (s *session) noteRequest(request *iscsi.Header) {
	if isProbe(request) {
		s.lastHeard = s.now
		return
	}
	s.used = true
	if s.resting {
		s.resting, s.deadline = false, s.now.Add(housekeepingInterval)
	}
}

// isProbe reports whether a request is one that idle initiators send every few seconds.
func isProbe(request *iscsi.Header) bool {
	op := request.Opcode()
	return op == iscsi.OpNOPOut || op == iscsi.OpCommand && (*scsi.CDB)(request.CDB()).Opcode() == scsi.OpTestUnitReady
}

// housekeeping enforces the session's timeouts, pings a silent initiator, frees an idle session's memory, and
// sets the time of the next call.
func (s *session) housekeeping() error {
	if s.used {
		s.used, s.lastUsed, s.lastHeard = false, s.now, s.now
	}
	for t := range s.eachTask {
		t.ticks++
		if t.awaitsPeer() && time.Duration(t.ticks)*housekeepingInterval > peerTimeout {
			return errDataTimeout
		}
	}
	leaving, silence := !s.logoutDeadline.IsZero(), s.now.Sub(s.lastHeard)
	switch {
	case leaving && s.inFlight == 0 && s.now.After(s.logoutDeadline):
		return errStopped
	case s.transport == TCP && silence >= pingInterval+peerTimeout:
		return errPingTimeout
	case silence >= pingInterval && s.now.Sub(s.lastPing) >= pingInterval:
		s.ping()
	}

	s.deadline = s.now.Add(housekeepingInterval)
	wasResting := s.resting
	s.resting = s.now.Sub(s.lastUsed) >= trimAfter && s.inFlight == 0 && !leaving
	if s.resting {
		if !wasResting { // After that it has only the task that its probes use, and would have to make it again.
			s.dropTasks()
		}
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
	s.sendUnsolicited()
}

// askForLogout tells the initiator, once, that the server is stopping.
func (s *session) askForLogout() {
	if s.logoutDeadline.IsZero() {
		s.logoutDeadline, s.deadline = s.now.Add(logoutGrace), s.now.Add(housekeepingInterval)
		for _, u := range s.units {
			u.liftLimits()
		}
		s.reply = iscsi.NewHeader(iscsi.OpAsync, iscsi.Final, iscsi.NoTag)
		s.reply.SetLogoutRequest(uint16(logoutGrace / time.Second))
		s.sendUnsolicited()
	}
}

// sendUnsolicited sends s.reply as a PDU that answers no request. It sends nothing if no slot is free.
func (s *session) sendUnsolicited() {
	if s.finalCause != nil {
		return
	}
	if slot, ok := s.mover.Reserve(s.reply.Opcode()); ok {
		s.mover.SendControl(slot, &s.reply, nil)
	}
}
