package misbehave

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// storm sends random PDUs that are valid enough to get past the first checks, and waits for no answer.
func storm(p *rig.Peer, random *rand.Rand) {
	pick := func(values ...int) int { return values[random.IntN(len(values))] }
	recent := func(h iscsi.Header) uint32 { return h.Get(iscsi.TaskTag) - uint32(random.IntN(6)) }
	for range 1 + random.IntN(150) {
		var h iscsi.Header
		var data []byte
		switch blocks := pick(0, 1, 8, 17, 2048); random.IntN(12) {
		case 0:
			function := iscsi.Flags(pick(1, 1, 1, 2, 4, 5, 8))
			h = p.Request(iscsi.OpTaskRequest, iscsi.Final|function, random.IntN(2) == 0)
			h.Set(iscsi.ReferencedTag, recent(h))
		case 1:
			h, data = p.Request(iscsi.OpNOPOut, iscsi.Final, random.IntN(2) == 0), filled(pick(0, 1, 4096))
		case 2:
			h, data = p.Request(iscsi.OpText, iscsi.Flags(pick(0, 0x40, 0x80)), false), []byte("SendTargets=\x00X-a=b\x00")
			h.Set(iscsi.TransferTag, iscsi.NoTag)
		case 3:
			h, data = iscsi.NewDataOut(0, recent(p.Request(iscsi.OpNOPOut, 0, true)), iscsi.NoTag, 0), filled(pick(0, block))
			h.Raise(iscsi.Final)
		default:
			cdbs := []scsi.CDB{
				scsi.Read(0, uint32(blocks)), scsi.Write(0, uint32(blocks), false), scsi.Write(3, uint32(blocks), true),
				scsi.CompareAndWrite(0, 1), scsi.WriteSame16(0, uint32(blocks), false), scsi.Unmap(24),
				scsi.SynchronizeCache(), scsi.ReportLUNs(4096), scsi.InquiryVPD(0x83, 512), scsi.RequestSense(252),
			}
			directions := iscsi.Flags(pick(0, 0x20, 0x20, 0x40, 0x40, 0x60))
			h = p.Command(uint16(pick(0, 0, 0, 1, 2)), cdbs[random.IntN(len(cdbs))], directions, pick(blocks*block, blocks*block, 1, 1024, -1))
			h[1] = h[1]&^byte(pick(0, 0, 0x80))&^7 | byte(pick(1, 1, 1, 2, 3)) // The final flag, and the attribute.
		}
		switch random.IntN(100) {
		case 0:
			h[random.IntN(len(h))] ^= 1 << random.IntN(8)
		case 1, 2:
			h.Set(iscsi.TaskTag, recent(h))
		}
		p.Send(h, data)
	}
	if random.IntN(2) == 0 {
		p.Send(p.Request(iscsi.OpLogout, iscsi.Final, true), nil)
	}
}

// readAnswers reads until the target has answered the whole storm or hangs up, or else stops at a random point.
// The deadline is for a storm that leaves the target waiting for more of a PDU.
func readAnswers(p *rig.Peer, random *rand.Rand) {
	const last = "the end of the storm"
	p.Send(with(p.Request(iscsi.OpNOPOut, iscsi.Final, true), iscsi.TransferTag, iscsi.NoTag), []byte(last))
	_ = p.Conn.SetReadDeadline(time.Now().Add(20 * time.Millisecond))
	for input := make([]byte, 64<<10); random.IntN(32) != 0; {
		if n, err := p.Conn.Read(input); err != nil || bytes.Contains(input[:n], []byte(last)) {
			return
		}
	}
}

// FuzzSession has one disk that answers at once, and one that answers from its workers. The inputs
// share the target, whose fresh memory would cost far more than a storm.
func FuzzSession(f *testing.F) {
	for seed := range uint64(64) {
		f.Add(seed)
	}
	shared := startFixture(f, rig.Disks(rig.Memory(f, diskSize), &rig.Stallable{Backend: rig.Memory(f, diskSize)}))
	f.Fuzz(func(t *testing.T, seed uint64) {
		random, s := rand.New(rand.NewPCG(seed, 0)), &fixture{Server: shared.Server, t: t, bystanders: shared.bystanders}
		p := s.offender(transports()[seed%2])
		login(p, rig.TargetName)
		storm(p, random)
		readAnswers(p, random)
		p.Conn.Close()
		s.unharmed()
	})
}
