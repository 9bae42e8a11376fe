package lun

import (
	"testing"
	"time"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
)

func (h *host) sendAs(attribute scsi.TaskAttribute, cdb scsi.CDB, out []byte) *Command {
	c := h.command(cdb, out)
	c.Attribute = attribute
	return h.start(h.admit(c))
}

func TestTaskAttributes(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		a, b := connect(t, "a", d), connect(t, "b", d)
		first := a.admit(a.command(scsi.Write(0, 1, false), filled(1))) // its data is slow to come
		a.holds(0, 0)
		ordered := a.sendAs(scsi.TaskOrdered, scsi.CompareAndWrite(0, 1), filled(1, 2))
		last := a.send(scsi.Read(0, 1), nil)
		a.ends(a.sendAs(scsi.TaskHeadOfQueue, scsi.Read(0, 1), nil), good)
		b.ends(b.sendAs(scsi.TaskOrdered, scsi.Read(0, 1), nil), good)
		a.pending(ordered)
		a.pending(last)

		a.ends(a.start(first), good)
		a.ends(ordered, good)
		if got := a.ends(last, good).Data[0]; got != 2 {
			t.Errorf("the last command read %d", got)
		}
	})
}

func TestOrderedCommandIsJudgedInItsTurn(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	h.want(good, cdb("1b 00 0000 00"), nil)
	start := h.admit(h.command(cdb("1b 00 0000 01"), nil))
	read := h.sendAs(scsi.TaskOrdered, scsi.Read(0, 1), nil)
	h.ends(h.start(start), good)
	h.ends(read, good)
}

func TestWithdrawLetsLaterCommandsRun(t *testing.T) {
	h := connect(t, "a", newDisk(t, Config{}))
	first := h.admit(h.command(scsi.Write(0, 1, false), filled(1)))
	ordered := h.sendAs(scsi.TaskOrdered, scsi.Read(0, 1), nil)
	first.Fail(scsi.Sense{Key: scsi.KeyAbortedCommand, Code: scsi.CodeProtocolCRCError})
	h.Withdraw(first)
	if got := outcome(first); got != "b/4705" {
		t.Errorf("the withdrawn command is %s", got)
	}
	h.ends(ordered, good)
}

// fill stalls every worker of a disk in a write, to every other block.
func (h *host) fill(s *stall) (stalled []*Command) {
	for i := range uint64(ioq.VolumeWorkers) {
		stalled = append(stalled, h.send(scsi.Write(2*i, 1, false), filled(1)))
	}
	s.await(ioq.VolumeWorkers)
	return stalled
}

func TestAbortTask(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	h := connect(t, "a", d)
	stalled := h.fill(s)
	queued := h.send(scsi.Write(1, 1, false), filled(2))
	dormant := h.sendAs(scsi.TaskOrdered, scsi.Write(3, 1, false), filled(2))
	for _, c := range []*Command{queued, dormant} {
		h.Abort(c)
		h.ends(c, silent)
	}
	h.Abort(stalled[0])
	h.pending(stalled[0])
	s.end()
	h.ends(stalled[0], silent)
	for _, c := range stalled[1:] {
		h.ends(c, good)
	}
	h.holds(1, 0, 1, 0)
}

func TestAbortEndsTheWaitForALock(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	a, b := connect(t, "a", d), connect(t, "b", d)
	holder := a.send(scsi.Write(0, 1, false), filled(1))
	s.await(1)
	for _, f := range []Function{AbortTaskSet, ClearTaskSet} {
		waiter := b.send(scsi.Write(0, 1, false), filled(2))
		b.pending(waiter)
		b.wait(b.manage(f))
		b.ends(waiter, silent)
	}
	s.end()
	a.ends(holder, good)
	a.holds(0, 1)
}

func TestResetWaitsForEveryNexus(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	a, b := connect(t, "a", d, newDisk(t, Config{})), connect(t, "b", d)
	stalled := b.fill(s)
	queued := b.send(scsi.Write(1, 1, false), filled(2))
	theirs := b.admit(b.command(scsi.Write(3, 1, false), filled(2)))
	own := a.admit(a.command(scsi.Write(3, 1, false), filled(2)))

	reset := a.manage(ResetLUN)
	b.ends(queued, aborted)
	if !b.sawAborts || !theirs.Aborted() || !own.Aborted() {
		t.Fatal("a command escaped the reset")
	}
	a.Withdraw(own)
	b.Withdraw(theirs)
	if outcome(own) != silent || outcome(theirs) != aborted {
		t.Errorf("own command: %s; the other's: %s", outcome(own), outcome(theirs))
	}
	a.pending(reset)
	a.lun = 1
	a.put(0, 1) // another disk is not affected

	s.end()
	a.wait(reset)
	for _, c := range stalled {
		b.ends(c, aborted)
	}
	a.lun = 0
	for _, h := range []*host{a, b} {
		h.want(wasReset, scsi.TestUnitReady(), nil)
		h.holds(0, 1, 0, 1, 0)
	}
}

func TestCloseWaitsForItsOwnCommandsOnly(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	a, b := connect(t, "a", d), connect(t, "b", d)
	a.fill(s)
	b.send(scsi.Write(1, 1, false), filled(2))
	b.Start(b.admit(b.command(scsi.Write(3, 1, false), filled(2)))) // not even submitted
	b.sendAs(scsi.TaskOrdered, scsi.Write(3, 1, false), filled(2))
	b.leave()

	closed := make(chan struct{})
	go func() {
		a.leave()
		close(closed)
	}()
	select {
	case <-closed:
		t.Fatal("the commands came back while the backend had its buffers")
	case <-time.After(10 * time.Millisecond):
	}
	s.end()
	<-closed
	connect(t, "c", d).holds(0, 1, 0, 1, 0)
}

func TestStalledWriteHoldsUpNoOther(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, hookedBackend{newMemory(t), func(call string, offset int64) error {
		if call == "write" && offset == 512 {
			<-release
		}
		return nil
	}})}))
	var batch []*Command
	for lba := range uint64(3) {
		batch = append(batch, h.admit(h.command(scsi.Write(lba, 1, false), filled(1))))
		h.Start(batch[lba])
	}
	h.turn()
	h.ends(batch[0], good)
	h.ends(batch[2], good)
}

func TestBlockingCommandsRunTogether(t *testing.T) {
	for call, command := range map[string]func(*host, uint64) *Command{
		"read":  func(h *host, lba uint64) *Command { return h.command(scsi.Read(lba, 1), nil) },
		"write": func(h *host, lba uint64) *Command { return h.command(scsi.Write(lba, 1, true), filled(1)) },
	} {
		d, s := stalledDisk(t, call)
		defer s.end()
		h := connect(t, "a", d)
		var last *Command
		for lba := range uint64(ioq.VolumeWorkers + 1) {
			last = h.admit(command(h, lba))
			h.Start(last)
		}
		h.turn()
		s.await(ioq.VolumeWorkers)
		h.pending(last)
		if len(s.arrivals) > 0 {
			t.Errorf("more than %d %ss are in the backend", ioq.VolumeWorkers, call)
		}
	}
}
