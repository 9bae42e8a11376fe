package iscsi

import "fmt"

// Opcode is the type of a PDU.
type Opcode byte

// The opcodes of initiators, then of targets.
const (
	OpNOPOut      Opcode = 0x00
	OpCommand     Opcode = 0x01
	OpTaskRequest Opcode = 0x02
	OpLogin       Opcode = 0x03
	OpText        Opcode = 0x04
	OpDataOut     Opcode = 0x05
	OpLogout      Opcode = 0x06
	OpSNACK       Opcode = 0x10

	OpNOPIn          Opcode = 0x20
	OpResponse       Opcode = 0x21
	OpTaskResponse   Opcode = 0x22
	OpLoginResponse  Opcode = 0x23
	OpTextResponse   Opcode = 0x24
	OpDataIn         Opcode = 0x25
	OpLogoutResponse Opcode = 0x26
	OpR2T            Opcode = 0x31
	OpAsync          Opcode = 0x32
	OpReject         Opcode = 0x3f
)

// CarriesText reports whether the PDU is a login or text request or response.
func (op Opcode) CarriesText() bool {
	return op == OpLogin || op == OpText || op == OpLoginResponse || op == OpTextResponse
}

// Flags is the second byte of a header. Its meaning depends on the opcode.
type Flags byte

// The flags.
const (
	Final    Flags = 0x80 // In a login, Transit.
	Transit  Flags = 0x80
	Continue Flags = 0x40 // Login and text.

	Reads  Flags = 0x40 // Command.
	Writes Flags = 0x20

	Overflow  Flags = 0x04 // Response and Data-In.
	Underflow Flags = 0x02
	HasStatus Flags = 0x01 // Data-In.
)

// NoTag is the reserved value of both task tags.
const NoTag = 0xffffffff

// DefaultPort is the port of iSCSI and of iSER.
const DefaultPort = 3260

// Stage is a phase of login.
type Stage byte

// The stages.
const (
	SecurityStage    Stage = 0
	OperationalStage Stage = 1
	FullFeature      Stage = 3
)

// LoginStatus is a login response's status class and detail.
type LoginStatus uint16

// The login statuses.
const (
	LoginOK                 LoginStatus = 0x0000
	LoginMovedTemporarily   LoginStatus = 0x0101
	LoginMovedPermanently   LoginStatus = 0x0102
	LoginInitiatorError     LoginStatus = 0x0200
	LoginAuthFailed         LoginStatus = 0x0201
	LoginForbidden          LoginStatus = 0x0202
	LoginNotFound           LoginStatus = 0x0203
	LoginRemoved            LoginStatus = 0x0204
	LoginBadVersion         LoginStatus = 0x0205
	LoginTooManyConnections LoginStatus = 0x0206
	LoginMissingParameter   LoginStatus = 0x0207
	LoginBadSessionType     LoginStatus = 0x0209
	LoginNoSession          LoginStatus = 0x020a
	LoginInvalidRequest     LoginStatus = 0x020b
	LoginTargetError        LoginStatus = 0x0300
	LoginUnavailable        LoginStatus = 0x0301
	LoginNoResources        LoginStatus = 0x0302
)

func (s LoginStatus) String() string {
	switch s {
	case LoginInitiatorError:
		return "initiator error"
	case LoginAuthFailed:
		return "authentication failed"
	case LoginForbidden:
		return "not authorized"
	case LoginNotFound, LoginRemoved:
		return "no such target"
	case LoginBadVersion:
		return "unsupported version"
	case LoginTooManyConnections:
		return "too many connections"
	case LoginMissingParameter:
		return "missing parameter"
	case LoginBadSessionType:
		return "unsupported session type"
	case LoginNoSession:
		return "no such session"
	case LoginInvalidRequest:
		return "request not valid during login"
	case LoginTargetError:
		return "target error"
	case LoginUnavailable:
		return "service unavailable"
	case LoginNoResources:
		return "out of resources"
	}
	return fmt.Sprintf("status %#04x", uint16(s))
}

// TaskFunction is a task management function.
type TaskFunction byte

// The task management functions.
const (
	AbortTask       TaskFunction = 1
	AbortTaskSet    TaskFunction = 2
	ClearTaskSet    TaskFunction = 4
	ResetLUN        TaskFunction = 5
	ResetTargetWarm TaskFunction = 6
	ResetTargetCold TaskFunction = 7
	ReassignTask    TaskFunction = 8
)

// The responses to a task management request.
const (
	TaskComplete       = 0
	TaskNotFound       = 1
	TaskNoLUN          = 2
	TaskNoReassignment = 4
	TaskUnsupported    = 5
	TaskRejected       = 255
)

// The reasons for a logout request, and its responses.
const (
	LogoutSession     = 0
	LogoutConnection  = 1
	LogoutForRecovery = 2

	LogoutDone         = 0
	LogoutNoConnection = 1
	LogoutNoRecovery   = 2
)

// The reasons in a Reject.
const (
	RejectProtocolError     = 0x04
	RejectUnsupported       = 0x05
	RejectTooManyImmediates = 0x06
	RejectInvalidField      = 0x09
)

// CommandCompleted is the response code of a SCSI Response whose status is valid.
const CommandCompleted = 0

// The events of an asynchronous message.
const (
	EventSCSI           = 0
	EventLogoutRequest  = 1
	EventConnectionDrop = 2
	EventSessionDrop    = 3
)

// Before reports whether sequence number a comes before b (RFC 1982).
func Before(a, b uint32) bool { return int32(a-b) < 0 }

// ProtocolError is a peer's breach of the protocol. It ends the connection.
type ProtocolError string

func (e ProtocolError) Error() string { return "protocol error: " + string(e) }

// Violation returns a [ProtocolError].
func Violation(format string, args ...any) error {
	return ProtocolError(fmt.Sprintf(format, args...))
}
