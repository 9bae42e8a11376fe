package scsi

import (
	"encoding/hex"
	"strings"
	"testing"
)

func TestLUNAddresses(t *testing.T) {
	for n := range uint16(MaxLUN + 1) {
		if got, ok := DecodeLUN(EncodeLUN(n)); !ok || got != n {
			t.Fatalf("LUN %d came back as %d, %v", n, got, ok)
		}
	}
	if low, high := EncodeLUN(255), EncodeLUN(300); low != 0x00ff<<48 || high != 0x412c<<48 {
		t.Errorf("LUNs 255 and 300 are %016x and %016x", low, high)
	}
	if got, ok := DecodeLUN(300 << 48); !ok || got != 300 {
		t.Errorf("a plain 300 is %d, %v", got, ok)
	}
	for _, address := range []uint64{0x8001 << 48, 0xc101 << 48, 0x0001_0001 << 32, 1} {
		if _, ok := DecodeLUN(address); ok {
			t.Errorf("accepted %016x", address)
		}
	}
}

func TestCDBs(t *testing.T) {
	for want, cdb := range map[string]CDB{
		"28 00 01020304 00 0506 00":             Read(0x01020304, 0x0506),
		"88 00 00000000ffffffff 00000002 00 00": Read(0xffffffff, 2),
		"2a 08 00000007 00 0001 00":             Write(7, 1, true),
		"8a 00 0000000000000007 00010000 00 00": Write(7, 1<<16, false),
		"89 00 0000000000000007 00000003 00 00": CompareAndWrite(7, 3),
		"93 08 0000000000000007 00000009 00 00": WriteSame16(7, 9, true),
		"9e 10 0000000000000000 00000020 00 00": ReadCapacity16(32),
		"9e 12 0000000000000007 00000018 00 00": GetLBAStatus(7, 24),
		"42 00 00000000 00 0018 00":             Unmap(24),
		"12 01 83 0102 00":                      InquiryVPD(VPDDeviceIdentification, 0x102),
		"1a 08 08 00 ff 00":                     ModeSense6(ModeCaching, 255),
		"a0 00 00000000 00001000 00 00":         ReportLUNs(4096),
		"5f 01 05 0000 00000018 00":             PersistentReserveOut(ActionReserve, WriteExclusiveRegistrantsOnly),
	} {
		if got := hex.EncodeToString(cdb[:cdb.Opcode().CDBLength()]); got != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestExtent(t *testing.T) {
	for _, c := range []struct {
		cdb    CDB
		lba    uint64
		blocks uint32
	}{
		{CDB{byte(OpRead6), 0xff, 2, 3, 0}, 0x1f0203, 256},
		{Read(9, 0), 9, 0},
		{CDB{byte(OpRead12), 0, 1, 2, 3, 4, 5, 6, 7, 8}, 0x01020304, 0x05060708},
		{Read(1<<40, 3), 1 << 40, 3},
	} {
		if lba, blocks := c.cdb.Extent(); lba != c.lba || blocks != c.blocks {
			t.Errorf("% x: got %#x+%#x", c.cdb, lba, blocks)
		}
	}
}

func TestSenseFormats(t *testing.T) {
	s := Sense{
		Key: KeyIllegalRequest, Code: CodeInvalidFieldInCDB, Field: CDBField(2, 5),
		Information: 0x0102, HasInformation: true, CommandSpecific: 3,
	}
	for format, want := range map[SenseFormat]string{
		FixedSense:      "f0 00 05 00000102 0a 00000003 2400 00 cd0002",
		DescriptorSense: "72 05 2400 000000 20 000a8000 0000000000000102 010a0000 0000000000000003 02060000 cd0002 00",
	} {
		b := s.Append([]byte{0xee}, format)[1:]
		if got := hex.EncodeToString(b); got != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %s, want %s", got, want)
		}
		if got, ok := ParseSense(b); !ok || got != s {
			t.Errorf("format %#x came back as %+v, %v", format, got, ok)
		}
		for n := 4; n < len(b); n++ {
			if got, ok := ParseSense(b[:n]); !ok || got.Key != s.Key {
				t.Errorf("format %#x cut to %d bytes: %v, %v", format, n, got, ok)
			}
		}
	}
	if got, want := s.String(), "ILLEGAL REQUEST: invalid field in CDB (24/00)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzParseSense(f *testing.F) {
	s := Sense{Key: KeyMiscompare, Code: CodeMiscompare, Information: 1 << 40, HasInformation: true}
	f.Add(s.Append(nil, FixedSense))
	f.Add(s.Append(nil, DescriptorSense))
	f.Add([]byte{0x72, 5, 0, 0, 0, 0, 0, 0xff, 0, 0xff})
	f.Fuzz(func(t *testing.T, b []byte) {
		s, ok := ParseSense(b)
		if again, _ := ParseSense(s.Append(nil, DescriptorSense)); ok && again != s {
			t.Errorf("%+v came back as %+v", s, again)
		}
	})
}
