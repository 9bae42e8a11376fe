package initiator

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// Errors that callers tell apart with [errors.Is]. They come wrapped with the detail and the remedy.
var (
	// ErrRefused means that nothing at the portal accepts the connection.
	ErrRefused = errors.New("connection refused")
	// ErrTCPOnly means that an iSER URL leads to a portal that takes only plain TCP.
	ErrTCPOnly = errors.New("the portal takes TCP but not iSER")
	// ErrAuthentication means that either side failed to prove itself.
	ErrAuthentication = errors.New("authentication failed")
	// ErrNoTarget means that the portal has no target of that name.
	ErrNoTarget = errors.New("no such target")
	// ErrNoLUN means that the target has no disk at that LUN.
	ErrNoLUN = errors.New("no such LUN")
	// ErrIdentityChanged means that a path leads to another disk than the one that was opened.
	ErrIdentityChanged = errors.New("not the same disk")
	// ErrReadOnly means that the disk is write protected.
	ErrReadOnly = errors.New("the disk is read-only")
	// ErrNoSpace means that a thin disk's storage is full.
	ErrNoSpace = errors.New("the disk's storage is full")
	// ErrOutOfRange means that a request goes past the end of the disk.
	ErrOutOfRange = errors.New("outside the disk")
	// ErrReservationConflict means that a reservation keeps this initiator out.
	ErrReservationConflict = errors.New("reservation conflict")
	// ErrTimeout means that a login took too long, or that I/O did not succeed within
	// [Options.FailAfter].
	ErrTimeout = errors.New("timed out")
	// ErrInterrupted means that a command which is not safe to repeat may or may not have run.
	ErrInterrupted = errors.New("the command was interrupted")
	// ErrClosed means that the disk or queue has been closed or aborted.
	ErrClosed = errors.New("the disk is closed")
)

var errSessionLost = fmt.Errorf("%w: its session was lost; check whether it took effect", ErrInterrupted)

// The parts of a [SCSIError] and a [LoginError], numbered as on the wire.
type (
	// Status is a SCSI status.
	Status = scsi.Status
	// SenseKey is the broad class of a failure.
	SenseKey = scsi.SenseKey
	// SenseCode is ASC<<8 | ASCQ.
	SenseCode = scsi.Code
	// LoginStatus is a login's status class<<8 | detail.
	LoginStatus = iscsi.LoginStatus
)

// SCSIError is a command that the disk did not answer with GOOD.
type SCSIError struct {
	// Opcode is the first byte of the CDB.
	Opcode byte
	Status Status
	// Key and Code are zero unless there is sense data.
	Key  SenseKey
	Code SenseCode
	// Sense is the sense data as it came.
	Sense []byte
}

func newSCSIError(opcode scsi.Opcode, status Status, senseData []byte) *SCSIError {
	sense, _ := scsi.ParseSense(senseData)
	return &SCSIError{Opcode: byte(opcode), Status: status, Key: sense.Key, Code: sense.Code, Sense: bytes.Clone(senseData)}
}

// Error implements error.
func (e *SCSIError) Error() string {
	answer := e.Status.String()
	if e.Status == scsi.StatusCheckCondition {
		answer = scsi.Sense{Key: e.Key, Code: e.Code}.String()
	}
	kind, remedy := e.classify()
	if kind == nil {
		return fmt.Sprintf("command %#02x got %s; %s", e.Opcode, answer, remedy)
	}
	return fmt.Sprintf("%v: command %#02x got %s; %s", kind, e.Opcode, answer, remedy)
}

// Unwrap returns the error of this package that the answer amounts to, if any.
func (e *SCSIError) Unwrap() error {
	kind, _ := e.classify()
	return kind
}

func (e *SCSIError) classify() (kind error, remedy string) { //nolint:revive,staticcheck // The error is a value here.
	switch {
	case e.Status == scsi.StatusReservationConflict:
		return ErrReservationConflict, "check the keys and the holder with `iser-init reservation`"
	case e.Code == scsi.CodeSpaceAllocationFailed:
		return ErrNoSpace, "free some space on the target"
	case e.Key == scsi.KeyDataProtect:
		return ErrReadOnly, "make it writable on the target"
	case e.Code == scsi.CodeLUNNotSupported:
		return ErrNoLUN, "check the target's disks"
	case e.Code == scsi.CodeLBAOutOfRange:
		return ErrOutOfRange, "check the disk's size"
	case e.Code == scsi.CodeInvalidOpcode:
		return errors.ErrUnsupported, "use a target that has it"
	}
	return nil, "see the target's log"
}

// hasSense reports whether err is a CHECK CONDITION with the key.
func hasSense(err error, key SenseKey) bool {
	e, ok := errors.AsType[*SCSIError](err)
	return ok && e.Key == key
}

// isPathError reports whether another path, or this one later, may do better.
func (e *SCSIError) isPathError() bool {
	switch e.Code {
	case scsi.CodePortInTransition, scsi.CodePortInStandby, scsi.CodePortUnavailable, scsi.CodeLUNNotSupported:
		return true
	}
	return false
}

// deferred reports whether the sense data is a deferred error, which is about an earlier write.
func (e *SCSIError) deferred() bool {
	const deferredBit = 0x01
	return (e.Key == scsi.KeyMediumError || e.Key == scsi.KeyHardwareError) && e.Sense[0]&deferredBit != 0
}

// pathFault returns the SCSI error in err if that says that the target port does not serve I/O, and otherwise
// nil.
func pathFault(err error) *SCSIError {
	if e, ok := errors.AsType[*SCSIError](err); ok && e.Key == scsi.KeyNotReady && e.isPathError() {
		return e
	}
	return nil
}

func (e *SCSIError) pathState() PathState {
	if e.Code == scsi.CodePortInStandby {
		return PathStandby
	}
	return PathUnavailable
}

// LoginError is a login that the target refused.
type LoginError struct {
	Status LoginStatus
	remedy string
}

// Error implements error.
func (e *LoginError) Error() string {
	return fmt.Sprintf("login refused: %v; %s", e.Status, e.remedy)
}

// Unwrap returns the error of this package that the status amounts to, if any.
func (e *LoginError) Unwrap() error {
	switch e.Status {
	case iscsi.LoginAuthFailed:
		return ErrAuthentication
	case iscsi.LoginNotFound, iscsi.LoginRemoved:
		return ErrNoTarget
	}
	return nil
}

// explained is an error with a message of its own, which replaces those of the errors that it wraps.
type explained struct {
	message string
	causes  []error
}

func (e *explained) Error() string   { return e.message }
func (e *explained) Unwrap() []error { return e.causes }
