package initiator

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/wait"
	"github.com/goiser/goiser/verbs"
)

// A session that no queue has adopted is driven by these calls, which block.

// logoutTimeout bounds a courtesy.
const logoutTimeout = 2 * time.Second

// converse sends a login or text request, and returns when receive has taken the response.
func (s *session) converse(ctx context.Context, h iscsi.Header, text []byte, receive func(iscsi.PDU) error) error {
	if len(text) > iscsi.LoginSegment {
		return iscsi.Violation("the target's keys take %d bytes to answer", len(text))
	}
	s.conversation = conversation{tag: h.Get(iscsi.TaskTag), receive: receive}
	s.controls.Push(control{h, text})
	return s.driveUntil(ctx, func() bool { return s.conversation.receive == nil })
}

// conversation is a login or text request that awaits its response.
type conversation struct {
	tag     uint32
	receive func(iscsi.PDU) error
}

func (s *session) receiveText(pdu iscsi.PDU) error {
	c := s.conversation
	if c.receive == nil || pdu.Get(iscsi.TaskTag) != c.tag || (pdu.Opcode() == iscsi.OpLoginResponse) != (c.tag == loginTag) {
		return iscsi.Violation("a login or text response answers no request")
	}
	s.conversation = conversation{}
	if c.tag == loginTag {
		s.maxCmdSN = pdu.Get(iscsi.MaxCmdSN)
	}
	return c.receive(pdu)
}

// logOut says goodbye, and closes the session whatever comes of it.
func (s *session) logOut(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, logoutTimeout)
	defer cancel()
	s.requestLogout()
	_ = s.driveUntil(ctx, func() bool { return false }) // The response ends it too.
	s.close()
}

func (s *session) driveUntil(ctx context.Context, done func() bool) error {
	waiter, err := wait.New()
	if err != nil {
		return err
	}
	defer waiter.Close()
	defer context.AfterFunc(ctx, waiter.Wake)()
	for armed := false; ctx.Err() == nil; {
		sent := s.sendControls()
		progress, err := s.exchange()
		switch {
		case err != nil || done():
			return err
		case sent || progress:
			armed = false
		case armed:
			if err := waiter.Watch(s.interest); err != nil {
				return err
			}
			waiter.Park(time.Time{})
			armed = false
		default:
			if err := s.arm(); err != nil {
				return err
			}
			armed = true
		}
	}
	return ctx.Err()
}

func closedByPeer(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, verbs.ErrDisconnected)
}
