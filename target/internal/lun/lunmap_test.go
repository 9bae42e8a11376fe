package lun

import (
	"reflect"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/scsi"
)

const (
	lunsChanged = "6/3f0e"
	resized     = "6/2a09"
	noMedium    = "2/0403"
)

func TestDiskWithoutBackendIsNotReady(t *testing.T) {
	absent, present := newDisk(t, Config{Queue: queueOf(t, nil)}), newDisk(t, Config{})
	h := connect(t, "a", absent)
	h.replies(scsi.InquiryVPD(scsi.VPDSerialNumber, 4), "00 80 0014")
	for _, c := range []scsi.CDB{scsi.TestUnitReady(), scsi.ReadCapacity10(), scsi.ReadCapacity16(32), scsi.Read(0, 0), scsi.SynchronizeCache()} {
		h.want(noMedium, c, nil)
	}
	h.SetDisks(map[uint16]*Disk{0: present})
	h.writes("6/2900")
	h.writes(resized)
	h.writes(good)
}

func TestResize(t *testing.T) {
	d := newDisk(t, Config{})
	h := connect(t, "a", d)
	late := h.admit(h.command(scsi.Write(8, 1, false), filled(1)))
	d.Resize(4096 + 511)
	h.ends(h.start(late), outOfRange)
	h.writes(resized)
	h.replies(scsi.ReadCapacity10(), "00000007 00000200")

	d.Resize(diskSize)
	h.writes(resized)
	h.holds(8, 0)
	h.put(diskBlocks-1, 1)
	if d.Size() != diskSize {
		t.Errorf("the size is %d", d.Size())
	}
}

func TestAddingALUNTellsTheOthers(t *testing.T) {
	a, b, c := newDisk(t, Config{}), newDisk(t, Config{}), newDisk(t, Config{})
	h := connect(t, "a", a, b)
	h.SetDisks(map[uint16]*Disk{0: a, 1: b})
	h.writes(good)
	h.SetDisks(map[uint16]*Disk{0: a, 1: b, 300: c})
	h.writes(lunsChanged)
	h.replies(scsi.ReportLUNs(4), "00000018")
	for _, h.lun = range []uint16{0, 1, 300} {
		h.writes(good) // REPORT LUNS cleared the unit attention of every LUN.
	}
}

// closing closes d in the background, and checks that this has to wait.
func closing(t *testing.T, d *Disk) <-chan struct{} {
	closed := make(chan struct{})
	go func() {
		d.Close()
		close(closed)
	}()
	select {
	case <-closed:
		t.Fatal("the disk closed while it was in use")
	case <-time.After(10 * time.Millisecond):
	}
	return closed
}

func TestRemovingALUNAbortsItsCommands(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	kept := newDisk(t, Config{})
	h := connect(t, "a", d, kept)
	h.want(good, reserve6, nil)
	stalled := h.fill(s)
	queued := h.send(scsi.Write(1, 1, false), filled(2))
	unstarted := h.admit(h.command(scsi.Write(3, 1, false), filled(2)))

	h.SetDisks(map[uint16]*Disk{1: kept})
	h.ends(queued, aborted)
	h.writes(noSuchLUN)
	h.lun = 1
	h.writes(lunsChanged)
	h.writes(good)
	s.end()
	for _, c := range stalled {
		h.ends(c, aborted)
	}
	closed := closing(t, d)
	h.Withdraw(unstarted)
	<-closed
	if outcome(unstarted) != aborted || d.Reservations().Type != "" {
		t.Errorf("unstarted command: %s; %+v", outcome(unstarted), d.Reservations())
	}
}

func TestRemovedDiskWaitsForACopyToIt(t *testing.T) {
	destination, s := stalledDisk(t, "write")
	defer s.end()
	source := newDisk(t, Config{})
	h := connect(t, "a", source, destination)
	c := h.sendCopy(copyParameters(append(copyTarget(source), copyTarget(destination)...), copySegment(0, 1, 1024, 0, 0)))
	s.await(1)
	h.SetDisks(map[uint16]*Disk{0: source})
	closed := closing(t, destination)
	s.end()
	h.ends(c, "a/0d01")
	<-closed
}

func TestResetWaitsForTheFormerVolumeOfADisk(t *testing.T) {
	former, s := stalledDisk(t, "write")
	defer s.end()
	current := newDisk(t, Config{Replaces: former})
	writer, other := connect(t, "a", former), connect(t, "b", current)
	write := writer.send(scsi.Write(0, 1, false), filled(1))
	s.await(1)
	writer.SetDisks(map[uint16]*Disk{0: current})
	reset := other.manage(ResetLUN)
	other.pending(reset)
	s.end()
	other.wait(reset)
	writer.ends(write, aborted)
}

func TestReservationSummary(t *testing.T) {
	d := newDisk(t, Config{})
	registered(t, d, 2)[1].prout(good, scsi.ActionReserve, scsi.WriteExclusive, 2, 0)
	want := ReservationSummary{Type: "write-exclusive", Holder: "iqn.2026-01.test:2", Registrations: []Registrant{
		{"iqn.2026-01.test:1", "800000000001", "0x1", false},
		{"iqn.2026-01.test:2", "800000000001", "0x2", true},
	}}
	if got := d.Reservations(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}
