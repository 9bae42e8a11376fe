package target

import (
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
)

// On TCP, a write with long immediate data gets its buffer as soon as its header has come. The data then goes
// there straight from the socket, which saves a copy. Like any other command, it enters the task set only once
// its whole PDU has arrived.

// earlyLoan is the buffer of a command that has yet to be received.
type earlyLoan struct {
	unit *unitState
	data []byte
}

// LendEarly implements [iscsi.Lender]. It never waits, and it lends nothing while an older command to the same
// LUN waits, since that one must get its buffer first.
func (c *connection) LendEarly(command *iscsi.Header) []byte {
	s, size := c.session, int(min(command.Get(iscsi.ExpectedLength), arena.MaxBuffer))
	if s == nil || command.DataLength() > size {
		return nil
	}
	u := s.unitOf(command.LUN())
	if u.bufferQueue.Len()+u.throttleQueue.Len() > 0 {
		return nil
	}
	data := s.lend(u, size)
	if data == nil {
		u.account.StopWaiting()
		return nil
	}
	s.early = earlyLoan{u, data}
	return data[:command.DataLength()]
}

// takeEarlyLoan gives a new task the buffer that its data is in, if that is one it could have borrowed.
func (s *session) takeEarlyLoan(t *task) bool {
	if s.early.unit != t.unit || len(s.early.data) != t.bufferSize {
		return false
	}
	t.Data, s.early = s.early.data, earlyLoan{}
	return true
}

// endEarlyLoan returns the buffer, unless a task has taken it.
func (s *session) endEarlyLoan() {
	if s.early.unit != nil {
		s.giveBack(s.early.unit, s.early.data)
		s.early = earlyLoan{}
	}
}
