package selftest

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// The bytes that the target writes through a key while that is valid, and after it has been invalidated.
const (
	liveByte = 0x11
	deadByte = 0xdd
)

// deadKey checks that a target cannot reach a command's buffer once that command has ended.
func (s setup) deadKey(ctx context.Context, step *Step) error {
	if s.strategy == regpool.Static {
		return skip("the one key of this strategy lives as long as its session")
	}
	step.Detail = "refused after the initiator had killed it"
	var remoteInvalidation bool
	err := s.withPair(ctx, func(p *pair) error {
		remoteInvalidation = p.initiator.plan.RemoteInvalidation && p.target.plan.RemoteInvalidation
		return p.reuseKey(false)
	})
	if err != nil || !remoteInvalidation {
		return err
	}
	step.Detail = "refused, whichever end had killed it"
	return s.withPair(ctx, func(p *pair) error { return p.reuseKey(true) })
}

// reuseKey moves data as a READ does, and then has the target write through the same key again.
func (p *pair) reuseKey(remoteInvalidation bool) error {
	initiator, target := p.initiator, p.target
	remote, err := initiator.slot.Open(initiator.buffer, verbs.RemoteWrite)
	if err != nil {
		return err
	}
	initiator.slot.Send(messageSize, nil, 0)
	if _, err := p.deliver(target); err != nil {
		return fmt.Errorf("send a command: %w", err)
	}

	var invalidate verbs.Key
	if remoteInvalidation {
		invalidate = remote.Key
	}
	target.writeAndSend(liveByte, remote, invalidate)
	response, err := p.deliver(initiator)
	switch {
	case err != nil:
		return fmt.Errorf("write through a live key: %w", err)
	case !initiator.holds(liveByte):
		return errors.New("an RDMA Write through a live key did not arrive whole before the Send that followed it")
	case response.Invalidated != invalidate || remoteInvalidation && !initiator.slot.Invalidated(invalidate):
		return fmt.Errorf("the response was reported to invalidate key %#x instead of %#x", response.Invalidated, invalidate)
	}
	if err := initiator.slot.Shut(); err != nil {
		return err
	}
	if err := p.pollUntil(p.idle); err != nil {
		return fmt.Errorf("kill the key: %w", err)
	}

	target.writeAndSend(deadByte, remote, 0)
	_, err = p.deliver(initiator)
	switch {
	case !initiator.holds(liveByte):
		return errors.New("an RDMA Write through a dead key changed the initiator's memory")
	case err == nil || errors.Is(err, errNoAnswer):
		return errors.New("an RDMA Write through a dead key did not break the connection")
	}
	return nil
}

func (e *end) writeAndSend(value byte, to verbs.Remote, invalidate verbs.Key) {
	copy(e.buffer, bytes.Repeat([]byte{value}, len(e.buffer)))
	e.slot.WriteAndSend(e.buffer, to, messageSize, invalidate)
}

func (e *end) holds(value byte) bool { return bytes.Count(e.buffer, []byte{value}) == len(e.buffer) }
