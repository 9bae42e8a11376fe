package lun

import (
	"cmp"
	"errors"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
)

// copyStatus is the progress of an EXTENDED COPY.
type copyStatus struct {
	state    byte
	segments uint16
	bytes    uint32
}

// The copy manager's states.
const (
	copyRunning = iota
	copyDone
	copyFailed
)

// extendedCopy runs on a worker of the disk that it was sent to, whichever disks
// it copies between. It has the rights of its nexus on each of them.
func extendedCopy(c *Command) error {
	if c.Length == 0 {
		return nil
	}
	list, err := parseCopyList(c.parameters(), c.nexus.currentITLs())
	if err != nil {
		return err
	}
	for i, s := range list.segments {
		if err := cmp.Or(s.from.checkRestrictions(reads), s.to.checkRestrictions(writes)); err != nil {
			return segmentFailure(err, i)
		}
	}
	if list.tracked && !c.itl.beginCopy(list.id) {
		return illegal(scsi.CodeOperationInProgress)
	}
	var status copyStatus
	for i, s := range list.segments {
		status.segments++
		if err = segmentFailure(c.copySegment(s), i); err != nil {
			break
		}
		status.bytes += uint32(s.source.Length)
		c.itl.noteCopy(list, status)
	}
	status.state = copyDone
	if err != nil {
		status.state = copyFailed
	}
	c.itl.noteCopy(list, status)
	return err
}

// segmentFailure turns the error of a copy's source or destination into the copy manager's sense. DATA PROTECT
// passes unchanged, since hosts act on write protection and on a lack of space.
func segmentFailure(err error, number int) error {
	if sense, ok := errors.AsType[checkCondition](toSense(err)); ok && sense.Key != scsi.KeyDataProtect {
		return copyAborted(scsi.CodeThirdPartyDeviceFailure, number)
	}
	return err
}

// beginCopy takes a list identifier, unless a running copy has it.
func (itl *itlNexus) beginCopy(id byte) bool {
	itl.disk.mu.Lock()
	defer itl.disk.mu.Unlock()
	if status, known := itl.copies[id]; known && status.state == copyRunning {
		return false
	}
	if itl.copies == nil {
		itl.copies = map[byte]copyStatus{}
	}
	itl.copies[id] = copyStatus{}
	return true
}

func (itl *itlNexus) noteCopy(list copyList, status copyStatus) {
	itl.disk.mu.Lock()
	defer itl.disk.mu.Unlock()
	if _, known := itl.copies[list.id]; known && list.tracked { // a reset forgets it
		itl.copies[list.id] = status
	}
}

// receiveCopyStatus forgets a finished copy once it has reported it.
func receiveCopyStatus(c *Command) error {
	itl, id := c.itl, c.CDB[2]
	itl.disk.mu.Lock()
	defer itl.disk.mu.Unlock()
	status, known := itl.copies[id]
	if !known {
		return badCDB(2, 7)
	}
	if status.state != copyRunning {
		delete(itl.copies, id)
	}
	const inBytes = 0
	b := be.AppendUint16([]byte{0, 0, 0, 8, status.state}, status.segments)
	return c.reply(be.AppendUint32(append(b, inBytes), status.bytes))
}

func receiveCopyParameters(c *Command) error {
	const acceptsNoListID = 0x01
	b := append(make([]byte, 43), 2, segmentBlockToBlock, targetByDesignator)
	be.PutUint32(b, uint32(len(b)-4))
	b[4] = acceptsNoListID
	putCopyLimits(b[8:])
	be.PutUint32(b[16:], maxSegmentBytes)
	be.PutUint16(b[34:], ioq.VolumeWorkers) // concurrent copies, in all
	b[36], b[37] = ioq.VolumeWorkers, byte(c.disk().blockShift)
	return c.reply(b)
}

func putCopyLimits(b []byte) {
	be.PutUint16(b[0:], maxCopyTargets)
	be.PutUint16(b[2:], maxCopySegments)
	be.PutUint32(b[4:], maxDescriptorBytes)
}

// thirdPartyCopy is the VPD page. It offers no copying by token.
func thirdPartyCopy(itl *itlNexus, b []byte) []byte {
	const supportedCommands, parameterData, supportedDescriptors, supportedIDs, generalOperations = 0x0001, 0x0004, 0x0008, 0x000c, 0x8001
	add := func(kind uint16, body ...byte) {
		body = padTo(body, (len(body)+3)&^3)
		b = append(be.AppendUint16(be.AppendUint16(b, kind), uint16(len(body))), body...)
	}
	add(supportedCommands, 7,
		byte(scsi.OpExtendedCopy), 1, byte(scsi.ActionExtendedCopyLID1),
		byte(scsi.OpReceiveCopyResults), 2, byte(scsi.ActionCopyStatus), byte(scsi.ActionCopyParameters))
	var limits [28]byte
	putCopyLimits(limits[4:])
	add(parameterData, limits[:]...)
	add(supportedDescriptors, 2, segmentBlockToBlock, targetByDesignator)
	add(supportedIDs, 0, 0)
	var general [32]byte
	be.PutUint32(general[0:], ioq.VolumeWorkers) // concurrent copies, in all and with a list identifier
	be.PutUint32(general[4:], ioq.VolumeWorkers)
	be.PutUint32(general[8:], maxSegmentBytes)
	general[12] = byte(itl.disk.blockShift)
	add(generalOperations, general[:]...)
	return b
}
