package target

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// session is a connection that has logged in to a target.
type session struct {
	*connection
	id         uint64
	targetName string
	grant      *grant
	nexus      *lun.Nexus
	follower   follower
	limits     sessionLimits

	tasks     []*task // By slot, made as they are needed.
	inFlight  int
	gathering []*task    // Those with unsolicited data still to come.
	managers  []*manager // Requests that wait for other tasks to end.
	sense     [maxSenseSegment]byte

	buffers *arena.Arena
	quota   int // Of each unit.
	lent    int
	early   earlyLoan
	starved []*unit // Those with tasks that wait for a buffer.
	caching []*unit // Those that may keep buffers for reuse.
	exposed bool    // Whether the device may still reach its buffers, because closing the datamover failed.

	relocator iscsi.Relocator // The datamover, if it is one.
	viewer    *task           // The read that may have a view of its disk.

	units    map[diskKey]*unit // Made as they are needed.
	former   []*unit           // Those whose LUN has lost their volume, until their buffers are back.
	lastLUN  uint64
	lastUnit *unit
	noUnit   unit // For LUNs that have no disk.
	timed    bool // Whether this turn has its sample of latency.

	used, resting       bool
	lastUsed, lastHeard time.Time
	lastPing            time.Time
	leaveBy             time.Time // Zero until a logout has been asked for.

	// Status reads these.
	shownInFlight atomic.Int32
	metersMu      sync.Mutex
	meters        meters

	// The server's lock guards these.
	forgotten *tallies // What it did with disks that have been removed. Nil stands for nothing.
	credited  *tallies // The part of all it has done that its host has been credited with. Likewise.
}

func newSession(c *connection, targetName string, granted *grant) *session {
	buffers := c.mover.Buffers()
	s := &session{
		connection: c, targetName: targetName, grant: granted, lastUsed: c.now, lastHeard: c.now, buffers: buffers,
		quota: min(unitQuota, max(buffers.Common()/2, lun.MaxTransfer)), units: map[diskKey]*unit{}, meters: meters{},
	}
	s.noUnit.account = buffers.Open(arena.Owner{}, s.quota, c.member.Wake)
	s.noUnit.key.number = noNumber
	s.relocator, _ = c.mover.(iscsi.Relocator)
	s.nexus = lun.NewNexus(lun.NexusConfig{
		InitiatorName: c.caller.name, ISID: c.key.isid, TargetName: targetName, Disks: granted.disks, ReadOnly: granted.readOnly,
		Wake: c.member.Wake, Refused: (&refusalLog{connection: c}).note,
	})
	s.findLimits()
	return s
}

// regrant moves the session to what a change has left it.
func (s *session) regrant(granted *grant) error {
	if granted == nil {
		return errRevoked
	}
	if !maps.Equal(granted.disks, s.grant.disks) || !maps.Equal(granted.readOnly, s.grant.readOnly) {
		s.nexus.SetAccess(granted.disks, granted.readOnly)
	}
	s.grant, s.lastUnit = granted, nil
	s.findLimits()
	s.retireUnits()
	return nil
}

// advance is the part of a turn between taking requests and sending replies. It reports whether it
// did anything.
func (s *session) advance() (worked bool) {
	if s.buffers.Short() {
		s.trimBuffers()
	}
	if len(s.starved) > 0 {
		worked = s.feedStarved()
	}
	done, aborts := s.nexus.Collect()
	for _, c := range done {
		switch t := s.tasks[c.Slot]; {
		case t.stage == managing:
			t.stage = managed
		case t.Continues:
			s.movePiece(t)
		default:
			s.finish(t)
		}
	}
	if aborts {
		s.withdrawAborted()
	}
	if len(s.limits.waiting) > 0 {
		worked = s.passThrottled() || worked
	}
	if len(s.managers) > 0 {
		worked = s.answerManagers() || worked
	}
	s.nexus.Channel().Submit()
	s.timed = false
	return worked || aborts || len(done) > 0
}

// newTask returns a slot's task, for a request that has just arrived.
func (s *session) newTask(slot iscsi.Slot, pdu iscsi.PDU) *task {
	for len(s.tasks) <= int(slot) {
		s.tasks = append(s.tasks, &task{Command: lun.Command{Slot: len(s.tasks)}})
	}
	s.inFlight++
	t := s.tasks[slot]
	t.LUN, t.tag, t.immediate, t.unit = pdu.LUN(), pdu.Get(iscsi.TaskTag), pdu.Immediate(), s.unitOf(pdu.LUN())
	return t
}

// released frees the task of a slot that the datamover has finished with, if it had one.
func (s *session) released(slot iscsi.Slot) {
	if int(slot) >= len(s.tasks) || s.tasks[slot].stage == idle {
		return
	}
	t := s.tasks[slot]
	s.inFlight--
	t.uses++
	t.enter(idle)
	s.returnBuffer(t)
}

func (s *session) addTrafficTo(total ledger) {
	s.metersMu.Lock()
	defer s.metersMu.Unlock()
	total.add(s.meters)
}
