package initiator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
)

// ResetScope is what a task management function acts on.
type ResetScope byte

// The scopes. If a reset ends commands of this initiator, it sends them again.
const (
	// AbortTaskSet ends this session's commands on the disk.
	AbortTaskSet = ResetScope(iscsi.AbortTaskSet)
	// ClearTaskSet ends every initiator's commands on the disk.
	ClearTaskSet = ResetScope(iscsi.ClearTaskSet)
	// ResetLUN resets the disk.
	ResetLUN = ResetScope(iscsi.ResetLUN)
	// ResetTargetWarm resets every disk of the target.
	ResetTargetWarm = ResetScope(iscsi.ResetTargetWarm)
	// ResetTargetCold also drops the target's sessions.
	ResetTargetCold = ResetScope(iscsi.ResetTargetCold)
)

// abortTimeout is the longest wait for the answer to an abort, after which the session is dropped.
const abortTimeout = 15 * time.Second

var errAborted = errors.New("the command was aborted")

// management is a task management request that awaits its response.
type management struct {
	tag    uint32
	sent   time.Duration
	victim uint32       // The tag of the command to abort.
	result chan<- error // Set for a reset.
}

// manage queues a task management request. For ABORT TASK, victim is the command to abort. For a reset, result
// gets the outcome.
func (s *session) manage(function iscsi.TaskFunction, victim *sentCommand, result chan<- error) {
	s.uses++
	m := management{tag: controlSlot.Tag(s.uses), sent: s.owner.now, victim: iscsi.NoTag, result: result}
	h := immediate(iscsi.OpTaskRequest, iscsi.Flags(function), m.tag)
	if function != iscsi.ResetTargetWarm && function != iscsi.ResetTargetCold {
		h.SetLUN(s.lunAddress())
	}
	if victim != nil {
		m.victim, victim.aborting = victim.tag, true
		h.Set(iscsi.RefCmdSN, victim.cmdSN)
	}
	h.Set(iscsi.ReferencedTag, m.victim)
	s.managing = append(s.managing, m)
	s.controls.Push(control{header: h})
}

// resetting reports whether a reset awaits its response. No command is sent meanwhile, so the response is
// known to have ended every command in flight.
func (s *session) resetting() bool {
	return slices.ContainsFunc(s.managing, func(m management) bool { return m.result != nil })
}

func (s *session) receiveManagement(h *iscsi.Header) error {
	i := slices.IndexFunc(s.managing, func(m management) bool { return m.tag == h.Get(iscsi.TaskTag) })
	if i < 0 {
		return iscsi.Violation("a task management response answers no request")
	}
	m, code := s.managing[i], h.Response()
	s.managing = slices.Delete(s.managing, i, i+1)

	switch c := s.findCommand(m.victim); {
	case m.result != nil && code == iscsi.TaskComplete:
		for i := range s.commands {
			if c := &s.commands[i]; c.request != nil && !c.answered {
				s.answer(c, errAborted)
			}
		}
		m.result <- nil
	case m.result != nil && code == iscsi.TaskUnsupported:
		m.result <- fmt.Errorf("%w: the target lacks that reset; try a narrower one", errors.ErrUnsupported)
	case m.result != nil:
		m.result <- fmt.Errorf("the target refused the reset with response %d; see its log", code)
	case c == nil: // It was answered meanwhile.
	case code == iscsi.TaskComplete:
		s.answer(c, errAborted)
	default:
		return fmt.Errorf("a command timed out, and its abort got response %d", code)
	}
	return nil
}

// reset sends a task management function on a session that carries I/O, and waits for the response. The owner
// must not call it.
func (b *mailbox) reset(ctx context.Context, scope ResetScope) error {
	if !slices.Contains([]ResetScope{AbortTaskSet, ClearTaskSet, ResetLUN, ResetTargetWarm, ResetTargetCold}, scope) {
		return fmt.Errorf("%d is no reset scope; use one of the constants", scope)
	}
	sessions, err := b.liveSessions(ctx)
	if err != nil {
		return err
	}
	s, result := sessions[0], make(chan error, 1)
	b.post(func(*owner) {
		if s.path.session == s {
			s.manage(iscsi.TaskFunction(scope), nil, result)
		}
	})
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-s.lost:
		if len(result) > 0 {
			return <-result
		}
		return fmt.Errorf("%w: the session ended before the reset was answered; try again", ErrInterrupted)
	}
}
