// Package sessions tests how the target shares its buffers and follows reloads, PDU by PDU.
package sessions

import (
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	block      = 512
	mib        = 1 << 20
	firstBurst = 64 << 10
)

func memory(t *testing.T, size int64) backend.Backend {
	t.Helper()
	m, err := backend.NewMemory(size)
	rig.Check(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func configOf(disks ...target.Disk) target.Config {
	return target.Config{Targets: []target.Target{{Name: rig.TargetName, Disks: disks}}}
}

func login(t *testing.T, s *rig.Server, initiator string) *rig.Peer {
	t.Helper()
	p := rig.Connect(t, s.Address)
	p.Login(initiator, rig.TargetName, "InitialR2T=No", "ImmediateData=Yes", "FirstBurstLength=65536", "MaxBurstLength=1048576")
	return p
}

// startWrite sends a write with its first burst: half as immediate data, half in a Data-Out.
func startWrite(p *rig.Peer, offset int, data []byte) (tag uint32) {
	h := p.Command(0, scsi.Write(uint64(offset/block), uint32(len(data)/block), false), iscsi.Writes, len(data))
	h[1] &^= byte(iscsi.Final)
	p.Send(h, data[:firstBurst/2])
	rest := iscsi.NewDataOut(h.LUN(), h.Get(iscsi.TaskTag), iscsi.NoTag, 0)
	rest.Raise(iscsi.Final)
	rest.Set(iscsi.BufferOffset, firstBurst/2)
	p.Send(rest, data[firstBurst/2:firstBurst])
	return h.Get(iscsi.TaskTag)
}

// stalledWrites fills a session's quota for LUN 0 and queues as much again behind it.
func stalledWrites(t *testing.T) (s *rig.Server, p *rig.Peer, disk *rig.Stallable, writes map[uint32][]byte, resume func()) {
	const withinQuota = 8
	disk = &rig.Stallable{Backend: memory(t, 2*withinQuota*mib)}
	s = rig.Serve(t, configOf(target.Disk{Backend: disk}, target.Disk{LUN: 1, Backend: memory(t, mib)}))
	resume, p, writes = disk.Stall(t), login(t, s, rig.InitiatorName), map[uint32][]byte{}
	for i := range 2 * withinQuota {
		data := rig.Random(uint64(i), mib)
		writes[startWrite(p, i*mib, data)] = data
	}
	for range withinQuota {
		r2t := p.Expect(iscsi.OpR2T)
		p.SendData(r2t, writes[r2t.Get(iscsi.TaskTag)])
	}
	rig.Eventually(t, "the writes reach the disk", func() bool { return disk.Waiting() == withinQuota })
	return s, p, disk, writes, resume
}

func TestWritesWaitForBuffersWithoutHoldingUpOtherDisks(t *testing.T) {
	s, p, disk, writes, resume := stalledWrites(t)
	if reply := p.Do(1, scsi.Read(0, mib/block), mib, nil); reply.Status != scsi.StatusGood || len(reply.Data) != mib {
		t.Fatalf("beside a stalled disk, a read gave %v and %d bytes", reply.Status, len(reply.Data))
	}
	resume()
	for answered := 0; answered < len(writes); {
		pdu := p.Receive()
		if pdu.Opcode() == iscsi.OpR2T {
			p.SendData(pdu, writes[pdu.Get(iscsi.TaskTag)])
			continue
		}
		answered++
		if pdu.Opcode() != iscsi.OpResponse || pdu.Status() != 0 {
			t.Fatalf("got %x", pdu.Header[:])
		}
	}
	got := make([]byte, mib)
	for i := range len(writes) {
		_, err := disk.ReadAt(got, int64(i*mib))
		rig.Check(t, err)
		rig.Same(t, "the disk", got, rig.Random(uint64(i), mib))
	}
	rig.Eventually(t, "an idle session holds no buffer", func() bool { return s.Status().BuffersLent == 0 })
	if w := s.Status().Traffic[1]; w.Operation != "write" || w.Commands != 16 || w.Bytes != 16*mib || w.Errors != 0 || w.Latency.Samples == 0 {
		t.Errorf("the writes were counted as %+v", w)
	}
}

func TestAbortEndsWritesThatWaitForBuffers(t *testing.T) {
	s, p, disk, writes, resume := stalledWrites(t)
	p.Send(p.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.AbortTaskSet), true), nil)
	rig.Eventually(t, "only the writes in the disk, and the request, are left", func() bool {
		return s.Status().Sessions[0].InFlight == disk.Waiting()+1
	})
	resume()
	response := p.Expect(iscsi.OpTaskResponse)
	if window := response.Get(iscsi.MaxCmdSN) - response.Get(iscsi.ExpCmdSN) + 1; response.Response() != iscsi.TaskComplete || window != 128 {
		t.Errorf("the response is %d, with a window of %d", response.Response(), window)
	}
	last := make([]byte, mib)
	_, err := disk.ReadAt(last, int64(len(writes)-1)*mib)
	rig.Check(t, err)
	rig.Same(t, "where an aborted write would have gone", last, make([]byte, mib))
	rig.Eventually(t, "the buffers are back", func() bool { return s.Status().BuffersLent == 0 })
}

func TestRefusedWriteIsAnsweredAfterItsUnsolicitedData(t *testing.T) {
	p := login(t, rig.Serve(t, configOf(target.Disk{Backend: memory(t, mib)})), rig.InitiatorName)
	startWrite(p, mib, make([]byte, mib))
	if reply := p.Finish(nil); reply.Sense.Code != scsi.CodeLBAOutOfRange {
		t.Errorf("got %+v", reply)
	}
	if reply := p.Do(0, scsi.TestUnitReady(), 0, nil); reply.Status != scsi.StatusGood {
		t.Errorf("the next command got %+v", reply)
	}
}
