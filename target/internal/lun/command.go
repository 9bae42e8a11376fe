// Package lun is a SCSI disk (SAM-5, SPC-4, SBC-3) on a backend. It knows no
// transport.
//
// A session has a Nexus, and takes each Command through these stages:
//
//  1. Admit enters it in the task set, and decodes it by the table in
//     operations.go. That tells the transport what data to move.
//  2. Start answers it there and then if it needs no storage. Otherwise it becomes an
//     operation (execute.go), which package ioq runs on the disk's volume.
//  3. The operation locks its bytes, and only then checks that the command is not aborted
//     and that no restriction blocks it (restriction.go). So to stop a command, abort it or
//     put a restriction in force, and then fence the volume.
//  4. Collect returns it, with any error turned into sense (failure.go), and it leaves
//     the task set. A long READ or WRITE goes back to step 2 for each of its pieces (pieces.go).
package lun

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// MaxTransfer is the most data that a command can move at once, in bytes. Block Limits reports it.
const MaxTransfer = 1 << 20

var be = binary.BigEndian

// Command is one SCSI command or task management function. It can be used again
// once it is done.
type Command struct {
	// Slot belongs to the transport.
	Slot int

	// The transport sets these before Admit. OfferedIn and OfferedOut are the
	// transfer lengths that the initiator expects, by direction.
	LUN                   uint64
	CDB                   scsi.CDB
	OfferedIn, OfferedOut int
	Attribute             scsi.TaskAttribute

	// Direction is set by Admit. It is NoData whenever Admit leaves Length zero.
	Direction scsi.Direction
	// Status is the outcome.
	Status scsi.Status
	// Silent says that the command's own nexus aborted it: no response is sent.
	Silent bool
	// Continues says that Collect has returned the command with a piece done, and that it is not yet
	// done itself. The transport sends Data, or fills Piece, and then calls Start or Withdraw.
	Continues bool
	// Length is, after Admit, the data that the CDB calls for. When the command
	// is done it is the bytes produced (data-in) or called for (data-out).
	Length int
	// Moved is how many of those bytes were in earlier pieces.
	Moved int

	// Data is set by the transport between Admit and Start: Length bytes but at most MaxTransfer,
	// or for data-out as many of them as were offered. Stale bytes in it are never
	// reported, and a peer that changes it meanwhile harms only its own command.
	Data []byte

	nexus  *Nexus
	itl    *itlNexus // Nil if the LUN has no disk.
	spec   *commandSpec
	extent volume.Range
	rest   int64 // the bytes that follow extent, in later pieces
	sense  scsi.Sense

	epoch      uint32 // The epoch of its I_T_L nexus at Admit.
	abortState atomic.Uint32

	inTaskSet    bool
	dormant      bool     // started, but held back by task attributes
	older, newer *Command // in the task set

	op   ioq.Op
	lock volume.Lock // for a handler that locks a range itself
	// copyingOn is the volume on which an EXTENDED COPY has a lock, or waits for one.
	copyingOn atomic.Pointer[volume.Volume]
}

// A command is aborted when the epoch of its I_T_L nexus has moved on, unless its abortState says otherwise.
const (
	abortByEpoch      = iota
	abortedByOwnNexus // Its own nexus has aborted it, so it gets no response.
	exemptFromAbort   // It is the PREEMPT AND ABORT that ended the epoch.
)

// Aborted reports whether a command that is not yet done has been aborted.
func (c *Command) Aborted() bool {
	if state := c.abortState.Load(); state != abortByEpoch {
		return state == abortedByOwnNexus
	}
	return c.itl != nil && c.epoch != c.itl.epoch.Load()
}

// AllowView lets a READ leave its data in the disk's own memory and not in Data. Call it before Start.
func (c *Command) AllowView() { c.op.MayView = true }

// View returns the data of a command that is done, if it is not in Data. Writes to those blocks wait
// until EndView, which must follow without any wait for the initiator.
func (c *Command) View() []byte { return c.op.View }

// EndView gives up the View, if there is one.
func (c *Command) EndView() { c.op.EndView() }

// Fail ends the command with CHECK CONDITION. One that was admitted must still
// be withdrawn.
func (c *Command) Fail(sense scsi.Sense) {
	c.sense = sense
	c.endWith(scsi.StatusCheckCondition)
}

func (c *Command) endWith(status scsi.Status) {
	c.Status = status
	if c.Direction != scsi.DataOut {
		c.Length = c.Moved
	}
}

// AppendSense appends the sense data of a command that ended in CHECK CONDITION,
// in the format that the disk's control mode page asks for.
func (c *Command) AppendSense(b []byte) []byte {
	// A unit attention which says that the format may have changed uses the fixed format, which every initiator
	// can read.
	announcesChange := c.sense.Code == scsi.CodeModeParametersChanged || c.sense.Code>>8 == scsi.CodePowerOnOrReset>>8
	if c.itl != nil && c.disk().has(descriptorSense) && !announcesChange {
		return c.sense.Append(b, scsi.DescriptorSense)
	}
	return c.sense.Append(b, scsi.FixedSense)
}

func (c *Command) reset(n *Nexus, itl *itlNexus) {
	c.nexus, c.itl, c.spec, c.op.Client, c.op.Err, c.op.MayView = n, itl, nil, (*client)(c), nil, false
	c.Direction, c.Length, c.Status, c.Silent = scsi.NoData, 0, scsi.StatusGood, false
	c.Moved, c.rest = 0, 0
	if c.abortState.Load() != abortByEpoch { // a load is far cheaper than a store
		c.abortState.Store(abortByEpoch)
	}
	if itl != nil {
		c.epoch = itl.epoch.Load()
	}
}

func (c *Command) disk() *Disk { return c.itl.disk }

// expect records the direction and the length of the data that the CDB calls for.
func (c *Command) expect(direction scsi.Direction, length int) {
	if length > 0 {
		c.Direction, c.Length = direction, length
	}
}

// data returns the part of the transport's buffer that the command may use.
func (c *Command) data() []byte { return c.Data[:min(len(c.Data), c.Length)] }

// reply returns b to the initiator, cut to the allocation length.
func (c *Command) reply(b []byte) error {
	c.Length = copy(c.data(), b)
	return nil
}

// parameters returns a copy of the data-out, which the peer cannot change.
func (c *Command) parameters() []byte { return append([]byte(nil), c.data()...) }

// bit returns mask if set, and else zero.
func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}
