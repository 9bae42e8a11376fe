package target

import (
	"maps"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/throttle"
)

// noNumber stands for a disk that has no LUN in the configuration.
const noNumber = -1

// unitState is what one session keeps for one logical unit: its buffers, counters and rate limits. Its commands
// get their buffers in order of arrival, so a command that waits for an older one never holds a buffer which
// that one needs. The arena bounds what all sessions hold for one volume, so a disk that stalls cannot take the
// buffers of the others.
type unitState struct {
	key                  diskKey
	storage              *storage
	account              *arena.Account
	bufferQueue          fifo.Queue[*task]
	needsBuffer, caching bool                 // Whether it is in the session's needingBuffers, and in its caching.
	meters               *[commandKinds]meter // Nil if there is no disk.
	stopCounting         func()               // Stops crediting the meters to the disk's log pages.

	flow          throttle.Flow
	throttleQueue fifo.Queue[*task] // The tasks that its limits have yet to allow, oldest first.
	retry         time.Time         // When to try the first of those again.
	throttling    bool              // Whether it is in the session's limits.waiting.
}

func (s *session) unitOf(address uint64) *unitState {
	if s.lastUnit != nil && s.lastLUN == address {
		return s.lastUnit
	}
	seen, valid := scsi.DecodeLUN(address)
	d := s.grant.entries[seen]
	if !valid || d == nil {
		return &s.noUnit
	}
	key := s.grant.keyOf(seen)
	u := s.units[key]
	if u == nil {
		u = s.newUnit(key, d)
		s.units[key] = u
	}
	s.lastLUN, s.lastUnit = address, u
	return u
}

func (s *session) newUnit(key diskKey, d *disk) *unitState {
	u := &unitState{key: key, storage: d.storage}
	var owner arena.Owner
	owner.Disk, owner.Domain = u.storage.queue.IDs()
	u.account = s.buffers.Open(owner, s.quota, s.member.Wake)
	s.metersMu.Lock()
	u.meters = s.meters.of(meterKey{s.targetName, key, s.transport})
	s.metersMu.Unlock()
	u.stopCounting = d.CountTraffic(trafficOf(u.meters))
	s.applyLimits(u, d)
	return u
}

// retireUnits brings the session's LUNs in line with a new grant. A LUN that has a new volume gets new state, so
// that buffers which the old volume still holds do not count against it.
func (s *session) retireUnits() {
	if len(s.units)+len(s.retiredUnits) == 0 {
		return
	}
	disks := make(map[diskKey]*disk, len(s.units))
	for seen, d := range s.grant.entries {
		if key := s.grant.keyOf(seen); s.units[key] != nil {
			disks[key] = d
		}
	}
	for key, u := range s.units {
		u.stopCounting() // The same volume may now be another logical unit.
		if d := disks[key]; d == nil || d.storage != u.storage {
			delete(s.units, key)
			s.retiredUnits = append(s.retiredUnits, u)
			u.liftLimits()
		} else {
			u.stopCounting = d.CountTraffic(trafficOf(u.meters))
			s.applyLimits(u, d)
		}
	}
	s.retiredUnits = slices.DeleteFunc(s.retiredUnits, func(u *unitState) bool {
		unused := u.account.Lent() == 0 && u.bufferQueue.Len()+u.throttleQueue.Len() == 0
		if unused {
			u.account.Close()
		}
		return unused
	})
}

// closeAccounts is the last step of a session, once every buffer is back.
func (s *session) closeAccounts() {
	for _, u := range s.units {
		u.stopCounting()
	}
	for _, u := range slices.AppendSeq(append(s.retiredUnits, &s.noUnit), maps.Values(s.units)) {
		u.account.Close()
	}
}
