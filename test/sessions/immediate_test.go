package sessions

import (
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// TestLongImmediateData stops a write in the middle of its immediate data, by when that has a buffer.
// Whatever happens then, the disk gets all of the write or none, and the buffer comes back.
func TestLongImmediateData(t *testing.T) {
	tests := []struct {
		name             string
		blocks, expected int // The length in the CDB, and the one in the PDU in bytes.
		offset           int
		damaged, cut     bool
		loseLUN          bool
		want             scsi.Code
		stored           int
	}{
		{name: "all of the write", blocks: firstBurst / block, expected: firstBurst, stored: firstBurst},
		{name: "the start of the write", blocks: mib / block, expected: mib, stored: mib},
		{name: "more than the CDB wants", blocks: 3, expected: firstBurst, stored: 3 * block},
		{name: "out of range", blocks: firstBurst / block, expected: firstBurst, offset: mib, want: scsi.CodeLBAOutOfRange},
		{name: "the LUN is removed", blocks: firstBurst / block, expected: firstBurst, loseLUN: true, want: scsi.CodeLUNNotSupported},
		{name: "wrong digest", blocks: firstBurst / block, expected: firstBurst, damaged: true},
		{name: "cut", blocks: firstBurst / block, expected: firstBurst, cut: true},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			first, second := target.Disk{Backend: memory(t, mib)}, target.Disk{LUN: 1, Backend: memory(t, mib)}
			s := rig.Serve(t, configOf(first, second))
			p := rig.Connect(t, s.Address)
			p.Login(rig.InitiatorName, rig.TargetName, "DataDigest=CRC32C", "FirstBurstLength=65536")
			data := rig.Random(1, test.expected)
			cdb := scsi.Write(uint64(test.offset/block), uint32(test.blocks), false)
			wire := p.Encode(p.Command(1, cdb, iscsi.Writes, test.expected), data[:firstBurst])
			_, err := p.Conn.Write(wire[:firstBurst/2])
			rig.Check(t, err)
			rig.Eventually(t, "the data has a buffer", func() bool { return s.Status().BuffersLent > 0 })

			switch {
			case test.loseLUN:
				next := s.Config
				next.Targets = configOf(first).Targets
				_, err = s.Reload(next)
				rig.Check(t, err)
			case test.damaged:
				wire[firstBurst]++
			case test.cut:
				p.Conn.Close()
			}
			_, _ = p.Conn.Write(wire[firstBurst/2:]) // It fails after the cut.
			if test.damaged {
				p.ExpectClose()
			} else if !test.cut {
				if reply := p.Finish(data); reply.Sense.Code != test.want || (reply.Status == scsi.StatusGood) != (test.want == 0) {
					t.Errorf("got %v, %v", reply.Status, reply.Sense)
				}
			}
			rig.Eventually(t, "the buffer is back", func() bool { return s.Status().BuffersLent == 0 })
			want := make([]byte, mib)
			copy(want, data[:test.stored])
			rig.Same(t, "the disk", contents(t, second.Backend, mib), want)
		})
	}
}
