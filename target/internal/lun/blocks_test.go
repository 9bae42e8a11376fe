package lun

import (
	"bytes"
	"fmt"
	"sync"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

// eachBackend runs a test inline, with every optional interface, and on workers, with none.
func eachBackend(t *testing.T, test func(*testing.T, *Disk)) {
	t.Run("memory", func(t *testing.T) { test(t, newDisk(t, Config{})) })
	t.Run("plain", func(t *testing.T) { test(t, newDisk(t, Config{Queue: queueOf(t, plain(newMemory(t)))})) })
}

func TestReadsAndWritesOfEveryLength(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		h := connect(t, "a", d)
		for i, forms := range [][2]string{
			{"0a %06x 02", "08 %06x 02"},
			{"2a 18 %08x 00 0002", "28 18 %08x 00 0002"},
			{"aa 00 %08x 00000002", "a8 00 %08x 00000002"},
			{"8a 08 %016x 00000002", "88 00 %016x 00000002"},
			{"2e 02 %08x 00 0002", "28 00 %08x 00 0002"},
			{"ae 00 %08x 00000002", "28 00 %08x 00 0002"},
			{"8e 12 %016x 00000002", "28 00 %08x 00 0002"},
		} {
			lba, data := diskBlocks-2-10*i, filled(byte(i+1), byte(i+101))
			h.want(good, cdb(forms[0], lba), data)
			h.holds(uint64(lba-1), 0, byte(i+1), byte(i+101))
			h.replies(cdb(forms[1], lba), fmt.Sprintf("%x", data))
			h.want(outOfRange, cdb(forms[0], diskBlocks-1), data)
			h.want(outOfRange, cdb(forms[1], diskBlocks-1), nil)
		}
		if n := len(h.get(cdb("08 000000 00"))); n != 256*512 {
			t.Errorf("READ(6) of no blocks read %d bytes", n)
		}
		h.replies(scsi.Read(0, 0), "")
		h.get(scsi.Read(1, MaxTransfer/512))
		h.want(good, cdb("91 02 %016x 00000001", 5), nil)
		h.want(good, cdb("34 00 00000000 00 0000"), nil)
		h.want(good, cdb("90 02 %016x 00000010", 5), nil)
	})
}

func TestBadCDBs(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	for text, want := range map[string]string{
		"04":                              badOpcode,
		"48":                              badOpcode, // SANITIZE
		"9c":                              badOpcode, // WRITE ATOMIC
		"9e 1f":                           invalidCDB,
		"28 20 00000000 00 0001":          invalidCDB, // protection
		"28 00 00000000 00 0001 04":       invalidCDB, // NACA
		"2e 00 00000000 00 0801":          invalidCDB, // more than MaxTransfer
		"88 00 ffffffffffffffff 00000002": outOfRange,
		"88 00 0080000000000000 00000001": outOfRange, // wraps, in bytes
		"28 00 00020001 00 0000":          outOfRange,
		"35 00 00020000 00 0001":          outOfRange,
		"34 00 00020000 00 0000":          outOfRange,
		"2f 04 00000000 00 0001":          invalidCDB,
		"9e 12 0000000000020000 00000018": outOfRange,
		"25 00 00000001":                  invalidCDB,
		"12 00 80 00ff":                   invalidCDB,
		"12 01 42 00ff":                   invalidCDB,
		"1a 00 07 00 ff":                  invalidCDB,
		"1a 00 08 01 ff":                  invalidCDB,
		"1a 00 c8 00 ff":                  "5/3900",
		"a0 00 03 000000 00001000":        invalidCDB,
		"1b 00 0000 02":                   invalidCDB,
		"1b 00 0000 31":                   invalidCDB,
		"37 00 07 00000000 0010":          invalidCDB,
		"2a 00 00000000 00 0001":          "5/0e03", // flagged as a read
	} {
		if c := h.do(cdb("%s", text), nil); outcome(c) != want || c.Length != 0 && c.Direction != scsi.NoData {
			t.Errorf("%s: got %s with %d bytes, want %s", text, outcome(c), c.Length, want)
		}
	}
	if got := senseOf(h.do(cdb("28 40"), nil)).Field; got != scsi.CDBField(1, 6) {
		t.Errorf("the field pointer is %x", got)
	}
	h.want(good, cdb("00 00000000 00 ffffffffffffffffffff"), nil) // past its end, a CDB may hold anything
	c := h.command(scsi.TestUnitReady(), nil)
	c.Attribute = scsi.TaskACA
	h.ends(h.admit(c), "5/4900")
}

func TestShortWriteStoresWholeBlocksOnly(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		h := connect(t, "a", d)
		h.put(0, 1, 1, 1)
		if c := h.want(good, scsi.Write(0, 3, false), filled(2, stale, stale)[:512]); c.Length != 3*512 {
			t.Errorf("the write calls for %d bytes", c.Length)
		}
		h.want(good, scsi.Write(1, 1, false), []byte{})
		h.holds(0, 2, 1, 1)
	})
}

func TestVerify(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.put(300, 7, 7, 8)
	h.want(good, cdb("2f 00 00000000 00 0800"), nil)
	h.want(good, cdb("af 02 0000012c 00000003"), filled(7, 7, 8))
	h.want(good, cdb("8f 06 %016x 00000002", 300), filled(7))
	h.want(miscompared, cdb("8f 06 %016x 00000003", 300), filled(7))
	h.want(invalidCDB, cdb("af 02 0000012c 00000003"), filled(7, 7))
	if s := senseOf(h.want(miscompared, cdb("2f 02 00000000 00 012d"), make([]byte, 301*512))); !s.HasInformation || s.Information != 300*512 {
		t.Errorf("the miscompare is at %d", s.Information)
	}
}

func TestCompareAndWrite(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.want(good, scsi.CompareAndWrite(4, 2), filled(0, 0, 1, 2))
	wrong := filled(1, 2, 3, 3)
	wrong[700]++
	if s := senseOf(h.want(miscompared, scsi.CompareAndWrite(4, 2), wrong)); s.Information != 700 {
		t.Errorf("the miscompare is at %d", s.Information)
	}
	h.want(invalidCDB, scsi.CompareAndWrite(4, 1), filled(1))
	h.want(invalidCDB, scsi.CompareAndWrite(4, 0), filled(1, 2))
	h.want(good, scsi.CompareAndWrite(4, 0), nil)
	h.want(good, cdb("8b 08 %016x 00000002", 5), filled(0x11, 0x30)) // ORWRITE
	h.holds(4, 1, 0x13, 0x30, 0)
}

// Hosts count up in two blocks that straddle a region boundary, and check that
// no read sees one block changed without the other.
func TestCompareAndWriteIsAtomic(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		const hosts, steps, lba = 4, 60, 1<<20/512 - 1
		var running sync.WaitGroup
		for i := range hosts {
			h := connect(t, fmt.Sprint(i), d)
			running.Go(func() {
				for won := 0; won < steps; {
					b := h.do(scsi.Read(lba, 2), nil).Data
					if !bytes.Equal(b, filled(b[0], b[0])) {
						t.Error("torn read")
						return
					}
					if outcome(h.do(scsi.CompareAndWrite(lba, 2), filled(b[0], b[0], b[0]+1, b[0]+1))) == good {
						won++
					}
				}
			})
		}
		running.Wait()
		connect(t, "reader", d).holds(lba, hosts*steps, hosts*steps)
	})
}

func TestWriteWaitsForCompareAndWrite(t *testing.T) {
	d, s := stalledDisk(t, "read")
	defer s.end()
	a, b := connect(t, "a", d), connect(t, "b", d)
	first := a.send(scsi.CompareAndWrite(8, 1), filled(0, 1))
	s.await(1)
	overlapping := b.send(scsi.Write(7, 2, false), filled(2, 2))
	b.put(9, 3)
	b.pending(overlapping)
	s.end()
	a.ends(first, good)
	b.ends(overlapping, good)
	a.holds(7, 2, 2, 3)
}

func TestWriteSame(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		h := connect(t, "a", d)
		h.want(good, scsi.WriteSame16(1, 1000, false), filled(5))
		h.want(good, cdb("41 00 00000002 00 0001"), filled(0))
		h.want(good, cdb("93 01 %016x 00000001", 4), nil) // NDOB
		h.holds(0, 0, 5, 0, 5, 0, 5)
		h.holds(1000, 5, 0)
		h.want(invalidCDB, scsi.WriteSame16(diskBlocks-3, 0, false), filled(6))
		h.want(good, scsi.WriteSame16(diskBlocks-2, 2, false), filled(6))
		h.holds(diskBlocks-3, 0, 6, 6)
		h.want(invalidCDB, scsi.WriteSame16(0, 0, false), filled(6))
		h.want(invalidCDB, scsi.WriteSame16(0, maxWriteSameBlocks+1, false), filled(6))
		h.want(invalidCDB, scsi.WriteSame16(0, 2, false), filled(6, 6))
		h.want(invalidCDB, cdb("93 18 %016x 00000001", 0), filled(0)) // ANCHOR
		h.holds(0, 0, 5)
	})
}

func unmapList(extents ...[2]uint64) (scsi.CDB, []byte) {
	b := unhex("%04x %04x 00000000", 6+16*len(extents), 16*len(extents))
	for _, e := range extents {
		b = append(b, unhex("%016x %08x 00000000", e[0], e[1])...)
	}
	return scsi.Unmap(uint16(len(b))), b
}

func TestThinProvisioning(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	unmaps := func(want string, extents ...[2]uint64) {
		t.Helper()
		cdb, list := unmapList(extents...)
		h.want(want, cdb, list)
	}
	h.want(good, scsi.WriteSame16(0, 1024, true), filled(9)) // not zeros, so not unmapped
	unmaps(outOfRange, [2]uint64{0, 1}, [2]uint64{diskBlocks, 1})
	unmaps(invalidList, make([][2]uint64, maxUnmapDescriptors+1)...)
	whole := make([][2]uint64, maxUnmapBytes/diskSize+1)
	for i := range whole {
		whole[i][1] = diskBlocks
	}
	unmaps(invalidList, whole...)
	_, list := unmapList([2]uint64{0, 1})
	h.want(badLength, scsi.Unmap(7), list[:7])
	h.want(badLength, scsi.Unmap(23), list[:23])
	h.want(badLength, scsi.Unmap(24), list[:23])
	h.want(good, scsi.Unmap(0), nil)
	h.holds(0, 9, 9)

	unmaps(good, [2]uint64{1, 2}, [2]uint64{diskBlocks, 0}, [2]uint64{255, 129})
	h.want(good, scsi.WriteSame16(384, 128, true), filled(0))
	h.holds(0, 9, 0, 0, 9)
	h.holds(254, 9, 0, 0)
	h.replies(scsi.GetLBAStatus(3, 1000), fmt.Sprintf("00000044 00000000"+
		"%016x %08x 00000000 %016x %08x 01000000 %016x %08x 00000000 %016x %08x 01000000",
		3, 253, 256, 256, 512, 512, 1024, diskBlocks-1024))
	h.replies(scsi.GetLBAStatus(300, 24), fmt.Sprintf("00000014 00000000 %016x %08x 01000000", 300, 212))
}

func TestFullyProvisionedDiskOffersNoUnmap(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, backend.NewNull(1<<42))}))
	h.want(badOpcode, scsi.Unmap(0), nil)
	h.want(invalidCDB, scsi.WriteSame16(0, 1, true), filled(0))
	h.replies(cdb("a3 0c 01 42 0000 00001000"), "00 01 0000")
	h.replies(scsi.InquiryVPD(scsi.VPDProvisioning, 255), "00 b2 0004 00000000")
	h.replies(scsi.ReadCapacity10(), "ffffffff 00000200")
	h.replies(scsi.ReadCapacity16(16), "00000001ffffffff 00000200 00000000")
	h.replies(scsi.GetLBAStatus(0, 24), "00000014 00000000 0000000000000000 ffffffff 00000000")
}

func TestLargeBlocks(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{BlockSize: 4096}))
	h.replies(scsi.ReadCapacity10(), "00003fff 00001000")
	block := bytes.Repeat([]byte{3}, 4096)
	h.want(good, scsi.Write(0x3fff, 1, false), block)
	h.replies(scsi.Read(0x3fff, 1), fmt.Sprintf("%x", block))
	h.want(outOfRange, scsi.Read(0x4000, 1), nil)
	h.want(invalidCDB, scsi.CDB{byte(scsi.OpVerify10), 7: 1, 8: 1}, nil)
	h.want(good, scsi.CompareAndWrite(0, 128), make([]byte, MaxTransfer))
	h.want(invalidCDB, scsi.CompareAndWrite(0, 129), make([]byte, 129*2*4096))
}

func TestReadOnlyDisk(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{ReadOnly: true}))
	for _, code := range []string{"0a", "2a", "aa", "8a", "2e", "ae", "8e", "89", "8b", "41", "93", "42"} {
		h.want("7/2700", cdb("%s", code), filled(1))
	}
	h.want(good, scsi.SynchronizeCache(), nil)
	h.holds(0, 0)
	if header := h.get(scsi.ModeSense6(scsi.ModeAllPages, 4)); header[2]&0x80 == 0 {
		t.Errorf("the mode header is %x", header)
	}
}

// forgetful is a backend whose discards do nothing.
type forgetful struct{ backend.Backend }

func (forgetful) Discard(int64, int64) error     { return nil }
func (forgetful) Properties() backend.Properties { return backend.Properties{DiscardKeepsData: true} }

func TestDiscardThatKeepsDataPromisesNoZeros(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, forgetful{newMemory(t)})}))
	h.replies(scsi.InquiryVPD(scsi.VPDProvisioning, 8), "00 b2 0004 00 e0 02 00")
	if flags := h.get(scsi.ReadCapacity16(32))[14]; flags != 0x80 {
		t.Errorf("READ CAPACITY has the flags %#x", flags)
	}
	h.put(0, 1)
	h.want(good, scsi.WriteSame16(0, 1, true), filled(0))
	h.holds(0, 0)
}

func TestUnmapOfExtentsThatTouch(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.put(0, 1, 1, 1, 1, 1, 1, 1, 1, 1)
	unmap, list := unmapList([2]uint64{7, 1}, [2]uint64{4, 2}, [2]uint64{2, 1}, [2]uint64{1, 3})
	h.want(good, unmap, list)
	h.holds(0, 1, 0, 0, 0, 0, 0, 1, 0, 1)
}
