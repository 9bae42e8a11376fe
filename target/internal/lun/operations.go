package lun

import (
	"encoding/hex"
	"strings"

	"github.com/goiser/goiser/internal/scsi"
)

// commandSpec is a row of the command table.
type commandSpec struct {
	usage
	blockedBy restriction
	traits    trait
	// decode checks the CDB at Admit, and says what data it calls for.
	decode func(*Command) error
	// A command that needs no storage has answer, which runs on the session's goroutine and must not block. Other
	// commands have run, which a worker calls. Package ioq does plain reads and writes itself, without run.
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

// commandTable is every command that a disk has. It drives dispatch, the check for
// unsupported CDB bits, and REPORT SUPPORTED OPERATION CODES. The rows of one
// operation code are next to each other, and a disk has all or none of them.
var commandTable = []commandSpec{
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
	{op(scsi.OpUnmap, "00 00000000 3f ffff"), writes, thinOnly | bulk, parameterLengthAt(7, 2, 1<<16), nil, unmap},
	{action(scsi.OpServiceActionIn16, scsi.ActionGetLBAStatus, "ffffffffffffffff ffffffff 00"), reads, 0, decodeLBAStatus, nil, getLBAStatus},
	{action(scsi.OpServiceActionIn16, scsi.ActionReadCapacity16, "ffffffffffffffff ffffffff 01"), restrictNoMedium, 0, allocationLengthAt(10, 4, smallReply), readCapacity16, nil},
	{op(scsi.OpReadCapacity10, "00 ffffffff 0000 01"), restrictNoMedium, 0, decodeReadCapacity10, readCapacity10, nil},

	{op(scsi.OpInquiry, "01 ff ffff"), 0, anyLUN, allocationLengthAt(3, 2, smallReply), inquiry, nil},
	{op(scsi.OpReportLUNs, "00 ff 000000 ffffffff 00"), 0, anyLUN, decodeReportLUNs, reportLUNs, nil},
	{op(scsi.OpRequestSense, "01 0000 ff"), 0, anyLUN, allocationLengthAt(4, 1, smallReply), requestSense, nil},
	{op(scsi.OpTestUnitReady, "00 000000"), restrictReserved | unready, 0, nil, noop, nil},
	{op(scsi.OpStartStopUnit, "01 00 0f f7"), restrictNoMedium | restrictStandby, changesState, nil, nil, startStopUnit},
	{op(scsi.OpPreventAllow, "00 0000 01"), 0, 0, nil, preventAllow, nil},
	{op(scsi.OpSendDiagnostic, "17 00 0000"), flushes, 0, nil, nil, sendDiagnostic},
	{op(scsi.OpReadDefectData10, "00 1f 00000000 ffff"), reads, 0, allocationLengthAt(7, 2, smallReply), readDefectData10, nil},
	{op(scsi.OpReadDefectData12, "1f ffffffff ffffffff 00"), reads, 0, allocationLengthAt(6, 4, smallReply), readDefectData12, nil},
	{op(scsi.OpLogSense, "00 ff ff 00 ffff ffff"), 0, 0, allocationLengthAt(7, 2, smallReply), logSense, nil},
	{op(scsi.OpModeSense6, "08 ff ff ff"), inspects, 0, allocationLengthAt(4, 1, smallReply), modeSense, nil},
	{op(scsi.OpModeSense10, "18 ff ff 000000 ffff"), inspects, 0, allocationLengthAt(7, 2, smallReply), modeSense, nil},
	{op(scsi.OpModeSelect6, "10 0000 ff"), reconfigures, changesState, parameterLengthAt(4, 1, smallReply), nil, modeSelect},
	{op(scsi.OpModeSelect10, "10 0000000000 ffff"), reconfigures, changesState, parameterLengthAt(7, 2, smallReply), nil, modeSelect},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportTargetPortGroups, "00000000 ffffffff 00").with(1, extendedHeader), 0, 0, allocationLengthAt(6, 4, smallReply), reportTargetPortGroups, nil},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportOpcodes, "87 ff ffff ffffffff 00"), inspects, 0, allocationLengthAt(6, 4, smallReply), reportOpcodes, nil},
	{action(scsi.OpMaintenanceIn, scsi.ActionReportTaskManagement, "80 000000 ffffffff 00"), inspects, 0, allocationLengthAt(6, 4, smallReply), reportTaskManagement, nil},
	{action(scsi.OpMaintenanceOut, scsi.ActionSetTargetPortGroups, "00000000 ffffffff 00"), reconfigures, sharedOnly | changesState, parameterLengthAt(6, 4, smallReply), nil, setTargetPortGroups},

	{op(scsi.OpReserve6, "00 000000"), reserves | restrictStandby, changesState, nil, nil, reserve},
	{op(scsi.OpReserve10, "00 00000000000000"), reserves | restrictStandby, changesState, nil, nil, reserve},
	{op(scsi.OpRelease6, "00 000000"), 0, changesState, nil, nil, release},
	{op(scsi.OpRelease10, "00 00000000000000"), 0, changesState, nil, nil, release},
	reserveIn(scsi.ActionReadKeys, (*Disk).readKeys),
	reserveIn(scsi.ActionReadReservation, (*Disk).readReservation),
	reserveIn(scsi.ActionReportCapabilities, (*Disk).reportCapabilities),
	reserveIn(scsi.ActionReadFullStatus, (*Disk).readFullStatus),
	reserveOut(scsi.ActionRegister, (*reserveOutRequest).register),
	reserveOut(scsi.ActionReserve, (*reserveOutRequest).reserve),
	reserveOut(scsi.ActionRelease, (*reserveOutRequest).release),
	reserveOut(scsi.ActionClear, (*reserveOutRequest).clear),
	reserveOut(scsi.ActionPreempt, (*reserveOutRequest).preempt),
	reserveOut(scsi.ActionPreemptAndAbort, (*reserveOutRequest).preempt),
	reserveOut(scsi.ActionRegisterAndIgnore, (*reserveOutRequest).register),
	reserveOut(scsi.ActionRegisterAndMove, (*reserveOutRequest).move),

	{action(scsi.OpExtendedCopy, scsi.ActionExtendedCopyLID1, "0000000000000000 ffffffff 00"), configures | restrictStandby, thirdParty, parameterLengthAt(10, 4, 1<<16), nil, extendedCopy},
	{action(scsi.OpReceiveCopyResults, scsi.ActionCopyStatus, "ff 00000000000000 ffffffff 00"), configures, 0, allocationLengthAt(10, 4, smallReply), receiveCopyStatus, nil},
	{action(scsi.OpReceiveCopyResults, scsi.ActionCopyParameters, "ff 00000000000000 ffffffff 00"), configures, 0, allocationLengthAt(10, 4, smallReply), receiveCopyParameters, nil},
}

func reserveIn(a scsi.ServiceAction, report func(*Disk, *reservations) []byte) commandSpec {
	return commandSpec{
		usage: action(scsi.OpPersistentReserveIn, a, "0000000000 ffff"), blockedBy: restrictReserved, decode: allocationLengthAt(7, 2, 1<<16),
		answer: func(c *Command) error { return persistentReserveIn(c, report) },
	}
}

func reserveOut(a scsi.ServiceAction, apply func(*reserveOutRequest) error) commandSpec {
	return commandSpec{
		usage: action(scsi.OpPersistentReserveOut, a, "ff 0000 ffffffff"), blockedBy: reserves, traits: changesState, decode: parameterLengthAt(5, 4, smallReply),
		run: func(c *Command) error { return persistentReserveOut(c, apply) },
	}
}

// usage is the CDB usage data of a command: its code, its service action if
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
var rowsOf = func() (index [256][]commandSpec) {
	for i := range commandTable {
		code := commandTable[i].bits.Opcode()
		index[code] = commandTable[i-len(index[code]) : i+1]
	}
	return index
}()

func (d *Disk) offers(spec *commandSpec) bool {
	return (spec.traits&thinOnly == 0 || d.thin()) && (spec.traits&sharedOnly == 0 || d.shared())
}
