package ublk

// The driver's interface, from linux/ublk_cmd.h.

const (
	controlPath = "/dev/ublk-control"

	sectorShift = 9
	anyDevice   = ^uint32(0)
	noQueue     = ^uint16(0)
	maxDepth    = 4096
)

// command is encoded as an ioctl number. Kernels before 6.4 know only its low byte.
type command uint32

const (
	cmdGetInfo       command = 0x80207502
	cmdAdd           command = 0xC0207504
	cmdDelete        command = 0xC0207505
	cmdStart         command = 0xC0207506
	cmdStop          command = 0xC0207507
	cmdSetParams     command = 0xC0207508
	cmdGetParams     command = 0x80207509
	cmdStartRecovery command = 0xC0207510
	cmdEndRecovery   command = 0xC0207511
	cmdGetFeatures   command = 0x80207513
	cmdUpdateSize    command = 0xC0207515

	cmdFetch          command = 0xC0107520
	cmdCommitAndFetch command = 0xC0107521
)

// Features of a device.
const (
	featureRecovery   = 1 << 3
	featureReissue    = 1 << 4
	featureUpdateSize = 1 << 10
)

// States of a device.
const (
	stateDead     = 0
	stateQuiesced = 2
)

// Operations and flags of a request.
const (
	opRead        = 0
	opWrite       = 1
	opFlush       = 2
	opDiscard     = 3
	opWriteZeroes = 5

	flagFUA     = 1 << 13
	flagNoUnmap = 1 << 15
)

// Parts and attributes of the parameters.
const (
	hasBasic   = 1 << 0
	hasDiscard = 1 << 1

	attributeReadOnly      = 1 << 0
	attributeRotational    = 1 << 1
	attributeVolatileCache = 1 << 2
	attributeFUA           = 1 << 3
)

type controlCommand struct {
	device  uint32
	queue   uint16
	length  uint16
	address uint64
	data    uint64
}

type deviceInfo struct {
	queues, depth, state, _ uint16
	bufferSize, id          uint32
	_                       uint64
	features                uint64
	label                   uint64 // The server's own; the driver only keeps it.
	_                       [3]uint64
}

type params struct {
	length, parts uint32

	attributes                                              uint32
	logicalShift, physicalShift, optimalShift, minimumShift uint8
	maxSectors, _                                           uint32
	sectors, _                                              uint64

	_, discardGranularity               uint32
	maxDiscardSectors, maxZeroesSectors uint32
	maxDiscardSegments                  uint16
	_                                   [3]uint16
}

// descriptor describes the request that a tag holds.
type descriptor struct {
	opAndFlags, sectors uint32
	firstSector, _      uint64
}

type ioCommand struct {
	queue, tag uint16
	result     int32
	address    uint64
}
