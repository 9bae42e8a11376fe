package lun

import (
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

const isProtected = "7/2700"

// connectReader connects a host that may only read LUN 0.
func connectReader(t *testing.T, disks ...*Disk) *host {
	luns := map[uint16]*Disk{}
	for number, d := range disks {
		luns[uint16(number)] = d
	}
	h := connectMap(t, "reader", luns)
	h.SetAccess(luns, map[uint16]bool{0: true})
	h.want("6/2a01", scsi.TestUnitReady(), nil)
	return h
}

// A command that is added to the table fails this test until it is refused, or listed as harmless.
func TestReaderIsRefusedAllButHarmlessCommands(t *testing.T) {
	harmless := []scsi.Opcode{
		scsi.OpRead6, scsi.OpRead10, scsi.OpRead12, scsi.OpRead16, scsi.OpVerify10, scsi.OpVerify12, scsi.OpVerify16,
		scsi.OpPrefetch10, scsi.OpPrefetch16, scsi.OpSynchronizeCache10, scsi.OpSynchronizeCache16,
		scsi.OpServiceActionIn16, scsi.OpReadCapacity10, scsi.OpInquiry, scsi.OpReportLUNs, scsi.OpRequestSense, scsi.OpTestUnitReady,
		scsi.OpReadDefectData10, scsi.OpReadDefectData12, scsi.OpLogSense, scsi.OpModeSense6, scsi.OpModeSense10,
		scsi.OpMaintenanceIn, scsi.OpPersistentReserveIn, scsi.OpReceiveCopyResults, scsi.OpPreventAllow, scsi.OpSendDiagnostic,
		scsi.OpStartStopUnit, scsi.OpRelease6, scsi.OpRelease10, // These concern only the sender.
		scsi.OpExtendedCopy, // Its destinations decide.
	}
	d := newDisk(t, Config{})
	reader := connectReader(t, d)
	for _, o := range commandTable {
		refused := o.blockedBy&restrictReadOnlyAccess != 0
		if d.offers(&o) {
			refused = outcome(reader.do(scsi.CDB{o.bits[0], bit(o.hasAction, o.bits[1])}, nil)) == isProtected
		}
		if refused == slices.Contains(harmless, o.bits.Opcode()) {
			t.Errorf("% x: refused is %t", o.bits[:2], refused)
		}
	}
}

func TestReaderSeesWritesAndTheProtectBit(t *testing.T) {
	d := newDisk(t, Config{})
	writer, reader := connect(t, "writer", d), connectReader(t, d)
	writer.put(1, 7)
	reader.want(isProtected, scsi.Write(1, 1, false), filled(8))
	reader.holds(1, 7)
	reader.replies(cdb("1a 08 3f 00 03"), "3b 00 90")
	reader.replies(cdb("5a 08 3f 00 000000 0004"), "003e 00 90")
	writer.replies(cdb("1a 08 3f 00 03"), "3b 00 10")
	reader.want(good, cdb("1b 00 00 00 00"), nil)
	writer.put(1, 9)
}

func TestReaderCopiesOutAndNotIn(t *testing.T) {
	protected, own := newDisk(t, Config{}), newDisk(t, Config{})
	connect(t, "writer", protected).put(3, 5)
	reader, targets := connectReader(t, protected, own), append(copyTarget(protected), copyTarget(own)...)
	reader.copies(good, targets, copySegment(0, 1, 1, 3, 4))
	connect(t, "other", own).holds(4, 5)
	for _, through := range []uint16{0, 1} {
		list := copyParameters(targets, copySegment(1, 0, 1, 0, 3))
		c := reader.command(cdb("83 00 0000000000000000 %08x", len(list)), list)
		c.LUN = scsi.EncodeLUN(through)
		reader.ends(reader.start(reader.admit(c)), isProtected)
	}
	reader.holds(3, 5)
}

func TestReadersResetLeavesOthersAlone(t *testing.T) {
	for function, notice := range map[Function]string{ResetLUN: wasReset, ResetTarget: "6/2900"} {
		d := newDisk(t, Config{})
		writer, third, reader := connect(t, "writer", d), connect(t, "third", d), connectReader(t, d)
		writer.want(good, cdb("16"), nil)
		waiting := writer.admit(writer.command(scsi.Write(0, 1, false), filled(1)))
		reader.wait(reader.manage(function))
		writer.ends(writer.start(waiting), good)
		writer.want(good, scsi.TestUnitReady(), nil)
		third.want(conflict, scsi.TestUnitReady(), nil)
		reader.want(notice, scsi.TestUnitReady(), nil)
	}
}

func TestWriteThatWaitsForItsDataIsRefusedOnceAccessIsReadOnly(t *testing.T) {
	luns := map[uint16]*Disk{0: newDisk(t, Config{})}
	h := connectMap(t, "a", luns)
	waiting := h.admit(h.command(scsi.Write(0, 1, false), filled(1)))
	h.SetAccess(luns, map[uint16]bool{0: true})
	h.ends(h.start(waiting), isProtected)
	h.SetAccess(luns, nil)
	h.want("6/2a01", scsi.TestUnitReady(), nil)
	h.holds(0, 0)
	h.put(0, 1)
}
