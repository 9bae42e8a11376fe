package target

import (
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// manager is a task management or logout request. It is answered once the tasks that it affects are
// gone, so that after its response nothing of theirs reaches the disk or the wire.
type manager struct {
	*task
	response iscsi.Header
	victims  []victim
	parting  error // Why the connection ends after the response, if it does.
}

// victim is one use of a task.
type victim struct {
	task *task
	use  uint32
}

func (s *session) newManager(slot iscsi.Slot, pdu iscsi.PDU, response iscsi.Opcode) *manager {
	m := &manager{task: s.newTask(slot, pdu), response: iscsi.NewHeader(response, iscsi.Final, pdu.Get(iscsi.TaskTag))}
	m.enter(managed)
	s.managers = append(s.managers, m)
	return m
}

// manage performs a task management function.
func (s *session) manage(slot iscsi.Slot, pdu iscsi.PDU) {
	m := s.newManager(slot, pdu, iscsi.OpTaskResponse)
	var code byte
	switch function := iscsi.TaskFunction(pdu.Function()); function {
	case iscsi.AbortTask:
		code = s.abortTask(m, pdu)
	case iscsi.AbortTaskSet:
		code = s.abortTaskSets(m, lun.AbortTaskSet)
	case iscsi.ClearTaskSet:
		code = s.abortTaskSets(m, lun.ClearTaskSet)
	case iscsi.ResetLUN:
		code = s.abortTaskSets(m, lun.ResetLUN)
	case iscsi.ResetTargetWarm:
		code = s.abortTaskSets(m, lun.ResetTarget)
	case iscsi.ResetTargetCold:
		code, m.parting = s.abortTaskSets(m, lun.ResetTarget), errColdReset
	case iscsi.ReassignTask:
		code = iscsi.TaskNoReassignment
	default:
		code = iscsi.TaskUnsupported
	}
	m.response.SetResponse(code)
}

func (s *session) abortTask(m *manager, pdu iscsi.PDU) byte {
	tag := pdu.Get(iscsi.ReferencedTag)
	if slices.ContainsFunc(s.managers, func(other *manager) bool { return other.tag == tag }) {
		return iscsi.TaskRejected
	}
	if s.abortEach(m, func(t *task) bool { return t.tag == tag && t.unit.key == m.unit.key }) {
		return iscsi.TaskComplete
	}
	// A command that the initiator numbered and never sent counts as received (RFC 7143 section 11.5.1).
	if number := pdu.Get(iscsi.RefCmdSN); number == s.sequence.ExpCmdSN && s.inWindow(number) && iscsi.Before(number, pdu.Get(iscsi.CmdSN)) {
		s.sequence.ExpCmdSN++
		s.finished(false)
		return iscsi.TaskComplete
	}
	if m.unit == &s.noUnit {
		return iscsi.TaskNoLUN
	}
	return iscsi.TaskNotFound
}

func (s *session) abortTaskSets(m *manager, function lun.Function) byte {
	done, exists := s.nexus.Manage(&m.Command, function)
	if !exists {
		return iscsi.TaskNoLUN
	}
	if !done {
		m.enter(managing)
	}
	s.abortEach(m, func(t *task) bool { return function == lun.ResetTarget || t.unit.key == m.unit.key })
	return iscsi.TaskComplete
}

// logout ends the session's commands, and then the session.
func (s *session) logout(slot iscsi.Slot, pdu iscsi.PDU) {
	m := s.newManager(slot, pdu, iscsi.OpLogoutResponse)
	m.parting, s.parting = errLoggedOut, errLoggedOut
	s.abortEach(m, func(*task) bool { return true })
}

// abortEach makes victims of the commands that match, and reports whether any was still unanswered.
func (s *session) abortEach(m *manager, match func(*task) bool) (aborted bool) {
	for _, t := range s.tasks {
		if t.stage == idle || t.stage > ending || !match(t) {
			continue
		}
		m.victims = append(m.victims, victim{t, t.uses})
		aborted = aborted || t.stage != ending
		switch t.stage {
		case ending:
		case draining, withheld:
			t.Silent = true
			s.finish(t)
		default:
			s.nexus.Abort(&t.Command)
		}
	}
	return aborted
}

// withdrawAborted ends the aborted commands that no disk has. The others come back by themselves.
func (s *session) withdrawAborted() {
	for _, t := range s.tasks {
		if t.withdrawable() && t.Aborted() {
			s.withdraw(t)
		}
	}
}

// answerManagers answers those that need wait no longer, and reports whether there were any.
func (s *session) answerManagers() bool {
	waiting := len(s.managers)
	s.managers = slices.DeleteFunc(s.managers, func(m *manager) bool {
		if m.stage != managed || slices.ContainsFunc(m.victims, func(v victim) bool { return v.task.uses == v.use }) {
			return false
		}
		if m.parting != nil {
			s.partWith(m.slot(), m.parting)
			s.nexus.Close() // Once it has the response, the initiator expects its RESERVE(6) to be gone.
		}
		m.enter(ending)
		s.finished(m.immediate)
		s.mover.SendControl(m.slot(), &m.response, nil)
		return true
	})
	return len(s.managers) < waiting
}
