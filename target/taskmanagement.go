package target

import (
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// managementRequest is a task management function or a logout. It is answered once the tasks that it affects are
// gone, so that after its response nothing of theirs reaches the disk or the wire.
type managementRequest struct {
	*task
	response   iscsi.Header
	affected   []affectedTask
	finalCause error // Why the connection ends after the response, if it does.
}

// affectedTask is a task that a managementRequest waits for. It is gone once task.uses differs from use.
type affectedTask struct {
	task *task
	use  uint32
}

func (s *session) newManagementRequest(slot iscsi.Slot, pdu iscsi.PDU, response iscsi.Opcode) *managementRequest {
	m := &managementRequest{task: s.newTask(slot, pdu), response: iscsi.NewHeader(response, iscsi.Final, pdu.Get(iscsi.TaskTag))}
	m.enter(managementAwaitingTasks)
	s.managementRequests = append(s.managementRequests, m)
	return m
}

// receiveTaskManagement performs a task management function.
func (s *session) receiveTaskManagement(slot iscsi.Slot, pdu iscsi.PDU) {
	m := s.newManagementRequest(slot, pdu, iscsi.OpTaskResponse)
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
		code, m.finalCause = s.abortTaskSets(m, lun.ResetTarget), errColdReset
	case iscsi.ReassignTask:
		code = iscsi.TaskNoReassignment
	default:
		code = iscsi.TaskUnsupported
	}
	m.response.SetResponse(code)
}

func (s *session) abortTask(m *managementRequest, pdu iscsi.PDU) byte {
	tag := pdu.Get(iscsi.ReferencedTag)
	if slices.ContainsFunc(s.managementRequests, func(other *managementRequest) bool { return other.tag == tag }) {
		return iscsi.TaskRejected
	}
	if s.abortEach(m, func(t *task) bool { return t.tag == tag && t.unit.key == m.unit.key }) {
		return iscsi.TaskComplete
	}
	// A command that the initiator numbered and never sent counts as received (RFC 7143 section 11.5.1).
	if number := pdu.Get(iscsi.RefCmdSN); number == s.sequence.ExpCmdSN && s.inWindow(number) && iscsi.Before(number, pdu.Get(iscsi.CmdSN)) {
		s.sequence.ExpCmdSN++
		s.leaveWindow(false)
		return iscsi.TaskComplete
	}
	if m.unit == &s.noUnit {
		return iscsi.TaskNoLUN
	}
	return iscsi.TaskNotFound
}

func (s *session) abortTaskSets(m *managementRequest, function lun.Function) byte {
	done, exists := s.nexus.Manage(&m.Command, function)
	if !exists {
		return iscsi.TaskNoLUN
	}
	if !done {
		m.enter(managementAwaitingDisks)
	}
	s.abortEach(m, func(t *task) bool { return function == lun.ResetTarget || t.unit.key == m.unit.key })
	return iscsi.TaskComplete
}

// receiveLogout ends the session's commands, and then the session.
func (s *session) receiveLogout(slot iscsi.Slot, pdu iscsi.PDU) {
	m := s.newManagementRequest(slot, pdu, iscsi.OpLogoutResponse)
	m.finalCause, s.finalCause = errLoggedOut, errLoggedOut
	s.abortEach(m, func(*task) bool { return true })
}

// abortEach aborts the commands that match and makes m wait for them. It reports whether any of them had not
// been answered yet.
func (s *session) abortEach(m *managementRequest, match func(*task) bool) (aborted bool) {
	for t := range s.eachTask {
		if t.stage == idle || t.stage > responding || !match(t) {
			continue
		}
		m.affected = append(m.affected, affectedTask{t, t.uses})
		aborted = aborted || t.stage != responding
		switch t.stage {
		case responding:
		case discardingData, responseThrottled:
			t.Silent = true
			s.respond(t)
		default:
			s.nexus.Abort(&t.Command)
		}
	}
	return aborted
}

// withdrawAborted ends the aborted commands that are not running. The running ones come back from their disks.
func (s *session) withdrawAborted() {
	for t := range s.eachTask {
		if t.withdrawable() && t.Aborted() {
			s.withdraw(t)
		}
	}
}

// answerManagementRequests answers the requests whose affected tasks are gone, and reports whether there were
// any.
func (s *session) answerManagementRequests() bool {
	waiting := len(s.managementRequests)
	s.managementRequests = slices.DeleteFunc(s.managementRequests, func(m *managementRequest) bool {
		if m.stage != managementAwaitingTasks || slices.ContainsFunc(m.affected, func(v affectedTask) bool { return v.task.uses == v.use }) {
			return false
		}
		if m.finalCause != nil {
			s.closeAfter(m.slot(), m.finalCause)
			s.nexus.Close() // Once it has the response, the initiator expects its RESERVE(6) to be gone.
		}
		m.enter(responding)
		s.leaveWindow(m.immediate)
		s.mover.SendControl(m.slot(), &m.response, nil)
		return true
	})
	return len(s.managementRequests) < waiting
}
