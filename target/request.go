package target

import "github.com/goiser/goiser/internal/iscsi"

// Received implements [iscsi.Events].
func (c *connection) Received(slot iscsi.Slot, pdu iscsi.PDU) error {
	err := c.handle(slot, pdu)
	if c.session != nil {
		c.session.endEarlyLoan()
	}
	return err
}

// handle checks a request's command number, and passes the request to its handler.
func (c *connection) handle(slot iscsi.Slot, pdu iscsi.PDU) error {
	// No request that was sent after a change of access may be served under the old grant.
	if err := c.applyAccessChanges(); err != nil {
		return err
	}
	op, s := pdu.Opcode(), c.session
	if s != nil {
		s.noteRequest(pdu.Header)
	}
	switch {
	case c.finalCause != nil:
		c.mover.Release(slot)
		return nil
	case c.login != nil:
		return c.login.receive(slot, pdu)
	case op == iscsi.OpDataOut && s != nil:
		c.mover.Release(slot)
		return s.receiveDataOut(pdu)
	case op == iscsi.OpLogin:
		return iscsi.Violation("a login request came after login")
	case op > iscsi.OpLogout || op == iscsi.OpDataOut:
		c.reject(slot, pdu, iscsi.RejectUnsupported)
		return nil
	}
	if accepted, err := c.enterWindow(slot, pdu); !accepted {
		return err
	}
	switch {
	case op == iscsi.OpCommand && s != nil:
		return s.receiveCommand(slot, pdu)
	case op == iscsi.OpTaskRequest && s != nil:
		s.receiveTaskManagement(slot, pdu)
	case op == iscsi.OpLogout && s != nil && c.logoutResponse(pdu) == iscsi.LogoutDone:
		s.receiveLogout(slot, pdu)
	default:
		c.leaveWindow(pdu.Immediate())
		return c.answerAtOnce(slot, pdu)
	}
	return nil
}

// enterWindow counts a request against the command window, or against the limit on immediate requests, until
// leaveWindow. If it does not accept the request, it has rejected or dropped it, or returns an error.
func (c *connection) enterWindow(slot iscsi.Slot, pdu iscsi.PDU) (accepted bool, err error) {
	if pdu.Immediate() {
		// One spare slot is kept for what is answered at once, such as a ping.
		if op := pdu.Opcode(); op != iscsi.OpNOPOut && c.immediates >= c.capacity.Spare-1 {
			c.reject(slot, pdu, iscsi.RejectTooManyImmediates)
			return false, nil
		}
		c.immediates++
		return true, nil
	}
	switch number := pdu.Get(iscsi.CmdSN); {
	case !c.inWindow(number):
		c.mover.Release(slot) // RFC 7143 section 4.2.2.1 says to ignore it silently.
		return false, nil
	case number != c.sequence.ExpCmdSN:
		return false, iscsi.Violation("command number %d came in place of %d", number, c.sequence.ExpCmdSN)
	}
	c.sequence.ExpCmdSN++
	return true, nil
}

func (c *connection) inWindow(number uint32) bool {
	return number-c.sequence.ExpCmdSN < c.sequence.MaxCmdSN+1-c.sequence.ExpCmdSN
}

// leaveWindow undoes enterWindow. Call it before sending the response, which carries the new MaxCmdSN.
func (c *connection) leaveWindow(immediate bool) {
	if immediate {
		c.immediates--
	} else {
		c.sequence.MaxCmdSN++
	}
}

// answerAtOnce handles the requests that wait for nothing.
func (c *connection) answerAtOnce(slot iscsi.Slot, pdu iscsi.PDU) error {
	switch pdu.Opcode() {
	case iscsi.OpNOPOut:
		c.answerPing(slot, pdu)
	case iscsi.OpText:
		return c.answerText(slot, pdu)
	case iscsi.OpLogout:
		response := iscsi.NewHeader(iscsi.OpLogoutResponse, iscsi.Final, pdu.Get(iscsi.TaskTag))
		response.SetResponse(c.logoutResponse(pdu))
		if response.Response() == iscsi.LogoutDone {
			c.closeAfter(slot, errLoggedOut)
		}
		c.mover.SendControl(slot, &response, nil)
	default:
		c.reject(slot, pdu, iscsi.RejectProtocolError)
	}
	return nil
}

func (c *connection) answerPing(slot iscsi.Slot, pdu iscsi.PDU) {
	if pdu.Get(iscsi.TaskTag) == iscsi.NoTag { // This is the answer to the target's own ping.
		c.mover.Release(slot)
		return
	}
	c.reply = iscsi.NewHeader(iscsi.OpNOPIn, iscsi.Final, pdu.Get(iscsi.TaskTag))
	c.reply.SetLUN(pdu.LUN())
	c.reply.Set(iscsi.TransferTag, iscsi.NoTag)
	c.mover.SendControl(slot, &c.reply, pdu.Data[:min(len(pdu.Data), c.params.MaxSend, maxEcho)])
}

func (c *connection) logoutResponse(pdu iscsi.PDU) byte {
	switch reason := pdu.Function(); {
	case reason == iscsi.LogoutConnection && pdu.CID() != c.cid:
		return iscsi.LogoutNoConnection
	case reason > iscsi.LogoutConnection:
		return iscsi.LogoutNoRecovery
	}
	return iscsi.LogoutDone
}

func (c *connection) reject(slot iscsi.Slot, pdu iscsi.PDU, reason byte) {
	c.reply = iscsi.NewHeader(iscsi.OpReject, iscsi.Final, iscsi.NoTag)
	c.reply.SetResponse(reason)
	c.mover.SendControl(slot, &c.reply, pdu.Header[:])
}
