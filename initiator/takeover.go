package initiator

import (
	"encoding/binary"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/scsi"
)

// takeoverGrace gives an active path time to return from a brief failure before a standby is asked to take
// over. It is also the pause between two attempts.
const takeoverGrace = time.Second

// takeover asks standby paths to become active, with SET TARGET PORT GROUPS. It asks one at a time, and
// each in turn. Only the owner uses it.
type takeover struct {
	owner   *owner
	running bool
	next    int           // The index of the path to consider first.
	ended   time.Duration // When the last attempt ended.
}

// startIfNeeded asks a standby path to take over if no path serves I/O and somebody waits for the disk. An
// idle initiator leaves the disk where it is, since another initiator may be using it there.
func (t *takeover) startIfNeeded() {
	paths, now := &t.owner.paths, t.owner.now
	if t.running || !slices.ContainsFunc(paths.all, (*path).canTakeOver) ||
		slices.ContainsFunc(paths.all, func(p *path) bool { return p.verified() && p.state.serves() }) {
		return
	}
	needed := t.owner.io.hasWaiting() || paths.callerWaits || paths.failure != nil
	switch {
	case paths.disk == nil && paths.allTried(): // Opening needs the disk's size, and no standby has told it.
	case paths.disk != nil && !needed:
		// The time for which we choose not to take over must not count towards FailAfter.
		paths.outageStart = max(paths.outageStart, now-takeoverGrace)
		return
	case paths.disk == nil || now-paths.outageStart < takeoverGrace:
		return
	}
	if now-t.ended < takeoverGrace {
		return
	}
	for range paths.all {
		p := paths.all[t.next]
		t.next = (t.next + 1) % len(paths.all)
		if p.canTakeOver() && !p.session.awaitsInspection() {
			t.start(p.session)
			return
		}
	}
}

func (p *path) canTakeOver() bool {
	return p.verified() && p.state == PathStandby && p.session.disk.explicitALUA
}

// start asks the target to make the session's port group active and optimized.
func (t *takeover) start(s *session) {
	t.running = true
	list := binary.BigEndian.AppendUint16([]byte{4: accessOptimized, 5: 0}, s.disk.group)
	cdb := scsi.CDB{0: byte(scsi.OpMaintenanceOut), 1: byte(scsi.ActionSetTargetPortGroups), 9: byte(len(list))}
	shared := t.owner.shared
	shared.goroutines.Go(func() {
		_, err := s.run(shared.background, cdb, list, 0)
		shared.mailbox.post(func(o *owner) {
			o.takeover.running, o.takeover.ended = false, o.now
			s.requestInspection()
			if err == nil {
				shared.status.count(Stats{Takeovers: 1})
				s.path.log().Info("a standby path took over")
			} else if !o.closed {
				s.path.log().Warn("a standby path did not take over", zap.String("error", err.Error()))
			}
		})
	})
}
