package lun

import (
	"errors"
	"syscall"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// A command fails by returning an error: a checkCondition, a volume's error, or one of these.
var (
	errConflict = errors.New("reservation conflict")
	errAborted  = errors.New("task aborted")
)

// checkCondition is an error that ends a command in CHECK CONDITION.
type checkCondition scsi.Sense

func (c checkCondition) Error() string { return scsi.Sense(c).String() }

var (
	errStandby  = checkCondition{Key: scsi.KeyNotReady, Code: scsi.CodePortInStandby}
	errInternal = checkCondition{Key: scsi.KeyHardwareError, Code: scsi.CodeInternalTargetFailure}
)

func illegal(code scsi.Code) error { return checkCondition{Key: scsi.KeyIllegalRequest, Code: code} }

// badCDB returns INVALID FIELD IN CDB for the field whose first byte and highest bit are given.
func badCDB(index, bit int) error {
	return checkCondition{Key: scsi.KeyIllegalRequest, Code: scsi.CodeInvalidFieldInCDB, Field: scsi.CDBField(index, bit)}
}

// badParameter returns INVALID FIELD IN PARAMETER LIST for a byte of that list.
func badParameter(index int) error {
	return checkCondition{Key: scsi.KeyIllegalRequest, Code: scsi.CodeInvalidFieldInParameters, Field: scsi.ParameterField(index)}
}

// toSense is the one mapping from a volume's errors to sense data. It returns other errors as they are.
func toSense(err error) error {
	failure, fromBackend := errors.AsType[*volume.Error](err)
	switch {
	case errors.Is(err, volume.ErrOutOfRange):
		return illegal(scsi.CodeLBAOutOfRange)
	case errors.Is(err, volume.ErrBroken):
		return errInternal
	case !fromBackend:
		return err
	case errors.Is(err, backend.ErrStandby):
		return errStandby
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return checkCondition{Key: scsi.KeyDataProtect, Code: scsi.CodeSpaceAllocationFailed}
	case errors.Is(err, syscall.EROFS):
		return checkCondition{Key: scsi.KeyDataProtect, Code: scsi.CodeWriteProtected}
	case failure.Reading():
		return checkCondition{Key: scsi.KeyMediumError, Code: scsi.CodeUnrecoveredReadError}
	}
	return checkCondition{Key: scsi.KeyMediumError, Code: scsi.CodeWriteError}
}

// finish records the outcome of a command.
func (c *Command) finish(err error) {
	if err == nil {
		return
	}
	err = toSense(err)
	sense, isCheck := errors.AsType[checkCondition](err)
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
		c.disk().volume.LogFailure(err)
		c.Fail(scsi.Sense(errInternal))
	}
}
