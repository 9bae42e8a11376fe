package lun

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

// sharedStorage is storage that servers in this process share. It tests the disk's
// side of backend.Shared; test/ceph tests a real one.
type sharedStorage struct {
	backend.Backend
	mu        sync.Mutex
	observers []func(backend.View)
	active    int
	record    []byte
	refusal   error
}

type sharingServer struct {
	*sharedStorage
	number int
}

func (c *sharedStorage) show(from int, note []byte) {
	for i, observe := range c.observers {
		view := backend.View{Servers: len(c.observers), Self: i + 1, Active: c.active, Size: c.Size(), Record: c.record}
		if i+1 != from {
			view.Note = note
		}
		observe(view)
	}
}

func (*sharingServer) ID() string { return "shared" }

func (s *sharingServer) Join(_ string, observe func(backend.View)) (func(), error) {
	s.observers = append(s.observers, observe)
	s.number = len(s.observers)
	s.show(0, nil)
	return func() {}, nil
}

func (s *sharingServer) TakeOver() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusal == nil {
		s.active = s.number
		s.show(0, nil)
	}
	return s.refusal
}

func (s *sharingServer) Update(change func([]byte) ([]byte, []byte, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next, note, err := change(s.record)
	if err == nil {
		s.record = next
		s.show(s.number, note)
	}
	return err
}

// twoServers returns an active disk and one that stands by.
func twoServers(t *testing.T, b backend.Backend) (c *sharedStorage, first, second *Disk) {
	c = &sharedStorage{Backend: b, active: 1}
	return c, newDisk(t, Config{Queue: queueOf(t, &sharingServer{sharedStorage: c})}), newDisk(t, Config{Queue: queueOf(t, &sharingServer{sharedStorage: c})})
}

const (
	standsBy      = "2/040b"
	accessChanged = "6/2a06"
)

func (h *host) setsGroups(want, descriptors string) {
	h.t.Helper()
	list := unhex("00000000 %s", descriptors)
	h.want(want, cdb("a4 0a 00000000 %08x", len(list)), list)
}

func TestServersAreOneDiskWithTwoPorts(t *testing.T) {
	c, first, second := twoServers(t, newMemory(t))
	own := newDisk(t, Config{Queue: queueOf(t, &sharingServer{sharedStorage: c}), IdentitySet: true})
	if a, b := first.Identity(), second.Identity(); a.Serial != b.Serial || !slices.Equal(a.NAA, b.NAA) || a.Serial == own.Identity().Serial {
		t.Errorf("identities: %v, %v, and the one that was set: %v", a, b, own.Identity())
	}
	h := connect(t, "a", second)
	if page := h.get(scsi.InquiryVPD(scsi.VPDDeviceIdentification, 1024)); !bytes.Contains(page, unhex("51940004 00000002 51950004 00000002")) {
		t.Errorf("the second server's designators are %x", page)
	}
	if tpgs := h.get(scsi.Inquiry(96))[5] & 0x30; tpgs != 0x30 {
		t.Errorf("TPGS is %#x", tpgs)
	}
	h.replies(scsi.ReportTargetPortGroups(28), "00000024 00050001 00000001 00000001 02050002 00000001 00000002")
	h.get(scsi.ReadCapacity16(32))
	for _, refused := range []scsi.CDB{scsi.TestUnitReady(), scsi.Read(0, 1), scsi.SynchronizeCache(), reserve6} {
		h.want(standsBy, refused, nil)
	}
}

func TestTakeOver(t *testing.T) {
	c, first, second := twoServers(t, newMemory(t))
	a, b, other := connect(t, "a", first), connect(t, "b", second), connect(t, "c", second)
	a.put(0, 7)
	a.want(good, reserve6, nil)
	late := a.admit(a.command(scsi.Write(0, 1, false), filled(8)))

	for _, bad := range []string{"00000001", "00000003", "00000000", "01000002", "02000001", "00000002 02000002"} {
		b.setsGroups(invalidList, bad)
	}
	b.setsGroups(badLength, "0000")
	b.setsGroups(good, "02000002")
	c.refusal = errors.New("refused")
	b.setsGroups("4/670a", "00000002")
	b.writes(standsBy)

	c.refusal = nil
	b.setsGroups(good, "02000001 00000002")
	a.ends(a.start(late), standsBy)
	b.holds(0, 7)
	other.writes(accessChanged)
	for _, want := range []string{wasReset, accessChanged, standsBy} {
		a.writes(want)
	}
}

func TestPreemptThroughAStandbyEndsTheVictimsCommands(t *testing.T) {
	stalled, s := stalledBackend(t, "write")
	defer s.end()
	_, first, second := twoServers(t, stalled)
	victim, fencer := connect(t, "a", first), connect(t, "b", second)
	victim.prout(good, scsi.ActionRegister, 0, 0, 1)
	victim.prout(good, scsi.ActionReserve, scsi.WriteExclusive, 1, 0)
	fencer.setsGroups(conflict, "00000002")
	fencer.prout(good, scsi.ActionRegister, 0, 0, 2)
	write := victim.send(scsi.Write(0, 1, false), filled(1))
	s.await(1)

	preempt := fencer.send(scsi.PersistentReserveOut(scsi.ActionPreemptAndAbort, scsi.WriteExclusive), scsi.AppendReserveOut(nil, 2, 1, false))
	fencer.pending(preempt)
	s.end()
	fencer.ends(preempt, good)
	victim.ends(write, aborted)
	victim.writes(wasPreempted)
	victim.writes(conflict)
	victim.replies(readKeys, "00000003 00000008 0000000000000002")
}

func TestUnreadableSharedReservationsKeepEveryoneOut(t *testing.T) {
	c, first, _ := twoServers(t, newMemory(t))
	h := connect(t, "a", first)
	for _, record := range []string{`{"version":2}`, `{`, `{"version":1,"reservations":{"type":1}}`} {
		c.record = []byte(record)
		c.show(0, nil)
		h.writes(noMedium)
	}
	c.record = nil
	c.show(0, nil)
	h.writes(good)
}
