package lun

import (
	"encoding/hex"
	"strings"

	"github.com/goiser/goiser/internal/scsi"
)

// operation is a row of the command table.
type operation struct {
	usage
	gates  gate
	traits trait
	// decode checks the CDB at Admit, and says what data it calls for.
	decode func(*Command) error
	// A command that needs no storage has answer, which runs on the session's goroutine and must
	// not block. Any other has run, which a worker calls, unless it is a plain read or write.
	answer, run func(*Command) error
}

type trait byte

const (
	// anyLUN marks what is answered even where there is no disk, and in spite of
	// a unit attention.
	anyLUN trait = 1 << iota
	thinOnly
	sharedOnly
	plainRead
	plainWrite
	changesState
	thirdParty
	// bulk marks what may change far more bytes than it carries.
	bulk
)

// operations is every command that a disk has. It drives dispatch, the check for
// unsupported CDB bits, and REPORT SUPPORTED OPERATION CODES. The rows of one
// operation code are next to each other, and a disk has all or none of them.
var operations = []operation{
	{op(scsi.OpRead6, "1f ffff ff"), reads, plainRead, decodeRead, nil, readWithFUA},
	{op(scsi.OpRead10, "1a ffffffff 3f ffff"), reads, plainRead, decodeRead, nil, readWithFUA},
	{op(scsi.OpRead12, "1a ffffffff ffffffff 3f"), reads, plainRead, decodeRead, nil, readWithFUA},
	{op(scsi.OpRead16, "1a ffffffffffffffff ffffffff 3f"), reads, plainRead, decodeRead, nil, readWithFUA},
	{op(scsi.OpWrite6, "1f ffff ff"), writes, plainWrite, decodeWrite, nil, nil},
	{op(scsi.OpWrite10, "1a ffffffff 3f ffff"), writes, plainWrite, decodeWrite, nil, nil},
	{op(scsi.OpWrite12, "1a ffffffff ffffffff 3f"), writes, plainWrite, decodeWrite, nil, nil},
	{op(scsi.OpWrite16, "1a ffffffffffffffff ffffffff 3f"), writes, plainWrite, decodeWrite, nil, nil},
	{op(scsi.OpSynchronizeCache10, "06 ffffffff 3f ffff"), flushes, 0, decodeExtent, nil, synchronizeCache},
	{op(scsi.OpSynchronizeCache16, "06 ffffffffffffffff ffffffff 3f"), flushes, 0, decodeExtent, nil, synchronizeCache},
	{op(scsi.OpPrefetch10, "02 ffffffff 3f ffff"), reads, 0, decodeExtentToEnd, nil, prefetch},
	{op(scsi.OpPrefetch16, "02 ffffffffffffffff ffffffff 3f"), reads, 0, decodeExtentToEnd, nil, prefetch},

	{op(scsi.OpVerify10, "16 ffffffff 3f ffff"), reads, 0, decodeVerify, nil, verify},
	{op(scsi.OpVerify12, "16 ffffffff ffffffff 3f"), reads, 0, decodeVerify, nil, verify},
	{op(scsi.OpVerify16, "16 ffffffffffffffff ffffffff 3f"), reads, 0, decodeVerify, nil, verify},
	{op(scsi.OpWriteAndVerify10, "12 ffffffff 3f ffff"), writes, 0, decodeWrite, nil, writeAndVerify},
	{op(scsi.OpWriteAndVerify12, "12 ffffffff ffffffff 3f"), writes, 0, decodeWrite, nil, writeAndVerify},
	{op(scsi.OpWriteAndVerify16, "12 ffffffffffffffff ffffffff 3f"), writes, 0, decodeWrite, nil, writeAndVerify},
	{op(scsi.OpCompareAndWrite, "1a ffffffffffffffff 000000ff 3f"), writes, 0, decodeCompareAndWrite, nil, compareAndWrite},
	{op(scsi.OpORWrite16, "1a ffffffffffffffff ffffffff 3f"), writes, 0, decodeWrite, nil, orWrite},

	{op(scsi.OpWriteSame10, "08 ffffffff 3f ffff"), writes, bulk, decodeWriteSame, nil, writeSame},
	{op(scsi.OpWriteSame16, "09 ffffffffffffffff ffffffff 3f"), writes, bulk, decodeWriteSame, nil, writeSame},
	{op(scsi.OpUnmap, "00 00000000 3f ffff"), writes, thinOnly | bulk, takes(7, 2, 1<<16), nil, unmap},
	{action(scsi.OpServiceActionIn16, scsi.ActionGetLBAStatus, "ffffffffffffffff ffffffff 00"), reads, 0, decodeLBAStatus, nil, getLBAStatus},
	{action(scsi.OpServiceActionIn16, scsi.ActionReadCapacity16, "ffffffffffffffff ffffffff 01"), gateNoMedium, 0, returns(10, 4, smallReply), readCapacity16, nil},
	{op(scsi.OpReadCapacity10, "00 ffffffff 0000 01"), gateNoMedium, 0, decodeReadCapacity10, readCapacity10, nil},

	{op(scsi.OpInquiry, "01 ff ffff"), 0, anyLUN, returns(3, 2, smallReply), inquiry, nil},
	{op(scsi.OpReportLUNs, "00 ff 000000 ffffffff 00"), 0, anyLUN, decodeReportLUNs, reportLUNs, nil},
	{op(scsi.OpRequestSense, "01 0000 ff"), 0, anyLUN, returns(4, 1, smallReply), requestSense, nil},
	{op(scsi.OpTestUnitReady, "00 000000"), gateReserved | unready, 0, nil, nothing, nil},
	{op(scsi.OpStartStopUnit, "01 00 0f f7"), gateNoMedium | gateStandby, changesState, nil, nil, startStopUnit},
	{op(scsi.OpPreventAllow, "00 0000 01"), 0, 0, nil, preventAllow, nil},
	{op(scsi.OpSendDiagnostic, "17 00 0000"), flushes, 0, nil, nil, sendDiagnostic},
	{op(scsi.OpReadDefectData10, "00 1f 00000000 ffff"), reads, 0, returns(7, 2, smallReply), readDefectData10, nil},
	{op(scsi.OpReadDefectData12, "1f ffffffff ffffffff 00"), reads, 0, returns(6, 4, smallReply), readDefectData12, nil},
	{op(scsi.OpLogSense, "00 ff ff 00 ffff ffff"), 0, 0, returns(7, 2, smallReply), logSense, nil},
	{op(scsi.OpModeSense6, "08 ff ff ff"), inspects, 0, returns(4, 1, smallReply), modeSense, nil},
	{op(scsi.OpModeSense10, "18 ff ff 000000 ffff"), inspects, 0, returns(7, 2, smallReply), modeSense, nil},
	{op(scsi.OpModeSelect6, "10 0000 ff"), reconfigures, changesState, takes(4, 1, smallReply), nil, modeSelect},
	{op(scsi.OpModeSelect10, "10 0000000000 ffff"), reconfigures, changesState, takes(7, 2, smallReply), nil, modeSelect},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportTargetPortGroups, "00000000 ffffffff 00").with(1, extendedHeader), 0, 0, returns(6, 4, smallReply), reportTargetPortGroups, nil},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportOpcodes, "87 ff ffff ffffffff 00"), inspects, 0, returns(6, 4, smallReply), reportOpcodes, nil},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportTaskManagement, "80 000000 ffffffff 00"), inspects, 0, returns(6, 4, smallReply), reportTaskManagement, nil},
	{action(scsi.OpMaintenanceOut, scsi.ActionSetTargetPortGroups, "00000000 ffffffff 00"), reconfigures, sharedOnly | changesState, takes(6, 4, smallReply), nil, setTargetPortGroups},

	{op(scsi.OpReserve6, "00 000000"), reserves | gateStandby, changesState, nil, nil, reserve},
	{op(scsi.OpReserve10, "00 00000000000000"), reserves | gateStandby, changesState, nil, nil, reserve},
	{op(scsi.OpRelease6, "00 000000"), 0, changesState, nil, nil, release},
	{op(scsi.OpRelease10, "00 00000000000000"), 0, changesState, nil, nil, release},
	reserveIn(scsi.ActionReadKeys, (*Disk).readKeys),
	reserveIn(scsi.ActionReadReservation, (*Disk).readReservation),
	reserveIn(scsi.ActionReportCapabilities, (*Disk).reportCapabilities),
	reserveIn(scsi.ActionReadFullStatus, (*Disk).readFullStatus),
	reserveOut(scsi.ActionRegister, (*request).register),
	reserveOut(scsi.ActionReserve, (*request).reserve),
	reserveOut(scsi.ActionRelease, (*request).release),
	reserveOut(scsi.ActionClear, (*request).clear),
	reserveOut(scsi.ActionPreempt, (*request).preempt),
	reserveOut(scsi.ActionPreemptAndAbort, (*request).preempt),
	reserveOut(scsi.ActionRegisterAndIgnore, (*request).register),
	reserveOut(scsi.ActionRegisterAndMove, (*request).move),

	{action(scsi.OpExtendedCopy, scsi.ActionExtendedCopyLID1, "0000000000000000 ffffffff 00"), configures | gateStandby, thirdParty, takes(10, 4, 1<<16), nil, extendedCopy},
	{action(scsi.OpReceiveCopyResults, scsi.ActionCopyStatus, "ff 00000000000000 ffffffff 00"), configures, 0, returns(10, 4, smallReply), receiveCopyStatus, nil},
	{action(scsi.OpReceiveCopyResults, scsi.ActionCopyParameters, "ff 00000000000000 ffffffff 00"), configures, 0, returns(10, 4, smallReply), receiveCopyParameters, nil},
}

func reserveIn(a scsi.ServiceAction, report func(*Disk, *reservations) []byte) operation {
	return operation{
		usage: action(scsi.OpPersistentReserveIn, a, "0000000000 ffff"), gates: gateReserved, decode: returns(7, 2, 1<<16),
		answer: func(c *Command) error { return persistentReserveIn(c, report) },
	}
}

func reserveOut(a scsi.ServiceAction, apply func(*request) error) operation {
	return operation{
		usage: action(scsi.OpPersistentReserveOut, a, "ff 0000 ffffffff"), gates: reserves, traits: changesState, decode: takes(5, 4, smallReply),
		run: func(c *Command) error { return persistentReserveOut(c, apply) },
	}
}

// usage is the CDB usage data of an operation: its code, its service action if
// it has one, and a one for every other bit that may be set.
type usage struct {
	bits      scsi.CDB
	refused   scsi.CDB
	hasAction bool
}

// op describes a CDB by the hex mask of the bytes between its operation code and
// its control byte.
func op(code scsi.Opcode, mask string) usage {
	fields, err := hex.DecodeString(strings.ReplaceAll(mask, " ", ""))
	if err != nil || len(fields) != code.CDBLength()-2 {
		panic("lun: bad CDB mask " + mask)
	}
	u := usage{bits: scsi.CDB{byte(code)}}
	for i, allowed := range fields {
		u.bits[1+i], u.refused[1+i] = allowed, ^allowed
	}
	const naca, link = 0x04, 0x01
	u.refused[1+len(fields)] = naca | link
	return u
}

// action is op for a service action. Its mask starts a byte later.
func action(code scsi.Opcode, a scsi.ServiceAction, mask string) usage {
	u := op(code, "1f"+mask)
	u.bits[1], u.hasAction = byte(a), true
	return u
}

// with allows more bits.
func (u usage) with(index int, mask byte) usage {
	u.bits[index] |= mask
	u.refused[index] &^= mask
	return u
}

// rowsOf has the rows of the table by operation code.
var rowsOf = func() (index [256][]operation) {
	for i := range operations {
		code := operations[i].bits.Opcode()
		index[code] = operations[i-len(index[code]) : i+1]
	}
	return index
}()

func (d *Disk) offers(o *operation) bool {
	return (o.traits&thinOnly == 0 || d.thin()) && (o.traits&sharedOnly == 0 || d.shared())
}
