package initiator_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

func TestPassingFailuresAreRetried(t *testing.T) {
	for name, answer := range map[string]func(*command){
		"busy":           func(c *command) { c.status(scsi.StatusBusy, nil) },
		"task set full":  func(c *command) { c.status(scsi.StatusTaskSetFull, nil) },
		"task aborted":   func(c *command) { c.status(scsi.StatusTaskAborted, nil) },
		"LUNs changed":   func(c *command) { c.fail(scsi.KeyUnitAttention, scsi.CodeReportedLUNsChanged) },
		"becoming ready": func(c *command) { c.fail(scsi.KeyNotReady, scsi.CodeBecomingReady) },
		"in transition":  func(c *command) { c.fail(scsi.KeyNotReady, scsi.CodePortInTransition) },
	} {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, nil)
			disk := dial(t, m.url(), initiator.Options{})
			m.onNext(7, scsi.OpWrite10, answer)
			roundTrip(t, disk, 1)
			if stats := disk.Stats(); stats != (initiator.Stats{Retries: 7}) {
				t.Errorf("stats are %+v", stats)
			}
		})
	}
}

func TestRetriesEnd(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{FailAfter: 50 * time.Millisecond})
	m.onNext(-1, scsi.OpWrite10, func(c *command) { c.status(scsi.StatusBusy, nil) })
	wantError(t, write(disk, make([]byte, mockSize), 0), initiator.ErrTimeout, "BUSY")
	m.onCommand(nil)
	roundTrip(t, disk, 1)
}

func TestFlushIsNeverFalselyAcknowledged(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})

	m.onNext(1, scsi.OpSynchronizeCache10, func(c *command) { c.fail(scsi.KeyMediumError, scsi.CodeWriteError) })
	wantError(t, disk.Sync(t.Context()), nil, "MEDIUM ERROR")

	m.onNext(1, scsi.OpSynchronizeCache10, func(c *command) { c.fail(scsi.KeyIllegalRequest, scsi.CodeInvalidOpcode) })
	wantError(t, disk.Sync(t.Context()), errors.ErrUnsupported, "")

	m.onNext(1, scsi.OpSynchronizeCache10, func(c *command) { c.conn.Close() })
	check(t, disk.Sync(t.Context()))
	if n := m.ran(scsi.OpSynchronizeCache10); n != 1 {
		t.Errorf("a flush that was cut off ran %d times", n)
	}

	m.onNext(1, scsi.OpRead10, func(c *command) {
		sense := scsi.Sense{Key: scsi.KeyMediumError, Code: scsi.CodeWriteError}.Append(nil, scsi.FixedSense)
		sense[0]++ // Deferred.
		c.status(scsi.StatusCheckCondition, sense)
	})
	roundTrip(t, disk, 1)
	wantError(t, disk.Sync(t.Context()), nil, "an earlier write was lost")
}

func TestFallbacks(t *testing.T) {
	m := newMock(t, nil)
	m.change(func() {
		copy(m.bytes, random(1, mockSize))
		m.pages[scsi.VPDBlockLimits] = []byte{7: 64, 39: 128} // It advertises a WRITE SAME that it lacks.
	})
	queue := open(t, m.url(), initiator.Options{})
	if info := queue.Info(); info.MaxTransfer != 32<<10 || info.Size != mockSize || info.Vendor != "mock?[2J" {
		t.Errorf("info is %+v", info)
	}
	check(t, run(t, queue, &initiator.Request{Op: initiator.OpWriteZeroes, Offset: 512, Length: mockSize - 1024, FUA: true}))
	m.change(func() {
		want := random(1, mockSize)
		clear(want[512 : mockSize-512])
		if !slices.Equal(m.bytes, want) || m.opcodes[len(m.opcodes)-1] != scsi.OpSynchronizeCache10 {
			t.Error("the range was not zeroed and then flushed")
		}
	})
	check(t, run(t, queue, &initiator.Request{Op: initiator.OpWrite, Data: queue.Memory()[:512], FUA: true}))
	if n := m.ran(scsi.OpSynchronizeCache10); n != 2 {
		t.Errorf("%d flushes stood in for two uses of FUA", n)
	}
	wantError(t, run(t, queue, &initiator.Request{Op: initiator.OpDiscard, Length: 512}), errors.ErrUnsupported, "write zeros")
}

func TestSilentCommandIsAborted(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{CommandTimeout: 300 * time.Millisecond})
	var silent, aborted uint32
	m.onNext(1, scsi.OpWrite10, func(c *command) { silent = c.Get(iscsi.TaskTag) })
	m.onPDU(func(_ *mockConn, pdu iscsi.PDU) bool {
		if pdu.Opcode() == iscsi.OpTaskRequest && aborted == 0 {
			aborted = pdu.Get(iscsi.ReferencedTag)
		}
		return false
	})
	roundTrip(t, disk, 1)
	m.change(func() {
		if aborted != silent || disk.Stats().Timeouts == 0 {
			t.Errorf("command %#x was silent, and %#x was aborted", silent, aborted)
		}
	})
}

func TestUnsafeCommandIsNotRepeated(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})
	m.onNext(1, scsi.OpCompareAndWrite, func(c *command) { c.conn.Close() })
	cdb := scsi.CompareAndWrite(0, 1)
	_, err := disk.Do(t.Context(), initiator.Command{CDB: cdb[:], Out: make([]byte, 1024)})
	wantError(t, err, initiator.ErrInterrupted, "check whether")
}

func TestAbandonedWriteIsNotOvertaken(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})
	ctx, cancel := context.WithCancel(t.Context())
	var held *command
	m.onNext(1, scsi.OpWrite10, func(c *command) {
		held = c
		cancel()
	})
	_, err := disk.WriteAtContext(ctx, random(1, 512), 0)
	wantError(t, err, context.Canceled, "")

	newer := background(func() error { return write(disk, random(2, 512), 0) })
	time.Sleep(50 * time.Millisecond) // Time enough to overtake, if it could.
	m.change(func() { m.execute(held) })
	check(t, <-newer)
	wantBytes(t, disk, random(2, 512), 0)
}

func TestTargetsPingIsAnswered(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})
	answers := make(chan iscsi.Header, 1)
	m.onPDU(func(_ *mockConn, pdu iscsi.PDU) bool {
		if pdu.Opcode() == iscsi.OpNOPOut && pdu.Get(iscsi.TaskTag) == iscsi.NoTag {
			answers <- *pdu.Header
		}
		return false
	})
	m.onNext(1, scsi.OpSynchronizeCache10, func(c *command) {
		ping := iscsi.NewHeader(iscsi.OpNOPIn, iscsi.Final, iscsi.NoTag)
		ping.Set(iscsi.TransferTag, 77)
		ping.SetLUN(scsi.EncodeLUN(138))
		c.conn.send(ping, nil)
		m.execute(c)
	})
	check(t, disk.Sync(t.Context()))
	if h := <-answers; h.Get(iscsi.TransferTag) != 77 || h.LUN() != scsi.EncodeLUN(138) {
		t.Errorf("the answer is %x", h)
	}
}

func TestMisbehaviourCostsOnlyTheSession(t *testing.T) {
	altered := func(op iscsi.Opcode, data int, alter func(*iscsi.Header)) func(*command) {
		return func(c *command) {
			h := reply(op, c.PDU)
			alter(&h)
			c.conn.send(h, make([]byte, data))
		}
	}
	asIs := func(*iscsi.Header) {}
	for name, answer := range map[string]func(*command){
		"GOOD without data": altered(iscsi.OpResponse, 0, asIs),
		"a foreign tag":     altered(iscsi.OpResponse, 0, func(h *iscsi.Header) { h.Set(iscsi.TaskTag, 0xfff) }),
		"a stale tag":       altered(iscsi.OpResponse, 0, func(h *iscsi.Header) { h.Set(iscsi.TaskTag, h.Get(iscsi.TaskTag)-1<<12) }),
		"too much data":     altered(iscsi.OpDataIn, 41<<10, asIs),
		"a wrong offset":    altered(iscsi.OpDataIn, 512, func(h *iscsi.Header) { h.Set(iscsi.BufferOffset, 1<<31) }),
		"R2T for a read":    altered(iscsi.OpR2T, 0, func(h *iscsi.Header) { h.Set(iscsi.DesiredLength, 512) }),
		"a login response":  altered(iscsi.OpLoginResponse, 0, asIs),
		"a task response":   altered(iscsi.OpTaskResponse, 0, asIs),
		"a logout response": altered(iscsi.OpLogoutResponse, 0, asIs),
		"a reject":          altered(iscsi.OpReject, 48, asIs),
		"a command":         altered(iscsi.OpCommand, 0, asIs),
		"CONDITION MET":     func(c *command) { c.status(scsi.StatusConditionMet, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMock(t, nil)
			disk := dial(t, m.url(), initiator.Options{})
			m.onNext(1, scsi.OpRead10, answer)
			roundTrip(t, disk, 1)
			if n := disk.Paths()[0].Reconnects; n != 1 {
				t.Errorf("%d reconnects", n)
			}
		})
	}
}

func TestShortReadFails(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})
	m.onNext(1, scsi.OpRead10, func(c *command) { c.answer(make([]byte, 512)) })
	_, err := disk.ReadAt(make([]byte, 1024), 0)
	wantError(t, err, nil, "residual of 512")
}

// FuzzTarget replaces the answer to the nth request with any PDU, or its data with any data.
func FuzzTarget(f *testing.F) {
	for n := range uint8(16) {
		f.Add(n, true, random(n, 64))
		f.Add(n, true, slices.Repeat([]byte{0xff}, int(n)))
		f.Add(n, false, append([]byte{byte(iscsi.OpNOPIn) + n%7, 0x80}, random(n, 70)...))
	}
	f.Fuzz(func(t *testing.T, n uint8, asData bool, junk []byte) {
		m := newMock(t, &medium{bytes: make([]byte, mockSize), active: 1})
		m.change(func() { m.group = 1 })
		m.onPDU(func(c *mockConn, pdu iscsi.PDU) bool {
			n--
			switch {
			case n != 0xff:
				return false
			case asData && pdu.Opcode() == iscsi.OpLogin:
				c.send(iscsi.NewHeader(iscsi.OpLoginResponse, pdu.Flags(), pdu.Get(iscsi.TaskTag)), junk)
			case asData:
				(&command{PDU: pdu, conn: c}).answer(junk)
			default:
				var h iscsi.Header
				data := junk[copy(h[:], junk):]
				h.Set(iscsi.TaskTag, pdu.Get(iscsi.TaskTag))
				h[4] = 0
				c.send(h, data)
			}
			return true
		})
		const limit = 50 * time.Millisecond
		disk, err := initiator.Dial(t.Context(), m.url(), initiator.Options{InitiatorName: "fuzz", LoginTimeout: limit, CommandTimeout: limit, FailAfter: limit})
		if err != nil {
			wantError(t, err, nil, "")
			return
		}
		_, _ = disk.ReadAt(make([]byte, 512), 0)
		_ = disk.WriteZeroes(t.Context(), 0, 8192)
		_, _ = disk.Reservations().Registrants(t.Context())
		_, _ = disk.Reservations().Status(t.Context())
		check(t, disk.Close())
	})
}
