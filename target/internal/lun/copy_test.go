package lun

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

func copyTarget(d *Disk) []byte {
	return unhex("e4 00 0000 01030010 %x 00000000 00 %06x", d.identity.NAA, d.blockSize())
}

func copySegment(from, to, blocks, source, destination int) []byte {
	return unhex("02 00 0018 %04x %04x 0000 %04x %016x %016x", from, to, blocks, source, destination)
}

func copyParameters(targets, segments []byte) []byte {
	return slices.Concat(unhex("07 00 %04x 00000000 %08x 00000000", len(targets), len(segments)), targets, segments)
}

func (h *host) sendCopy(list []byte) *Command {
	return h.send(cdb("83 00 0000000000000000 %08x", len(list)), list)
}

func (h *host) copies(want string, targets, segments []byte) *Command {
	h.t.Helper()
	return h.ends(h.sendCopy(copyParameters(targets, segments)), want)
}

func TestCopyBetweenDisks(t *testing.T) {
	small, large := newDisk(t, Config{}), newDisk(t, Config{BlockSize: 4096})
	h := connect(t, "a", small, large)
	status := cdb("84 00 07 00000000000000 000000ff")
	targets := append(copyTarget(small), copyTarget(large)...)
	h.put(3, 1, 2, 3, 4, 5, 6, 7, 8)
	h.want(invalidCDB, status, nil)
	h.copies(good, targets, append(copySegment(0, 1, 8, 3, 9), copySegment(1, 0, 1, 9, 100)...))
	h.holds(99, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0)
	h.replies(status, "00000008 01 0002 00 00002000")
	h.want(invalidCDB, status, nil)
	h.copies("a/260a", targets, copySegment(0, 1, 7, 3, 9))
	h.replies(cdb("84 03 00 00000000000000 00000014"), "0000002a 01000000 0008 0040 00000800 02000000")
}

func TestOverlappingCopy(t *testing.T) {
	d := newDisk(t, Config{})
	h := connect(t, "a", d)
	data := make([]byte, 1000*512)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	h.want(good, scsi.Write(10, 1000, false), data)
	for _, move := range [][2]int{{10, 13}, {13, 2}} {
		h.copies(good, copyTarget(d), copySegment(0, 0, 1000, move[0], move[1]))
		if !bytes.Equal(h.get(scsi.Read(uint64(move[1]), 1000)), data) {
			t.Errorf("the copy from %d to %d is wrong", move[0], move[1])
		}
	}
}

func TestCopyHasOnlyItsInitiatorsRights(t *testing.T) {
	own, foreign, shared, readOnly := newDisk(t, Config{}), newDisk(t, Config{}), newDisk(t, Config{}), newDisk(t, Config{ReadOnly: true})
	a, b := connect(t, "a", own, shared, readOnly), connect(t, "b", shared, foreign)
	a.put(0, 1)
	b.want(good, reserve6, nil)
	for other, want := range map[*Disk][2]string{foreign: {"a/0d02", "a/0d02"}, shared: {conflict, conflict}, readOnly: {"7/2700", good}} {
		targets := append(copyTarget(own), copyTarget(other)...)
		a.copies(want[0], targets, copySegment(0, 1, 1, 0, 0))
		a.copies(want[1], targets, copySegment(1, 0, 1, 0, 5))
	}
	b.holds(0, 0)
}

func TestBadCopyListChangesNothing(t *testing.T) {
	d := newDisk(t, Config{})
	h := connect(t, "a", d)
	h.put(0, 1)
	target, valid := copyTarget(d), copySegment(0, 0, 1, 0, 1)
	h.copies("5/2606", bytes.Repeat(target, maxCopyTargets+1), valid)
	h.copies("5/2608", target, bytes.Repeat(valid, maxCopySegments+1))
	h.copies("5/2607", append([]byte{0xe0}, target[1:]...), valid)
	h.copies("5/2609", target, slices.Concat(valid, []byte{0x0a}, valid[1:]))
	h.copies(badLength, target, slices.Concat(valid, valid[:27]))
	h.copies("a/0804", target, slices.Concat(valid, copySegment(0, 1, 1, 0, 1)))
	if c := h.copies("a/0000", target, slices.Concat(valid, copySegment(0, 0, 2, 0, diskBlocks-1))); senseOf(c).CommandSpecific != 1 {
		t.Errorf("segment %d is blamed", senseOf(c).CommandSpecific)
	}
	list := copyParameters(target, valid)
	for n := 1; n < len(list); n++ {
		h.ends(h.sendCopy(list[:n]), badLength)
	}
	h.holds(0, 1, 0)
}

func TestAbortEndsACopyThatOnlyWaitsForAnotherDisk(t *testing.T) {
	source := newDisk(t, Config{})
	destination, s := stalledDisk(t, "write")
	defer s.end()
	h := connect(t, "a", source, destination)
	connect(t, "b", destination).send(scsi.Write(0, 1, false), filled(1))
	s.await(1)
	c := h.sendCopy(copyParameters(append(copyTarget(source), copyTarget(destination)...), copySegment(0, 1, 1, 0, 0)))
	h.pending(c)
	h.Abort(c)
	h.ends(c, silent)
}

func TestResetWaitsForACopyToAnotherDisk(t *testing.T) {
	source := newDisk(t, Config{})
	destination, s := stalledDisk(t, "write")
	defer s.end()
	h := connect(t, "a", source, destination)
	c := h.sendCopy(copyParameters(append(copyTarget(source), copyTarget(destination)...), copySegment(0, 1, 2048, 0, 0)))
	s.await(1)
	reset := h.manage(ResetLUN)
	h.pending(reset)
	s.end()
	h.wait(reset)
	h.ends(c, silent)
	if len(s.arrivals) > 0 {
		t.Error("the copy went on")
	}
}
