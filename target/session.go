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
	id            uint64
	targetName    string
	grant         *grant
	nexus         *lun.Nexus
	accessUpdates accessUpdates
	limits        sessionLimits

	tasks              []*task // By slot. Each is nil until its slot is used.
	inFlight           int
	expectingData      []*task              // The tasks with unsolicited data still to come.
	managementRequests []*managementRequest // Requests that wait for other tasks to end.
	sense              [maxSenseSegment]byte

	buffers        *arena.Arena
	quota          int // The bytes of buffers that one LUN's commands may hold.
	lent           int
	early          earlyLoan
	needingBuffers []*unitState // The LUNs with tasks that wait for a buffer.
	caching        []*unitState // The LUNs that may be keeping free buffers for reuse.
	buffersExposed bool         // Whether the device may still reach its buffers, because closing the datamover failed.

	relocator iscsi.Relocator // The datamover, if it is one.
	viewTask  *task           // The read that may have a view of its disk.

	units          map[diskKey]*unitState // Made as they are needed.
	retiredUnits   []*unitState           // Those of volumes that the session has lost, until their buffers are back.
	lastLUN        uint64
	lastUnit       *unitState
	noUnit         unitState // For LUNs that have no disk.
	latencySampled bool      // Whether a command of this turn has been chosen as the latency sample.

	used, resting       bool
	lastUsed, lastHeard time.Time
	lastPing            time.Time
	logoutDeadline      time.Time // Zero until a logout has been asked for.

	// Status reads these.
	publishedInFlight atomic.Int32
	metersMu          sync.Mutex
	meters            meters

	// The server's lock guards these.
	removedDiskTraffic *tallies // Its traffic to disks that have been removed, or nil if there was none.
	credited           *tallies // How much of its traffic its host's counters already include, or nil if none.
}

func newSession(c *connection, targetName string, granted *grant) *session {
	buffers := c.mover.Buffers()
	s := &session{
		connection: c, targetName: targetName, grant: granted, lastUsed: c.now, lastHeard: c.now, buffers: buffers,
		quota: min(unitQuota, max(buffers.Common()/2, lun.MaxTransfer)), units: map[diskKey]*unitState{}, meters: meters{},
	}
	s.noUnit.account = buffers.Open(arena.Owner{}, s.quota, c.member.Wake)
	s.noUnit.key.number = noNumber
	s.relocator, _ = c.mover.(iscsi.Relocator)
	s.nexus = lun.NewNexus(lun.NexusConfig{
		InitiatorName: c.peer.name, ISID: c.key.isid, TargetName: targetName, Disks: granted.disks, ReadOnly: granted.readOnly,
		Wake: c.member.Wake, Refused: (&refusalLog{connection: c}).note,
	})
	s.findLimits()
	return s
}

// applyGrant gives the session the disks and limits of a new grant. A nil grant ends the session.
func (s *session) applyGrant(granted *grant) error {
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

func (s *session) addTrafficTo(total trafficTotals) {
	s.metersMu.Lock()
	defer s.metersMu.Unlock()
	total.add(s.meters)
}
