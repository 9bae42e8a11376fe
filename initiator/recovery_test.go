package initiator_test

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

func awaitState(t *testing.T, disk *initiator.Disk, path int, state initiator.PathState) {
	t.Helper()
	eventually(t, "a path is "+string(state), func() bool { return disk.Paths()[path].State == state })
}

func TestIOOutlivesARestart(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		config := oneDisk(target.Disk{Backend: memory(t)})
		config.Targets[0].Access = []target.Rule{{CHAP: alice}}
		s := serve(t, config)
		disk := dial(t, s.url(scheme), initiator.Options{CHAP: alice})
		for round, stop := range []func() error{func() error { return s.Shutdown(t.Context()) }, func() error { return s.Close() }} {
			data := random(byte(round), diskSize)
			writing := background(func() error { return write(disk, data, 0) })
			check(t, stop())
			awaitState(t, disk, 0, initiator.PathConnecting)
			s.start(t)
			check(t, <-writing)
			wantBytes(t, disk, data, 0)
		}
		if path := disk.Paths()[0]; path.Reconnects != 2 || path.Transport != scheme || path.Error != "" {
			t.Errorf("the path is %+v", path)
		}
	})
}

func TestIOFailsAfterTheLimitAndResumes(t *testing.T) {
	s := serveMemory(t)
	disk := dial(t, s.url(initiator.TCP), initiator.Options{FailAfter: 300 * time.Millisecond})
	check(t, s.Close())
	wantError(t, write(disk, random(1, 512), 0), initiator.ErrTimeout, "no working path")
	wantError(t, disk.Sync(t.Context()), initiator.ErrTimeout, "")
	s.start(t)
	awaitState(t, disk, 0, initiator.PathActive)
	wantBytes(t, disk, make([]byte, 512), 0)
}

func TestCancelledWriteIsNeverSent(t *testing.T) {
	s := serveMemory(t)
	disk := dial(t, s.url(initiator.TCP), initiator.Options{})
	check(t, s.Close())
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := disk.WriteAtContext(ctx, random(1, 2<<20), 0)
	wantError(t, err, context.DeadlineExceeded, "")
	s.start(t)
	check(t, write(disk, []byte{0}, 0)) // This needs all the buffers back.
	wantBytes(t, disk, make([]byte, 2<<20), 0)
}

func TestAnotherDiskIsNeverWritten(t *testing.T) {
	for name, replace := range map[string]func(*testing.T, *server){
		"after a restart": func(t *testing.T, s *server) {
			check(t, s.Close())
			s.start(t)
		},
		"within a session": func(t *testing.T, s *server) {
			_, err := s.Reload(s.config)
			check(t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, other := serveMemory(t), memory(t)
			disk := dial(t, s.url(initiator.TCP), initiator.Options{})
			s.config.Targets = oneDisk(target.Disk{Name: "other", Backend: other}).Targets
			replace(t, s)
			wantError(t, write(disk, random(1, 512), 0), initiator.ErrIdentityChanged, disk.Info().Serial)
			wantBytes(t, other, make([]byte, 512), 0)
		})
	}
}

func TestPathsMustLeadToOneDisk(t *testing.T) {
	options := initiator.Options{Paths: []string{serveMemory(t).url(initiator.ISERTCP)}}
	wantError(t, dialError(t, serveMemory(t).url(initiator.TCP), options), initiator.ErrIdentityChanged, "check the URLs")

	small, large := newMock(t, nil), newMock(t, &medium{bytes: make([]byte, 2*mockSize)})
	wantError(t, dialError(t, small.url(), initiator.Options{Paths: []string{large.url()}}), initiator.ErrIdentityChanged, "bytes in blocks")
}

func TestLUNsComeAndGo(t *testing.T) {
	mine := target.Disk{LUN: 138, Backend: memory(t)}
	s := serve(t, oneDisk(mine))
	disk := dial(t, s.url(initiator.ISERTCP), initiator.Options{})
	reload := func(disks ...target.Disk) {
		s.config.Targets = []target.Target{{Name: targetName, Disks: disks}}
		_, err := s.Reload(s.config)
		check(t, err)
	}
	for lun := range uint16(10) {
		reload(mine, target.Disk{LUN: lun, Backend: backend.NewNull(diskSize)})
		roundTrip(t, disk, byte(lun))
	}
	reload()
	wantError(t, write(disk, make([]byte, 512), 0), initiator.ErrNoLUN, "")
	if stats := disk.Stats(); stats.Reconnects != 0 {
		t.Errorf("stats are %+v", stats)
	}
}

func TestIdleDiskSeesGrowth(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{PingInterval: 300 * time.Millisecond})
	m.change(func() { m.bytes = make([]byte, 2*mockSize) })
	m.onNext(1, scsi.OpTestUnitReady, func(c *command) { c.fail(scsi.KeyUnitAttention, scsi.CodeCapacityChanged) })
	eventually(t, "the disk grows", func() bool { return disk.Size() == 2*mockSize })
	check(t, write(disk, []byte("last"), 2*mockSize-4))
}

func TestLogoutRequestLetsCommandsFinish(t *testing.T) {
	m := newMock(t, nil)
	disk := dial(t, m.url(), initiator.Options{})
	var logouts int
	m.onPDU(func(_ *mockConn, pdu iscsi.PDU) bool {
		if pdu.Opcode() == iscsi.OpLogout {
			logouts++
		}
		return false
	})
	m.onNext(1, scsi.OpWrite10, func(c *command) {
		request := iscsi.NewHeader(iscsi.OpAsync, iscsi.Final, iscsi.NoTag)
		request.SetLogoutRequest(10)
		c.conn.send(request, nil)
		m.execute(c)
	})
	roundTrip(t, disk, 1)
	m.change(func() {
		if stats := disk.Stats(); logouts != 1 || stats != (initiator.Stats{Reconnects: 1}) {
			t.Errorf("%d logouts, and stats are %+v", logouts, stats)
		}
	})
}

// gateways returns two mocks of one disk in separate port groups.
func gateways(t *testing.T, active uint16) (first, second *mock) {
	shared := &medium{bytes: make([]byte, mockSize), active: active}
	first, second = newMock(t, shared), newMock(t, shared)
	shared.change(func() { first.group, second.group = 1, 2 })
	return first, second
}

func TestStandbyTakesOverOnlyWhenNoneIsActive(t *testing.T) {
	standby, active := gateways(t, 2)
	disk := dial(t, standby.url(), initiator.Options{Paths: []string{active.url()}, FenceAfter: initiator.Forever})
	roundTrip(t, disk, 1)
	if state := disk.Paths()[0].State; state != initiator.PathStandby || standby.ran(scsi.OpMaintenanceOut) != 0 {
		t.Fatalf("the first path is %s", state)
	}
	active.onNext(-1, scsi.OpWrite10, func(*command) { go active.stop() })
	roundTrip(t, disk, 2)
	if stats := disk.Stats(); stats.Takeovers != 1 || stats.Fences != 0 {
		t.Errorf("stats are %+v", stats)
	}
}

func TestIdleInitiatorLeavesTheDiskWhereItIs(t *testing.T) {
	const failAfter = 2 * time.Second
	mine, _ := gateways(t, 1)
	disk := dial(t, mine.url(), initiator.Options{FailAfter: failAfter, PingInterval: 300 * time.Millisecond})
	mine.change(func() { mine.active = 2 })
	awaitState(t, disk, 0, initiator.PathStandby)
	time.Sleep(failAfter + failAfter/4)
	if n := mine.ran(scsi.OpMaintenanceOut); n != 0 {
		t.Fatalf("%d takeovers with no I/O waiting", n)
	}
	roundTrip(t, disk, 1)
}

func TestIOFollowsTheActiveGroup(t *testing.T) {
	first, second := gateways(t, 0)
	disk := dial(t, first.url(), initiator.Options{Paths: []string{second.url()}})
	roundTrip(t, disk, 1)
	first.change(func() { first.active = 3 - first.active })
	roundTrip(t, disk, 2)
	if n := first.ran(scsi.OpMaintenanceOut); n != 1 {
		t.Errorf("%d takeovers, want the one at the start", n)
	}
}

func TestWritesWaitWhereNoFenceReaches(t *testing.T) {
	const fenceAfter = 400 * time.Millisecond
	first := newMock(t, nil)
	second := newMock(t, first.medium)
	second.name += "-other"
	disk := dial(t, first.url(), initiator.Options{Paths: []string{second.url()}, FenceAfter: fenceAfter})
	first.onNext(-1, scsi.OpWrite10, func(*command) { go first.stop() })
	began := time.Now()
	roundTrip(t, disk, 1)
	if took := time.Since(began); took < fenceAfter || disk.Stats().Fences != 0 {
		t.Errorf("the write was sent again after %v, and stats are %+v", took, disk.Stats())
	}
}

func TestEarlierProcessIsFencedOnADeadPath(t *testing.T) {
	live := newMock(t, nil)
	dead := newMock(t, live.medium)
	dead.stop()
	var logins [][6]byte
	live.onPDU(func(_ *mockConn, pdu iscsi.PDU) bool {
		if _, next := pdu.Stages(); pdu.Opcode() == iscsi.OpLogin && next == iscsi.FullFeature {
			logins = append(logins, *pdu.ISID())
		}
		return false
	})
	isid := initiator.NewISID()
	live.onNext(1, scsi.OpWrite10, func(c *command) {
		if !slices.Contains(logins, isid) {
			t.Error("a write came before the dead path's ISID was reinstated")
		}
		live.execute(c)
	})
	disk := dial(t, dead.url(), initiator.Options{Paths: []string{live.url()}, ISID: isid, FenceAfter: initiator.Forever})
	roundTrip(t, disk, 1)
	if bytes.HasPrefix(isid[:], []byte{0x00, 0x02, 0x3d}) || disk.Paths()[0].ISID == disk.Paths()[1].ISID {
		t.Errorf("the paths are %+v", disk.Paths())
	}
}
