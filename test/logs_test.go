package test

import (
	"encoding/binary"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// statistics returns a disk's reads, writes, blocks written and blocks read, from its log page.
func statistics(t *testing.T, peer *rig.Peer, lun uint16) (counters [4]uint64) {
	t.Helper()
	const cumulative, firstCounter = 0x40, 8
	peer.Attentions(lun)
	reply := peer.Do(lun, scsi.CDB{0: byte(scsi.OpLogSense), 2: cumulative | byte(scsi.LogGeneralStatistics), 8: 255}, 255, nil)
	wantStatus(t, "LOG SENSE", reply, scsi.StatusGood)
	_, err := binary.Decode(reply.Data[firstCounter:], binary.BigEndian, &counters)
	rig.Check(t, err)
	return counters
}

func TestLogPagesFollowTheDisk(t *testing.T) {
	later := rig.Memory(t, mib) // It must outlive the server.
	server := serve(t, tcp, rig.Disks(rig.Memory(t, mib), rig.Memory(t, mib)))
	reload := func() {
		_, err := server.Reload(server.Config)
		rig.Check(t, err)
	}
	gone := rig.Dial(t, server.URL(builtin, 0), initiator.Options{})
	put(t, gone, make([]byte, 8*block))
	rig.Check(t, gone.Close())
	awaitReleased(t, server)
	peer := login(t, server, alice)
	peer.Do(0, scsi.Read(0, 3), 3*block, nil)
	equal(t, "after a logout", statistics(t, login(t, server, bob), 0), [4]uint64{1, 1, 8, 3})
	equal(t, "the other disk", statistics(t, peer, 1), [4]uint64{})

	disks := server.Config.Targets[0].Disks
	server.Config.Targets = rig.Disks(disks[0].Backend, disks[1].Backend).Targets
	server.Config.Targets[0].Disks[0].ReadOnly = true
	reload()
	peer.Attentions(0)
	peer.Do(0, scsi.Read(0, 1), block, nil)
	equal(t, "after a change of the disk", statistics(t, peer, 0), [4]uint64{2, 1, 8, 4})

	server.Config.Targets = rig.Disks().Targets
	reload()
	peer.Attentions(0)
	server.Config.Targets = rig.Disks(later).Targets
	reload()
	peer.Attentions(0)
	peer.Do(0, scsi.Read(0, 2), 2*block, nil)
	equal(t, "a new disk at the LUN", statistics(t, peer, 0), [4]uint64{1, 0, 0, 2})
}

// linesWith returns the lines of a server's log that have all of the parts.
func linesWith(server *rig.Server, parts ...string) (lines []string) {
	for line := range strings.Lines(server.Log.String()) {
		matches := true
		for _, part := range parts {
			matches = matches && strings.Contains(line, part)
		}
		if matches {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestFirstRefusalOfEachKindIsLogged(t *testing.T) {
	config := rig.Disks(rig.Memory(t, 4*mib), rig.Memory(t, mib), rig.Memory(t, mib))
	config.Targets[0].Disks[1].ReadOnly = true
	server := serve(t, tcp, config)
	peer, holder := login(t, server, alice), login(t, server, bob)
	holder.Do(2, scsi.CDB{byte(scsi.OpReserve6)}, 0, nil)
	data := make([]byte, block)
	for i := range uint64(50) {
		peer.Do(0, scsi.Read(8192+i, 1), block, nil)
		peer.Do(0, scsi.CDB{0: byte(scsi.OpVerify10), 7: 0x10}, 0, nil)
		peer.Do(1, scsi.Write(i, 1, false), 0, data)
		peer.Do(2, scsi.Write(i, 1, false), 0, data)
		peer.Do(2, scsi.TestUnitReady(), 0, nil)
		peer.Do(0, scsi.CDB{byte(scsi.OpATAPassThrough16)}, 0, nil)
		peer.Do(0, scsi.InquiryVPD(0x89, 255), 255, nil)
		peer.Do(uint16(7+i), scsi.ReadCapacity10(), 8, nil)
		peer.Do(0, scsi.CompareAndWrite(0, 1), 0, rig.Random(1, 2*block))
	}
	want := [][]string{
		{"WARN", "command refused", "READ(10)", `"lun": 0`, "past the end of the disk, which has 8192 blocks", "21/00", "28 00 00 00 20 00 00 00 01 00"},
		{"WARN", "VERIFY(10)", "a length of 4096 blocks"},
		{"WARN", "WRITE(10)", `"lun": 1`, "read-only"},
		{"WARN", "WRITE(10)", "RESERVATION CONFLICT", bob + " holds"},
		{"INFO", "command declined", "TEST UNIT READY", "RESERVATION CONFLICT"},
		{"INFO", "ATA PASS-THROUGH(16)", "does not have this command"},
		{"INFO", "INQUIRY", "does not have the page"},
		{"INFO", "READ CAPACITY(10)", `"lun": 7`, "no disk at that LUN"},
	}
	for _, parts := range want {
		equal(t, strings.Join(parts, ", "), len(linesWith(server, append(parts, alice)...)), 1)
	}
	equal(t, "lines in all", len(linesWith(server, `"cdb"`)), len(want))

	holder.Do(0, scsi.Read(8192, 1), block, nil)
	equal(t, "lines of another session", len(linesWith(server, "READ(10)", `"initiator": "`+bob)), 1)
}

func TestRefusalsInTheLogAreBounded(t *testing.T) {
	server := serve(t, tcp, rig.Disks(rig.Memory(t, mib)))
	peer := login(t, server, alice)
	tryVendorCommands := func() {
		for code := 0xc0; code <= 0xff; code++ {
			peer.Do(0, scsi.CDB{byte(code)}, 0, nil)
		}
	}
	// The limit on lines in a second drops some at first.
	rig.Eventually(t, "the session has logged its last kind", func() bool {
		tryVendorCommands()
		return len(linesWith(server, "no further kinds")) > 0
	})
	tryVendorCommands()
	equal(t, "lines", len(linesWith(server, "command declined")), 32)
	peer.Do(0, scsi.Read(mib, 1), block, nil)
	equal(t, "warnings", len(linesWith(server, "command refused")), 1)
}

func TestLongCommandsAreCountedAndLoggedOnce(t *testing.T) {
	const blocks = 3 * mib / block
	server := serve(t, tcp, rig.Disks(backend.NewNull(1<<30)))
	peer := login(t, server, alice)
	wantStatus(t, "a long read", peer.Do(0, scsi.Read(0, blocks), blocks*block, nil), scsi.StatusGood)
	wantStatus(t, "a long write", peer.Do(0, scsi.Write(0, blocks, false), 0, make([]byte, blocks*block)), scsi.StatusGood)
	equal(t, "the counters", statistics(t, peer, 0), [4]uint64{1, 1, blocks, blocks})
	peer.Do(0, scsi.Read(0, 1<<20), 512*mib, nil)
	equal(t, "lines", len(linesWith(server, "command refused", "READ(16)", "a length of 1048576 blocks")), 1)
}
