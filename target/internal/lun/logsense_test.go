package lun

import (
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

func logPageCDB(page scsi.LogPage) scsi.CDB {
	return cdb("4d 00 %02x 00 00 0000 ffff", 0x40|byte(page))
}

func TestLogPagesAreListedAndWellFormed(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.replies(logPageCDB(scsi.LogSupportedPages), "00 00 0007 00 02 03 06 10 19 2f")
	h.replies(cdb("4d 00 40 ff 00 0000 ffff"), "40 ff 0010 0000 00ff 0200 0300 0600 1000 1900 2f00")
	h.replies(cdb("4d 00 42 ff 00 0000 ffff"), "42 ff 0004 0200 02ff")
	h.replies(cdb("4d 00 50 00 00 0000 0004"), "10 00 0190")
	for _, page := range logPages {
		b := h.get(logPageCDB(page.code))
		rest := b[4:]
		for len(rest) >= 4 {
			rest = rest[4+int(rest[3]):]
		}
		if b[0] != byte(page.code) || int(be.Uint16(b[2:])) != len(b)-4 || len(rest) != 0 {
			t.Errorf("page %#x is %x", page.code, b)
		}
	}
	h.want(invalidCDB, logPageCDB(0x0d), nil)
	h.want(invalidCDB, cdb("4d 00 42 01 00 0000 ffff"), nil) // a subpage
	h.want(invalidCDB, cdb("4d 01 42 00 00 0000 ffff"), nil) // saving
	h.want(invalidCDB, cdb("4d 00 42 00 00 0007 ffff"), nil) // past the last parameter
}

func TestLogPagesAddUpSessions(t *testing.T) {
	d := newDisk(t, Config{BlockSize: 4096})
	h := connect(t, "a", d)
	ended, running := Traffic{Reads: 100, BytesRead: 1 << 30}, Traffic{}
	stop := d.CountTraffic(func() Traffic { return ended })
	defer d.CountTraffic(func() Traffic { return running })()
	ended.Reads, ended.BytesRead = 101, 1<<30+0x1000
	stop()
	ended.Reads, running = 500, Traffic{Reads: 2, Writes: 4, BytesRead: 0x2000, BytesWritten: 0x5000}

	h.replies(logPageCDB(scsi.LogGeneralStatistics),
		"19 00 005c 0001 22 40 0000000000000003 0000000000000004 0000000000000005 0000000000000003"+strings.Repeat("00", 32)+
			"0002 22 08 0000000000000000 0003 23 08 0000000000000000")
	h.replies(logPageCDB(scsi.LogWriteErrors), "02 00 0024 0003 22 08 0000000000000000 0005 22 08 0000000000005000 0006 22 08 0000000000000000")
	h.replies(cdb("4d 00 43 00 00 0004 0010"), "03 00 0018 0005 22 08 0000000000003000")
	h.replies(cdb("4d 00 c3 00 00 0004 0010"), "03 00 0018 0005 22 08 0000000000000000") // the default values
}

func TestLogPagesShowFailures(t *testing.T) {
	failures := map[int64]error{512: syscall.EIO, 1024: syscall.ENOSPC}
	d := newDisk(t, Config{Queue: queueOf(t, hookedBackend{newMemory(t), func(call string, offset int64) error {
		if call == "sync" {
			return syscall.EIO
		}
		return failures[offset]
	}})})
	h, other := connect(t, "a", d), connect(t, "b", d)
	h.want("3/1100", scsi.Read(1, 1), nil)
	h.want("3/1100", scsi.Read(1, 1), nil)
	h.want("3/0c00", scsi.Write(1, 1, false), filled(1))
	h.want("7/2707", scsi.Write(2, 1, false), filled(1))
	h.want(outOfRange, scsi.Read(diskBlocks, 1), nil)
	h.want(good, cdb("16"), nil) // A reservation keeps nobody from the log.
	other.replies(cdb("4d 00 43 00 00 0006 ffff"), "03 00 000c 0006 22 08 0000000000000002")
	other.replies(cdb("4d 00 42 00 00 0006 ffff"), "02 00 000c 0006 22 08 0000000000000001")
	other.replies(logPageCDB(scsi.LogNonMediumErrors), "06 00 000c 0000 22 08 0000000000000001")

	h.replies(logPageCDB(scsi.LogInformationalExceptions), "2f 00 0008 0000 23 04 0000 ff ff")
	h.want("3/0c00", scsi.SynchronizeCache(), nil)
	h.replies(logPageCDB(scsi.LogInformationalExceptions), "2f 00 0008 0000 23 04 5d00 ff ff")
}
