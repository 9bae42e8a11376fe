package sessions

import (
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// long is the size of a command that has four pieces, the last of them short.
const long = 3*mib + 5*block

func contents(t *testing.T, disk backend.Backend, size int) []byte {
	t.Helper()
	data := make([]byte, size)
	_, err := disk.ReadAt(data, 0)
	rig.Check(t, err)
	return data
}

// A residual is the difference between the CDB and what the initiator expects, as for a short command.
func TestLongCommandsWithOtherExpectedLengths(t *testing.T) {
	for _, expected := range []int{block, mib, mib + 1, 2*mib + 100, long, long + mib} {
		disk, data := memory(t, 8*mib), rig.Random(uint64(expected), expected)
		p := login(t, rig.Serve(t, configOf(target.Disk{Backend: disk})), rig.InitiatorName)
		write := p.Do(0, scsi.Write(0, long/block, false), 0, data)
		want := make([]byte, 8*mib)
		copy(want, data[:min(expected, long)/block*block])
		rig.Same(t, "the disk", contents(t, disk, len(want)), want)
		read := p.Do(0, scsi.Read(0, long/block), expected, nil)
		rig.Same(t, "the read", read.Data, want[:min(expected, long)])
		for _, reply := range []rig.Reply{write, read} {
			h := reply.Header
			if reply.Status != scsi.StatusGood || int(h.Get(iscsi.Residual)) != max(long-expected, expected-long) ||
				h.Has(iscsi.Overflow) != (expected < long) || h.Has(iscsi.Underflow) != (expected > long) {
				t.Errorf("expecting %d bytes got %x", expected, h[:])
			}
		}
	}
}

// The Data-Ins of all pieces are numbered and placed as those of one transfer, in bursts of any size.
func TestLongReadIsOneSeriesOfDataIns(t *testing.T) {
	const maxBurst = 300_000
	p := rig.Connect(t, rig.Serve(t, configOf(target.Disk{Backend: memory(t, 4*mib)})).Address)
	p.Login(rig.InitiatorName, rig.TargetName, "MaxBurstLength=300000", "MaxRecvDataSegmentLength=70000")
	p.Send(p.Command(0, scsi.Read(0, long/block), iscsi.Reads, long), nil)
	for number, offset, burst := 0, 0, 0; offset < long; number++ {
		pdu := p.Expect(iscsi.OpDataIn)
		if int(pdu.Get(iscsi.DataSN)) != number || int(pdu.Get(iscsi.BufferOffset)) != offset {
			t.Fatalf("Data-In %d, for offset %d, is %x", number, offset, pdu.Header[:])
		}
		offset, burst = offset+len(pdu.Data), burst+len(pdu.Data)
		if burst > maxBurst || pdu.Has(iscsi.HasStatus) != (offset == long) {
			t.Fatalf("after %d bytes, %d of them in this burst, came %x", offset, burst, pdu.Header[:])
		}
		if pdu.Has(iscsi.Final) {
			burst = 0
		}
	}
}

// failsFrom is a backend that cannot be read or written from an offset on.
type failsFrom struct {
	backend.Backend
	offset int64
}

func (f failsFrom) ReadAt(p []byte, offset int64) (int, error) {
	if offset+int64(len(p)) > f.offset {
		return 0, syscall.EIO
	}
	return f.Backend.ReadAt(p, offset)
}

func (f failsFrom) WriteAt(p []byte, offset int64) (int, error) {
	if offset+int64(len(p)) > f.offset {
		return 0, syscall.EIO
	}
	return f.Backend.WriteAt(p, offset)
}

func TestLongCommandEndsAtThePieceThatFails(t *testing.T) {
	data := rig.Random(1, long)
	p := login(t, rig.Serve(t, configOf(target.Disk{Backend: failsFrom{memory(t, 4*mib), 2*mib + block}})), rig.InitiatorName)
	if reply := p.Do(0, scsi.Write(0, long/block, false), 0, data); reply.Sense.Code != scsi.CodeWriteError {
		t.Errorf("the write got %v, %v", reply.Status, reply.Sense)
	}
	reply := p.Do(0, scsi.Read(0, long/block), long, nil)
	if reply.Sense.Code != scsi.CodeUnrecoveredReadError || reply.Header.Get(iscsi.Residual) != long-2*mib {
		t.Errorf("the read got %v in %x", reply.Sense, reply.Header[:])
	}
	rig.Same(t, "the pieces before it", reply.Data, data[:2*mib])
}

// A write that waits for its second piece holds up nobody, and whatever ends it keeps that piece off the disk.
func TestLongWriteIsStoppedBetweenPieces(t *testing.T) {
	manage := func(p *rig.Peer, function iscsi.TaskFunction) {
		p.Send(p.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(function), true), nil)
		p.Expect(iscsi.OpTaskResponse)
	}
	tests := map[string]struct {
		stop func(writer, other *rig.Peer)
		want scsi.Status // GOOD stands for no answer at all.
	}{
		"its own abort":        {func(writer, _ *rig.Peer) { manage(writer, iscsi.AbortTaskSet) }, scsi.StatusGood},
		"another host's reset": {func(_, other *rig.Peer) { manage(other, iscsi.ResetLUN) }, scsi.StatusTaskAborted},
		"a reservation":        {func(_, other *rig.Peer) { other.Do(0, scsi.CDB{byte(scsi.OpReserve6)}, 0, nil) }, scsi.StatusReservationConflict},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			disk, data := memory(t, 4*mib), rig.Random(1, long)
			s := rig.Serve(t, configOf(target.Disk{Backend: disk}))
			writer, other := login(t, s, rig.InitiatorName), login(t, s, "iqn.other")
			startWrite(writer, 0, data)
			r2t := writer.Expect(iscsi.OpR2T)
			for ; r2t.Get(iscsi.BufferOffset) < mib; r2t = writer.Expect(iscsi.OpR2T) {
				writer.SendData(r2t, data)
			}
			want := slices.Concat(data[:mib], make([]byte, long-mib))
			rig.Same(t, "what another host reads", other.Do(0, scsi.Read(0, long/block), long, nil).Data, want)

			test.stop(writer, other)
			writer.SendData(r2t, data)
			if test.want != scsi.StatusGood {
				if reply := writer.Finish(data); reply.Status != test.want {
					t.Errorf("the write got %v, %v", reply.Status, reply.Sense)
				}
			}
			writer.Attentions(0)
			rig.Same(t, "the disk", contents(t, disk, long), want)
			rig.Eventually(t, "the buffers are back", func() bool { return s.Status().BuffersLent == 0 })
		})
	}
}

// countsReads is a backend that counts the bytes read from it.
type countsReads struct {
	backend.Backend
	bytes atomic.Int64
}

func (c *countsReads) ReadAt(p []byte, offset int64) (int, error) {
	c.bytes.Add(int64(len(p)))
	return c.Backend.ReadAt(p, offset)
}

// An initiator that does not take a long read's data holds one buffer and no lock.
func TestLongReadIsStoppedBetweenPieces(t *testing.T) {
	const size = 256 * mib
	disk := &countsReads{Backend: memory(t, size)}
	s := rig.Serve(t, configOf(target.Disk{Backend: disk}))
	reader, other := login(t, s, rig.InitiatorName), login(t, s, "iqn.other")
	reader.Send(reader.Command(0, scsi.Read(0, size/block), iscsi.Reads, size), nil)
	rig.Eventually(t, "the read has begun", func() bool { return disk.bytes.Load() > 0 })
	if reply := other.Do(0, scsi.Write(0, long/block, false), 0, make([]byte, long)); reply.Status != scsi.StatusGood {
		t.Fatalf("a write got %v, %v", reply.Status, reply.Sense)
	}
	rig.Eventually(t, "only the read has a buffer", func() bool { return s.Status().BuffersLent == mib })
	other.Send(other.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(iscsi.ResetLUN), true), nil)
	other.Expect(iscsi.OpTaskResponse)
	read := disk.bytes.Load()

	reply := reader.Finish(nil)
	if reply.Status != scsi.StatusTaskAborted || int(reply.Header.Get(iscsi.Residual)) != size-len(reply.Data) || disk.bytes.Load() != read {
		t.Errorf("got %d bytes and %x; the disk gave %d bytes before the reset, and %d in all", len(reply.Data), reply.Header[:], read, disk.bytes.Load())
	}
	rig.Eventually(t, "the buffer is back", func() bool { return s.Status().BuffersLent == 0 })
}
