package lun

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

// fuzzIdentity is fixed, so that the seeds can name the disk.
var fuzzIdentity = Identity{Serial: "fuzz", NAA: unhex("60200000000000000000000000000001")}

type sample struct {
	cdb scsi.CDB
	out []byte
}

// samples has a command for every row of the table, and valid parameter lists.
func samples() []sample {
	var all []sample
	for _, o := range commandTable {
		s := sample{cdb: scsi.CDB{o.bits[0], o.serviceAction()}}
		all = append(all, s)
		for _, i := range []int{4, 8, 9, 13} {
			s.cdb[i] = o.bits[i] & 0x41
		}
		all = append(all, s)
	}
	unmapCDB, extents := unmapList([2]uint64{0, 1}, [2]uint64{2, 100})
	copying := copyParameters(copyTarget(&Disk{identity: fuzzIdentity, blockShift: 9}), append(copySegment(0, 0, 2, 0, 1), copySegment(0, 0, 2, 8, 0)...))
	move := unhex("%016x %016x 00 00 0001 00000028 45000024 %x00", 1, 2, "iqn.2026-01.test:b,i,0x800000000001")
	return append(all,
		sample{unmapCDB, extents},
		sample{cdb("83 00 0000000000000000 %08x", len(copying)), copying},
		sample{cdb("5f 07 00 0000 %08x", len(move)), move},
		sample{scsi.PersistentReserveOut(scsi.ActionPreemptAndAbort, scsi.ExclusiveAccess), scsi.AppendReserveOut(nil, 1, 1, false)},
		sample{cdb("15 10 0000 18"), unhex("00000008 00000000 00000200 0a0a 26 10 08 40 0000 ffff 0000")},
		sample{cdb("55 10 0000000000 001c"), unhex("0000000000000000 0812 %036x", 0)},
		sample{scsi.Write(0, 2, true), filled(7, 8)},
		sample{scsi.CompareAndWrite(0, 1), filled(1, 9)},
		sample{scsi.WriteSame16(1, 2, true), filled(0)},
		sample{scsi.InquiryVPD(scsi.VPDDeviceIdentification, 100), nil},
	)
}

// checkCommand sends a command to a disk that has data and a reservation. It
// must end, report no stale byte, and change nothing if it is refused.
func checkCommand(t *testing.T, s sample) {
	memory := newMemory(t)
	d := newDisk(t, Config{Queue: queueOf(t, memory), Identity: fuzzIdentity})
	h := registered(t, d, 1)[0]
	h.prout(good, scsi.ActionReserve, scsi.WriteExclusive, 1, 0)
	h.put(0, 1, 2, 3, 4)
	before := d.reservations.Load()

	c := h.do(s.cdb, s.out)
	if c.Length > MaxLongTransfer || len(c.AppendSense(nil)) > 126 {
		t.Fatalf("% x: %d bytes, and sense %x", s.cdb, c.Length, c.AppendSense(nil))
	}
	if c.Direction == scsi.DataIn && bytes.Contains(c.data(), []byte{stale, stale, stale, stale}) {
		t.Errorf("% x reports stale bytes", s.cdb)
	}
	if c.Status == scsi.StatusGood {
		return
	}
	if c.Direction == scsi.DataIn && c.Length != 0 {
		t.Errorf("% x failed, and has %d bytes", s.cdb, c.Length)
	}
	if d.reservations.Load() != before || d.settings.Load() != 0 {
		t.Errorf("% x ends in %s, but changed the disk's state", s.cdb, outcome(c))
	}
	h.holds(0, 1, 2, 3, 4, 0)
}

func FuzzCommand(f *testing.F) {
	for _, s := range samples() {
		f.Add(s.cdb[:], s.out)
	}
	f.Fuzz(func(t *testing.T, cdb, out []byte) {
		var s sample
		copy(s.cdb[:], cdb)
		if len(out) > 0 {
			s.out = out
		}
		checkCommand(t, s)
	})
}

func TestMutatedCommands(t *testing.T) {
	random, all := rand.New(rand.NewPCG(1, 2)), samples()
	withData := slices.DeleteFunc(slices.Clone(all), func(s sample) bool { return s.out == nil })
	mutate := func(b []byte) {
		if i := random.IntN(len(b)); random.IntN(2) == 0 {
			b[i] ^= 1 << random.IntN(8)
		} else {
			b[i] = []byte{0, 1, 0x7f, 0xff}[random.IntN(4)]
		}
	}
	for i := range 3000 {
		s := all[random.IntN(len(all))]
		if i%2 == 0 {
			s = withData[random.IntN(len(withData))]
			s.out = slices.Clone(s.out)
		}
		for range 1 + random.IntN(2) {
			if s.out != nil && random.IntN(4) > 0 {
				mutate(s.out)
			} else {
				mutate(s.cdb[1:])
			}
		}
		t.Run("", func(t *testing.T) { checkCommand(t, s) })
	}
}
