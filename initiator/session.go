package initiator

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/iser"
	"github.com/goiser/goiser/verbs/ibv"
)

// A command's task tag includes the number of its slot. Other PDUs give their slots back as soon as they are
// sent, so their tags use a slot number that no command has.
const (
	controlSlot iscsi.Slot = iscsi.MaxCommands * 2

	loginTag  = uint32(controlSlot) + 1
	textTag   = uint32(controlSlot) + 2
	pingTag   = uint32(controlSlot) + 3
	logoutTag = uint32(controlSlot) + 4
)

// maxControls bounds the queue of NOP-Outs for a target that sends pings and does not read the answers.
const maxControls = 2 * iscsi.MaxCommands

var errLoggedOut = errors.New("the session logged out")

// session is one login on one connection. It belongs to the goroutine that dials it, and then to the
// owner of the queue that adopts it.
type session struct {
	options *Options
	mover   iscsi.InitiatorMover
	params  iscsi.Params
	terms   iser.Terms
	device  string
	polling ibv.Polling
	port    targetPort
	// plainLUN says that the target knows the disk only by [scsi.PlainLUN].
	plainLUN atomic.Bool
	// capacity is the datamover's, kept here for goroutines that may not call it.
	capacity iscsi.Capacity

	cmdSN, maxCmdSN, expStatSN uint32
	uses                       uint32       // This makes each task tag differ from earlier ones of its slot.
	header                     iscsi.Header // The header being sent. A local variable would escape to the heap.
	controls                   fifo.Queue[control]
	pendingText                pendingText
	managing                   []management
	failure                    error // An error from a call that cannot return one. The next flush returns it.
	member                     *reactor.Member
	unflushed                  bool // Whether requests have been queued since the last flush.

	heard, used     bool // Whether a PDU came, and a command went, since the last housekeeping.
	leaving, logout bool // Whether it takes no new commands, and has asked to log out.

	// inspectionsRequested counts the signs that the disk may have changed, such as unit attentions. The
	// session gets no I/O until an inspection that began after the last of them has ended.
	inspectionsRequested atomic.Uint32
	recheck              chan struct{} // This wakes the path's goroutine for an inspection.
	lost                 chan struct{} // This is closed with the session.

	queueState
}

// queueState is the part of a session that is used only once a queue has adopted it.
type queueState struct {
	owner              *owner
	path               *path
	disk               *description // From the latest inspection that succeeded.
	inspectionsCovered uint32       // The value of inspectionsRequested when that inspection began.

	commands          []sentCommand // By slot.
	inFlight          int
	outOfLockedMemory bool             // Whether a command must end, and unpin its buffer, before another is sent.
	ownTasks          fifo.Queue[task] // These wait to be sent on this session and no other.
	idleCheck         Request          // A TEST UNIT READY, which fetches unit attentions when idle.

	lastHeard, lastUsed                       time.Duration
	pingSent, windowClosedSince, leavingSince time.Duration // When each wait began, or zero.
}

// control is a PDU other than a SCSI command that waits to be sent.
type control struct {
	header iscsi.Header
	data   []byte
}

func newSession(options *Options) *session {
	return &session{options: options, member: reactor.NewMember(), cmdSN: 1, recheck: make(chan struct{}, 1), lost: make(chan struct{})}
}

// number sets the CmdSN and ExpStatSN of a PDU.
func (s *session) number(h *iscsi.Header) {
	h.Set(iscsi.CmdSN, s.cmdSN)
	h.Set(iscsi.ExpStatSN, s.expStatSN)
	if !h.Immediate() {
		s.cmdSN++
	}
}

// windowOpen reports whether the target's MaxCmdSN allows another command.
func (s *session) windowOpen() bool { return !iscsi.Before(s.maxCmdSN, s.cmdSN) }

func (s *session) sendControls() {
	for s.controls.Len() > 0 {
		c := s.controls.Front()
		slot, ok := s.mover.Reserve(c.header.Opcode())
		if !ok {
			break
		}
		s.controls.Pop()
		s.header, s.unflushed = c.header, true
		s.number(&s.header)
		s.mover.SendControl(slot, &s.header, c.data)
	}
}

func immediate(op iscsi.Opcode, flags iscsi.Flags, tag uint32) iscsi.Header {
	h := iscsi.NewHeader(op, iscsi.Final|flags, tag)
	h.SetImmediate()
	return h
}

func (s *session) sendNOP(taskTag, transferTag uint32, lun uint64) {
	h := immediate(iscsi.OpNOPOut, 0, taskTag)
	h.Set(iscsi.TransferTag, transferTag)
	h.SetLUN(lun)
	s.controls.Push(control{header: h})
}

func (s *session) requestLogout() {
	s.leaving, s.logout = true, true
	s.controls.Push(control{header: immediate(iscsi.OpLogout, iscsi.LogoutSession, logoutTag)})
}

// exchange sends what is queued and handles what has arrived.
func (s *session) exchange() (progress bool, err error) {
	released, err := s.flush()
	if err != nil {
		return false, err
	}
	if progress, err = s.mover.Poll(); err != nil || !progress {
		return released, err
	}
	_, err = s.flush()
	return true, err
}

func (s *session) flush() (released bool, err error) {
	if s.failure != nil {
		return false, s.failure
	}
	return s.mover.Flush()
}

// Received implements [iscsi.Events].
func (s *session) Received(_ iscsi.Slot, pdu iscsi.PDU) error {
	s.heard = true
	if pdu.AdvancesStatSN() {
		s.expStatSN = pdu.Get(iscsi.StatSN) + 1
	}
	// RFC 7143 says to ignore a MaxCmdSN that goes back, or that is below ExpCmdSN-1.
	limit := pdu.Get(iscsi.MaxCmdSN)
	if iscsi.Before(s.maxCmdSN, limit) && !iscsi.Before(limit, pdu.Get(iscsi.ExpCmdSN)-1) {
		s.maxCmdSN = limit
	}
	switch pdu.Opcode() {
	case iscsi.OpResponse:
		return s.receiveStatus(pdu)
	case iscsi.OpDataIn:
		if pdu.Has(iscsi.HasStatus) {
			return s.receiveStatus(pdu)
		}
	case iscsi.OpR2T: // The datamover has answered it.
	case iscsi.OpNOPIn:
		return s.receiveNOP(pdu.Header)
	case iscsi.OpTaskResponse:
		return s.receiveManagement(pdu.Header)
	case iscsi.OpAsync:
		return s.receiveEvent(pdu.Header)
	case iscsi.OpLoginResponse, iscsi.OpTextResponse:
		return s.receiveText(pdu)
	case iscsi.OpLogoutResponse:
		return errLoggedOut
	case iscsi.OpReject:
		return fmt.Errorf("the target rejected a request with reason %#02x", pdu.Response())
	default:
		return iscsi.Violation("the peer sent opcode %#02x, which no target does", byte(pdu.Opcode()))
	}
	return nil
}

func (s *session) receiveNOP(h *iscsi.Header) error {
	if s.controls.Len() >= maxControls {
		return iscsi.Violation("the target pings faster than it takes answers")
	}
	if tag := h.Get(iscsi.TransferTag); tag != iscsi.NoTag {
		s.sendNOP(iscsi.NoTag, tag, h.LUN())
	}
	return nil
}

func (s *session) receiveEvent(h *iscsi.Header) error {
	const renegotiate = 4 // The target asks to negotiate again, and RFC 7143 lets us log in again instead.
	switch h.Event() {
	case iscsi.EventSCSI:
		s.requestInspection()
	case iscsi.EventLogoutRequest, renegotiate:
		s.leaving = true
		if s.owner != nil {
			s.owner.housekeepingWithin(0)
		}
	case iscsi.EventConnectionDrop, iscsi.EventSessionDrop:
		return errors.New("the target dropped the session")
	}
	return nil
}

// requestInspection keeps I/O off the session until the disk has been inspected again.
func (s *session) requestInspection() {
	s.inspectionsRequested.Add(1)
	select {
	case s.recheck <- struct{}{}:
	default:
	}
}

func (s *session) awaitsInspection() bool {
	return s.inspectionsRequested.Load() != s.inspectionsCovered
}

// discardOutput makes the coming close reset the connection. Otherwise the kernel would go on delivering the
// writes that are still in the socket.
func (s *session) discardOutput() {
	if interest, _ := s.mover.Arm(); interest.FD > 0 {
		_ = unix.SetsockoptLinger(interest.FD, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // This fails on an RDMA device, which has no socket.
	}
}

// close ends the connection. Afterwards the target cannot reach any buffer.
func (s *session) close() {
	s.member.Leave()
	_ = s.mover.Close() // There is nothing more to try.
	close(s.lost)
}

// Turn implements [reactor.Handler] for a session that a queue has adopted.
func (s *session) Turn(time.Time) reactor.Outcome {
	o := s.owner
	o.now = o.clock.Now()
	progress, err := s.exchange()
	if err != nil {
		o.paths.drop(s, err)
	} else if !progress {
		return reactor.Idle
	}
	return o.endTurn(true)
}

// Arm implements [reactor.Handler]. If it fails, the next turn drops the session.
func (s *session) Arm() {
	interest, err := s.mover.Arm()
	if err == nil {
		err = s.member.Watch(interest)
	}
	if s.failure == nil {
		s.failure = err
	}
}

// Rest implements [reactor.Handler].
func (*session) Rest() {}
