package lun

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

// Refusal is a kind of refused command. It leaves out the LUN and the blocks, so that a host which
// keeps making one mistake has one Refusal.
type Refusal struct {
	opcode scsi.Opcode
	action scsi.ServiceAction
	status scsi.Status
	key    scsi.SenseKey
	code   scsi.Code
	field  scsi.FieldPointer
	// FailsIO is set if a host takes the refusal as an I/O error. Otherwise it is an answer that hosts also get
	// when they probe what a disk supports, or whether they may use it.
	FailsIO bool
}

// noteFailure accounts for a command that has ended with a status other than GOOD.
func (c *Command) noteFailure() {
	r := Refusal{opcode: c.CDB.Opcode(), status: c.Status}
	if rows := rowsOf[r.opcode]; len(rows) > 0 && rows[0].hasAction {
		r.action = c.CDB.ServiceAction()
	}
	if c.Status == scsi.StatusCheckCondition {
		r.key, r.code, r.field = c.sense.Key, c.sense.Code, c.sense.Field
		if c.itl != nil {
			c.disk().statistics.countFailure(c.sense)
		}
	}
	// These are not refusals: a unit attention reports a change, a miscompare is a result, and an aborted command
	// is sent again.
	if r.key == scsi.KeyUnitAttention || r.key == scsi.KeyMiscompare || c.Status == scsi.StatusTaskAborted || c.nexus.refused == nil {
		return
	}
	triesOut := r.code == scsi.CodeInvalidOpcode || r.code == scsi.CodePortInStandby || c.Status == scsi.StatusBusy
	r.FailsIO = c.touchesMedium() && !triesOut || r.key == scsi.KeyMediumError || r.key == scsi.KeyHardwareError
	c.nexus.refused(c, r)
}

// touchesMedium reports whether the command needs a disk that is ready, and does more than ask about it.
func (c *Command) touchesMedium() bool {
	spec := lookUp(&c.CDB)
	return spec != nil && spec.blockedBy&unready == unready && spec.answer == nil
}

// Answer describes what the initiator of a refused command was told.
func (c *Command) Answer() string {
	if c.Status == scsi.StatusCheckCondition {
		return c.sense.String()
	}
	return c.Status.String()
}

// Cause tells an administrator why a command was refused.
func (c *Command) Cause() string {
	switch {
	case c.itl == nil:
		return "this initiator has no disk at that LUN"
	case c.Status == scsi.StatusReservationConflict:
		return c.conflictCause()
	case c.Status != scsi.StatusCheckCondition:
		return "the server cannot take it now, and the initiator should send it again"
	}
	switch d := c.disk(); c.sense.Code {
	case scsi.CodeInvalidOpcode:
		return "the disk does not have this command"
	case scsi.CodeInvalidFieldInCDB:
		return c.fieldCause()
	case scsi.CodeInvalidFieldInParameters:
		return fmt.Sprintf("the disk does not take the value at byte %d of its parameter list", c.sense.Field.Index())
	case scsi.CodeLBAOutOfRange:
		return fmt.Sprintf("it reaches past the end of the disk, which has %d blocks of %d bytes", d.blocks(), d.blockSize())
	case scsi.CodeWriteProtected:
		return "the disk is read-only for this initiator"
	case scsi.CodeSoftwareWriteProtected:
		return "an initiator has set SWP with MODE SELECT; clear it, or reset the LUN"
	case scsi.CodeSpaceAllocationFailed:
		return "the disk's storage is full"
	case scsi.CodeStartRequired:
		return "this session has sent STOP UNIT, and no START UNIT since"
	case scsi.CodePortInStandby:
		return "this gateway is not the disk's active one"
	case scsi.CodeInterventionRequired:
		return "the disk's storage is not open; see `iser-target status`"
	case scsi.CodeProtocolCRCError:
		return "some of its data was damaged or lost on the way; check the network"
	case scsi.CodeUnrecoveredReadError, scsi.CodeWriteError, scsi.CodeInternalTargetFailure, scsi.CodeSelfTestFailed:
		return "the disk's storage failed; its own error is logged too"
	}
	return c.sense.Code.String()
}

func (c *Command) conflictCause() string {
	switch r := c.disk().Reservations(); {
	case r.Holder != "":
		return fmt.Sprintf("%s holds a reservation of type %s", r.Holder, r.Type)
	case r.Type != "":
		return fmt.Sprintf("the registered initiators hold a reservation of type %s", r.Type)
	}
	return "it does not agree with the keys that are registered with the disk"
}

func (c *Command) fieldCause() string {
	const pageIndex, subpageIndex = 2, 3
	pageReaders := []scsi.Opcode{scsi.OpInquiry, scsi.OpLogSense, scsi.OpModeSense6, scsi.OpModeSense10}
	index := c.sense.Field.Index()
	switch {
	case lookUp(&c.CDB) == nil:
		return "the disk does not have this service action"
	case c.touchesMedium() && errors.Is(c.badBlockCount(), checkCondition(c.sense)):
		_, blocks := c.CDB.Extent()
		return fmt.Sprintf("the disk does not take this command with a length of %d blocks of %d bytes, and %d bytes of data",
			blocks, c.disk().blockSize(), c.OfferedIn+c.OfferedOut)
	case (index == pageIndex || index == subpageIndex) && slices.Contains(pageReaders, c.CDB.Opcode()):
		return "the disk does not have the page that it asks for"
	}
	return fmt.Sprintf("the disk does not take the value at byte %d of its CDB", index)
}
