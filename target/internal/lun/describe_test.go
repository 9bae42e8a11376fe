package lun

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

func TestInquiry(t *testing.T) {
	id := Identity{Serial: "S1", NAA: unhex("3000000000000001")}
	h := connect(t, "a", newDisk(t, Config{Identity: id}))
	h.replies(scsi.Inquiry(36), fmt.Sprintf("00 00 06 12 5b 18 00 02 %x", "GOISER  DISK            0001"))
	h.replies(scsi.Inquiry(0), "")
	h.replies(scsi.InquiryVPD(scsi.VPDSupportedPages, 255), "00 00 0008 00 80 83 86 8f b0 b1 b2")
	h.replies(scsi.InquiryVPD(scsi.VPDSerialNumber, 255), "00 80 0002 5331")
	h.replies(scsi.InquiryVPD(scsi.VPDDeviceIdentification, 255), fmt.Sprintf(
		"00 83 006e 01030008 %x 0201000a %x 51940004 00000001 51950004 00000001 53980024 %x00000000 53a80018 %x00",
		id.NAA, "GOISER  S1", targetName+",t,0x0001", targetName))
	h.replies(scsi.InquiryVPD(scsi.VPDBlockLimits, 44), fmt.Sprintf(
		"00 b0 003c 01 ff 0001 00000800 00000800 00000000 00100000 00000100 %08x 80000000 000000000000ffff", os.Getpagesize()/512))
	h.replies(scsi.InquiryVPD(scsi.VPDBlockCharacteristics, 6), "00 b1 003c 0001")
	h.replies(scsi.InquiryVPD(scsi.VPDProvisioning, 255), "00 b2 0004 00 e4 02 00")
	for _, page := range h.get(scsi.InquiryVPD(scsi.VPDSupportedPages, 255))[4:] {
		if b := h.get(scsi.InquiryVPD(scsi.VPDPage(page), 0xffff)); b[1] != page || int(be.Uint16(b[2:])) != len(b)-4 {
			t.Errorf("page %#x is %x", page, b)
		}
	}
}

func TestSmallReports(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.replies(scsi.ReadCapacity16(16), "000000000001ffff 00000200 0000 c000")
	h.replies(scsi.ReportTargetPortGroups(255), "0000000c 00 01 0001 000000 01 00000001")
	h.replies(cdb("a3 2a 00000000 000000ff"), "00000010 10000000 00 01 0001 000000 01 00000001")
	h.replies(cdb("a3 0d 00000000 000000ff"), "da 000000")
	h.replies(cdb("37 00 1d 00000000 00ff"), "00 1d 0000")
	h.replies(cdb("b7 0b 00000000 000000ff"), "00 0b 0000 00000000")
	h.replies(scsi.RequestSense(14), "70 00 00 00000000 0a 00000000 0000")
	h.want(good, cdb("1d 04"), nil)
	h.want(good, cdb("1e 000000 01"), nil)
}

func TestLUNMap(t *testing.T) {
	small := newDisk(t, Config{Queue: queueOf(t, backend.NewNull(1024))})
	h := connectMap(t, "a", map[uint16]*Disk{1: newDisk(t, Config{}), 300: small})
	h.replies(scsi.ReportLUNs(4096), "00000010 00000000 0001000000000000 012c000000000000")
	h.replies(scsi.ReportLUNs(4), "00000010")
	h.replies(scsi.Inquiry(1), "7f")
	h.replies(cdb("03 01 0000 ff"), "72 05 2500 00000000")
	h.want(noSuchLUN, scsi.TestUnitReady(), nil)
	h.want(noSuchLUN, scsi.InquiryVPD(scsi.VPDSerialNumber, 255), nil)
	if done, exists := h.Manage(h.command(scsi.CDB{}, nil), ResetLUN); !done || exists {
		t.Error("reset a LUN that does not exist")
	}
	h.lun = 300
	h.replies(scsi.ReadCapacity10(), "00000001 00000200")
}

func TestBothAddressesOfALUNReachItsDisk(t *testing.T) {
	luns := map[uint16]*Disk{}
	for _, lun := range []uint16{0, 44, 255, 256, 300, scsi.MaxLUN} {
		luns[lun] = newDisk(t, Config{Queue: queueOf(t, backend.NewNull(512*(int64(lun)+1)))})
	}
	h := connectMap(t, "a", luns)
	for listed := h.get(scsi.ReportLUNs(4096))[8:]; len(listed) > 0; listed = listed[8:] {
		lun := be.Uint16(listed)
		for _, address := range []uint64{be.Uint64(listed), uint64(0x4000|lun) << 48} {
			c := h.command(scsi.ReadCapacity10(), nil)
			c.LUN = address
			if last := be.Uint32(h.ends(h.start(h.admit(c)), good).Data); last != uint32(lun) {
				t.Errorf("the address %#x reaches LUN %d, want %d", address, last, lun)
			}
		}
	}
}

// Whatever is listed must be accepted, and nothing else.
func TestReportedOperationsAreTheAcceptedOnes(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, plain(newMemory(t)))}))
	listed := map[byte]bool{}
	for b := h.get(cdb("a3 0c 80 00 0000 00010000"))[4:]; len(b) > 0; b = b[20:] {
		code, action := b[0], b[3]
		listed[code] = true
		one := h.get(cdb("a3 0c 03 %02x %04x 00001000", code, action))
		if one[1] != 3 || one[3] != b[7] || len(one) != 4+int(b[7]) || one[4] != code {
			t.Errorf("%02x/%02x is described as %x", code, action, one)
		}
		if c := h.do(scsi.CDB{code, action}, nil); c.Status == scsi.StatusCheckCondition && senseOf(c).Field == scsi.CDBField(1, 4) {
			t.Errorf("%02x/%02x is listed, but refused", code, action)
		}
	}
	for code := range 256 {
		if refused := outcome(h.do(scsi.CDB{byte(code)}, nil)) == badOpcode; refused == listed[byte(code)] {
			t.Errorf("%02x: listed %v, refused %v", code, listed[byte(code)], refused)
		}
	}
	h.replies(cdb("a3 0c 01 28 0000 00001000"), "00 03 000a 28 1a ffffffff 3f ffff 00")
	h.want(invalidCDB, cdb("a3 0c 01 9e 0010 00001000"), nil)
	h.want(invalidCDB, cdb("a3 0c 02 28 0000 00001000"), nil)
}

// flip changes bits of a mode page, the way an initiator does.
func (h *host) flip(want string, page scsi.ModePage, index int, mask byte) {
	h.t.Helper()
	list := h.get(cdb("1a 00 %02x 00 ff", byte(page)))
	list[0] = 0
	list[12+index] ^= mask
	h.want(want, cdb("15 10 0000 %02x", len(list)), list)
}

func TestModeSense(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.replies(cdb("1a 00 0a 00 ff"), "17 00 10 08 00020000 00000200 0a0a 22 10 00 40 0000 ffff 0000")
	h.replies(cdb("1a 08 4a 00 ff"), "0f 00 10 00 0a0a 04 00 08 00 0000 0000 0000")
	h.replies(cdb("5a 10 08 00 000000 001b"), "002a 00 10 01 00 0010 0000000000020000 0000000000000200 0812 04")
	if b := h.get(scsi.ModeSense6(scsi.ModeAllPages, 255)); len(b) != 4+12+20+12+12 || int(b[0]) != len(b)-1 {
		t.Errorf("all pages are %x", b)
	}
}

func TestModeSelect(t *testing.T) {
	d := newDisk(t, Config{})
	a, b := connect(t, "a", d), connect(t, "b", d)
	format := func(c *Command) scsi.SenseFormat { return scsi.SenseFormat(c.AppendSense(nil)[0]) }

	a.flip(invalidList, scsi.ModeControl, 2, 0x24)  // TST cannot change, so D_SENSE does not
	a.flip(invalidList, scsi.ModeControl, -2, 0x12) // the block size
	a.flip(invalidList, scsi.ModeControl, 1, 0x01)
	a.want(badLength, cdb("15 10 0000 07"), unhex("00000000 0a0a 22"))
	a.want(invalidCDB, cdb("15 11"), nil)
	b.want(good, scsi.TestUnitReady(), nil)

	admitted := a.admit(a.command(scsi.Write(0, 1, false), filled(1)))
	a.want(good, cdb("55 10 0000000000 0014"), unhex("0000000000000000 0a0a 26 10 08 40 0000 ffff 0000"))
	if c := a.ends(a.start(admitted), "7/2702"); format(c) != scsi.DescriptorSense {
		t.Error("sense is still in fixed format")
	}
	b.get(scsi.Inquiry(36))
	if c := b.want("6/2a01", scsi.Read(0, 1), nil); format(c) != scsi.FixedSense {
		t.Error("the change is announced in descriptor format")
	}
	b.holds(0, 0)

	a.wait(a.manage(ResetLUN))
	a.replies(cdb("03 01 0000 ff"), "72 06 2903 00000000")
	a.put(0, 1)
}

func TestStopUnitStopsOnlyItsOwnSession(t *testing.T) {
	d := newDisk(t, Config{})
	stop, start := cdb("1b 00 0000 00"), cdb("1b 00 0000 01")
	h, other := connect(t, "a", d), connect(t, "b", d)
	h.want(good, stop, nil)
	other.put(0, 1)
	other.want(good, start, nil)
	h.want("2/0402", scsi.TestUnitReady(), nil)
	h.want("2/0402", scsi.Read(0, 1), nil)
	h.replies(cdb("03 01 0000 ff"), "72 02 0402 00000000")
	h.want(good, start, nil)
	h.holds(0, 1)

	h.want(good, stop, nil)
	other.wait(other.manage(ResetLUN))
	h.want(wasReset, scsi.TestUnitReady(), nil)
	h.holds(0, 1)

	h.want(good, stop, nil)
	h.leave()
	connect(t, "a", d).holds(0, 1)
}

// These are what hosts send as they start, lock a volume, save power, eject a disk or shut down.
func TestOrdinaryCommandsLeaveTheDiskToOthers(t *testing.T) {
	d := newDisk(t, Config{})
	other := connect(t, "b", d)
	for _, sent := range []string{
		"1b 01 0000 00", "1b 00 0000 04", "1b 00 0000 02", "1b 01 0000 20", "1b 01 0000 30", "1b 00 0000 50",
		"1e 000000 01", "1e 000000 00", "1d 04", "35", "17",
	} {
		connect(t, sent, d).do(cdb("%s", sent), nil)
		other.put(0, 1)
	}
	h := connect(t, "a", d)
	h.flip(good, scsi.ModeCaching, 2, 0)
	other.put(0, 1)
	h.want(good, cdb("16"), nil)
	h.leave()
	other.put(0, 1)
}

func TestIdentityIsGeneratedOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "identity.json")
	first, err := LoadIdentity(path)
	if err != nil || first.validate() != nil {
		t.Fatalf("got %+v, %v", first, err)
	}
	if again, err := LoadIdentity(path); err != nil || !reflect.DeepEqual(again, first) {
		t.Errorf("%+v came back as %+v, %v", first, again, err)
	}
	if other, _ := LoadIdentity(""); other.Serial == first.Serial || bytes.Equal(other.NAA, first.NAA) {
		t.Errorf("two disks are %+v", other)
	}
	damaged := []byte(`{"version":1,"state":{"serial":"a","naa":"60"}}`)
	if err := os.WriteFile(path, damaged, 0o600); err != nil {
		t.Fatal(err)
	}
	_, err = LoadIdentity(path)
	if after, _ := os.ReadFile(path); err == nil || !strings.Contains(err.Error(), path) || !bytes.Equal(after, damaged) {
		t.Errorf("a damaged file gives %v, and becomes %s", err, after)
	}
}

func TestOpenRefusals(t *testing.T) {
	null, id := backend.NewNull(2048), newIdentity()
	for want, config := range map[string]Config{
		"512 or 4096":    {Queue: queueOf(t, null), Identity: id, BlockSize: 1024},
		"than one block": {Queue: queueOf(t, null), Identity: id, BlockSize: 4096},
		"printable":      {Queue: queueOf(t, null), Identity: Identity{"a\nb", id.NAA}},
		"hex digits":     {Queue: queueOf(t, null), Identity: Identity{"a", id.NAA[:8]}},
	} {
		if _, err := Open(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
