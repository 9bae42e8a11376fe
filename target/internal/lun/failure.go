package lun

import (
	"errors"
	"syscall"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

// Commands fail by returning an error: a check, or one of these.
var (
	errConflict = errors.New("reservation conflict")
	errAborted  = errors.New("task aborted")
)

// errWouldBlock is how an inline attempt passes its command to the workers.
var errWouldBlock = errors.New("command would block")

// check is an error that ends a command in CHECK CONDITION.
type check scsi.Sense

func (c check) Error() string { return scsi.Sense(c).String() }

var errStandby = check{Key: scsi.KeyNotReady, Code: scsi.CodePortInStandby}

func illegal(code scsi.Code) error { return check{Key: scsi.KeyIllegalRequest, Code: code} }

// badCDB blames the CDB field whose highest bit is given.
func badCDB(index, bit int) error {
	return check{Key: scsi.KeyIllegalRequest, Code: scsi.CodeInvalidFieldInCDB, Field: scsi.CDBField(index, bit)}
}

// badParameter blames a byte of the parameter list.
func badParameter(index int) error {
	return check{Key: scsi.KeyIllegalRequest, Code: scsi.CodeInvalidFieldInParameters, Field: scsi.ParameterField(index)}
}

// backendSense is the one mapping from a backend's errors to sense data. The
// medium error that it falls back on tells a failed read from a failed write.
func backendSense(err error, medium scsi.Code) check {
	switch {
	case errors.Is(err, backend.ErrStandby):
		return errStandby
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return check{Key: scsi.KeyDataProtect, Code: scsi.CodeSpaceAllocationFailed}
	case errors.Is(err, syscall.EROFS):
		return check{Key: scsi.KeyDataProtect, Code: scsi.CodeWriteProtected}
	}
	return check{Key: scsi.KeyMediumError, Code: medium}
}

// finish records the outcome of a command.
func (c *Command) finish(err error) {
	if err == nil {
		return
	}
	sense, isCheck := errors.AsType[check](err)
	switch {
	case isCheck:
		c.Fail(scsi.Sense(sense))
	case errors.Is(err, errConflict):
		c.endWith(scsi.StatusReservationConflict)
	case errors.Is(err, errAborted):
		c.endWith(scsi.StatusTaskAborted)
	case errors.Is(err, backend.ErrStandby): // the server is rejoining the others
		c.endWith(scsi.StatusBusy)
	default:
		c.disk().logFailure(err)
		c.Fail(scsi.Sense{Key: scsi.KeyHardwareError, Code: scsi.CodeInternalTargetFailure})
	}
}
