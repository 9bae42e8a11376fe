package faults

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/test/internal/rig"
)

const mebibyte = 1 << 20

// serveStalled serves LUN 0, which is stalled until resume, and LUN 1, which works.
func serveStalled(t *testing.T) (s *rig.Server, disk *rig.Stallable, resume func()) {
	disk = &rig.Stallable{Backend: rig.Memory(t, loadSize)}
	s = rig.Serve(t, rig.Disks(disk, rig.Memory(t, loadSize)))
	return s, disk, disk.Stall(t)
}

func inFlight(s *rig.Server) (n int) {
	for _, session := range s.Status().Sessions {
		n += session.InFlight
	}
	return n
}

// submitReads sends a number of long reads, and leaves the queue alone.
func submitReads(q *initiator.Queue, count int) {
	for range count {
		q.Submit(&initiator.Request{Op: initiator.OpRead, Data: q.Memory()[:min(mebibyte, q.Info().MaxTransfer)]})
	}
	q.Poll()
}

// A stuck backend must not look like a dead link, even with the command window full.
func TestStalledDiskAnswersPings(t *testing.T) {
	s, disk, resume := serveStalled(t)
	peer := rig.Connect(t, s.Address)
	peer.Login(rig.InitiatorName, rig.TargetName)
	peer.Attentions(0)
	peer.Attentions(1)
	window := s.Status().Sessions[0].Depth
	stall := func(count, length int) {
		for range count {
			peer.Send(peer.Command(0, scsi.Read(0, uint32(length/block)), iscsi.Reads, length), nil)
		}
	}
	stall(17, mebibyte) // More than a session may hold.
	stall(window-18, block)
	rig.Eventually(t, "the disk has commands", func() bool { return disk.Waiting() > 0 })
	if reply := peer.Do(1, scsi.Read(0, mebibyte/block), mebibyte, nil); len(reply.Data) != mebibyte {
		t.Errorf("the session's other LUN gives %v and %d bytes", reply.Status, len(reply.Data))
	}
	stall(1, block)
	for range 100 {
		ping := peer.Request(iscsi.OpNOPOut, iscsi.Final, true)
		ping.Set(iscsi.TransferTag, iscsi.NoTag)
		peer.Send(ping, []byte("ping"))
		rig.Same(t, "the echo", peer.Expect(iscsi.OpNOPIn).Data, []byte("ping"))
	}
	resume()
	for range window {
		if reply := peer.Finish(nil); reply.Status != scsi.StatusGood {
			t.Fatalf("after the stall a read gives %v, %v", reply.Status, reply.Sense)
		}
	}
}

// The sessions ask for more buffers than the server has. They can still be closed by force.
func TestStalledDiskLeavesOthersAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		const sessions, each = 20, 32
		s, _, resume := serveStalled(t)
		var stuck []*initiator.Queue
		for range sessions {
			stuck = append(stuck, open(t, s.URL(scheme, 0), initiator.Options{Depth: each}))
		}
		for _, q := range stuck {
			submitReads(q, each)
		}
		rig.Eventually(t, "the target has every command", func() bool { return inFlight(s) == sessions*each })

		other := open(t, s.URL(scheme, 1), initiator.Options{})
		load := start(t, other, verified.New(1, 0, depth))
		for range 10 {
			load.progress()
		}
		load.stop()
		rig.Check(t, other.Close())
		for _, q := range stuck {
			q.Abort()
			q.Close()
		}
		resume()
		awaitIdle(t, s)
	})
}

// The initiator gives up on commands and sessions while their writes are stuck in the disk. When
// those land at last, they must not undo newer ones.
func TestStallOutlastsTheInitiatorsTimeouts(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		disk := &rig.Stallable{Backend: rig.Memory(t, loadSize)}
		s := rig.Serve(t, rig.Disks(disk))
		q := open(t, s.URL(scheme, 0), initiator.Options{CommandTimeout: 200 * time.Millisecond})
		load := start(t, q, verified.New(1, 0, depth))
		for range 2 {
			load.progress()
			before, resume := q.Stats().Timeouts, disk.Stall(t)
			load.await("a command times out", func() bool { return q.Stats().Timeouts > before })
			resume()
		}
		load.progress()
		load.stop()
		rig.Check(t, errors.Join(load.Check(disk), q.Close()))
		awaitIdle(t, s)
	})
}

// A reactor runs buffered writes itself for as long as they are quick.
func TestWriteThatStallsWithoutWarningHoldsUpNothing(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, loadSize)}
	config := rig.Disks(disk, rig.Memory(t, loadSize))
	config.CPUs = []int{0}
	peer := rig.Connect(t, rig.Serve(t, config).Address)
	peer.Login(rig.InitiatorName, rig.TargetName)
	const writes = 8
	for round := range byte(3) {
		data := bytes.Repeat([]byte{round + 1}, block)
		for range 20 { // After enough quick writes, the reactor runs them inline again.
			peer.Do(0, scsi.Write(0, 1, false), 0, data)
		}
		resume := disk.Stall(t)
		for lba := range uint64(writes) {
			peer.Send(peer.Command(0, scsi.Write(lba, 1, false), iscsi.Writes, block), data)
		}
		rig.Eventually(t, "the disk has every write", func() bool { return disk.Waiting() == writes })
		if reply := peer.Do(1, scsi.Read(0, 1), block, nil); len(reply.Data) != block {
			t.Errorf("the session's other LUN gives %v and %d bytes", reply.Status, len(reply.Data))
		}
		resume()
		for range writes {
			if reply := peer.Finish(nil); reply.Status != scsi.StatusGood {
				t.Fatalf("after the stall a write gives %v, %v", reply.Status, reply.Sense)
			}
		}
		rig.Same(t, "the blocks", peer.Do(0, scsi.Read(0, writes), writes*block, nil).Data, bytes.Repeat(data, writes))
	}
}
