package initiator

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/verbs"
)

// The functions in this file drive a session that no queue has adopted, as during a login or discovery. They block.

// logoutTimeout is short, because nothing is lost if a logout goes unanswered.
const logoutTimeout = 2 * time.Second

// roundTrip sends a login or text request, and returns when receive has taken the response.
func (s *session) roundTrip(ctx context.Context, h iscsi.Header, text []byte, receive func(iscsi.PDU) error) error {
	if len(text) > iscsi.LoginSegment {
		return iscsi.Violation("the target's keys take %d bytes to answer", len(text))
	}
	s.pendingText = pendingText{tag: h.Get(iscsi.TaskTag), receive: receive}
	s.controls.Push(control{h, text})
	return s.driveUntil(ctx, func() bool { return s.pendingText.receive == nil })
}

// pendingText is a login or text request that awaits its response.
type pendingText struct {
	tag     uint32
	receive func(iscsi.PDU) error
}

func (s *session) receiveText(pdu iscsi.PDU) error {
	c := s.pendingText
	if c.receive == nil || pdu.Get(iscsi.TaskTag) != c.tag || (pdu.Opcode() == iscsi.OpLoginResponse) != (c.tag == loginTag) {
		return iscsi.Violation("a login or text response answers no request")
	}
	s.pendingText = pendingText{}
	if c.tag == loginTag {
		s.maxCmdSN = pdu.Get(iscsi.MaxCmdSN)
	}
	return c.receive(pdu)
}

// logOut sends a logout request, and closes the session whether or not the target answers.
func (s *session) logOut(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, logoutTimeout)
	defer cancel()
	s.requestLogout()
	_ = s.driveUntil(ctx, func() bool { return false }) // The logout response ends this with errLoggedOut.
	s.close()
}

func (s *session) driveUntil(ctx context.Context, done func() bool) error {
	defer context.AfterFunc(ctx, s.member.Wake)()
	h := &standaloneSession{session: s, ctx: ctx, done: done}
	if err := reactor.RunAlone(s.member, h); err != nil {
		return err
	}
	return h.err
}

// standaloneSession is the handler of a session that has a loop to itself.
type standaloneSession struct {
	*session
	ctx  context.Context
	done func() bool
	err  error
}

// Turn implements [reactor.Handler].
func (h *standaloneSession) Turn(time.Time) reactor.Outcome {
	var progress bool
	h.err = h.ctx.Err()
	if h.err == nil {
		h.sendControls()
		progress, h.err = h.exchange()
	}
	if h.err != nil || h.done() {
		h.member.Leave()
	}
	if progress || h.unflushed {
		h.unflushed = false
		return reactor.Served
	}
	return reactor.Idle
}

func closedByPeer(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, verbs.ErrDisconnected)
}
