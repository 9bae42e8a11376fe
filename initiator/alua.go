package initiator

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/scsi"
)

// The asymmetric access states of SPC-4.
const (
	accessOptimized    = 0x0
	accessNonOptimized = 0x1
	accessStandby      = 0x2
	accessDependsOnLBA = 0x4
)

// takeoverGrace lets an active path that only stumbled return before the disk is moved.
const takeoverGrace = time.Second

// readAccess finds the state of the session's port group, and which groups serve I/O.
func (s *session) readAccess(ctx context.Context, d *description) error {
	const headerSize, groupSize, portSize = 4, 8, 4
	b, err := s.run(ctx, scsi.ReportTargetPortGroups(answerSize), nil, answerSize)
	if hasSense(err, scsi.KeyIllegalRequest) {
		return nil
	} else if e := pathFault(err); e != nil {
		d.state = e.pathState()
		return nil
	} else if err != nil {
		return err
	}
	if len(b) < headerSize {
		return nil
	}
	b = b[headerSize:min(int64(len(b)), headerSize+int64(binary.BigEndian.Uint32(b)))]
	for ; len(b) >= groupSize; b = b[min(len(b), groupSize+portSize*int(b[7])):] {
		group, state := binary.BigEndian.Uint16(b[2:]), pathStateOf(b[0]&0x0f)
		if state.serves() {
			d.servingGroups = append(d.servingGroups, group)
		}
		if group == d.group {
			d.alua, d.state = true, state
		}
	}
	return nil
}

func pathStateOf(access byte) PathState {
	switch access {
	case accessOptimized:
		return PathActive
	case accessNonOptimized, accessDependsOnLBA:
		return PathNonOptimized
	case accessStandby:
		return PathStandby
	}
	return PathUnavailable
}

// takeover is the state of asking standby paths to become active, one at a time and in turn.
type takeover struct {
	running bool
	next    int
	ended   time.Duration
}

// seekTakeover asks a standby path to take over if none is active and somebody waits for the disk. An
// idle initiator leaves the disk where it is, since another may be using it there.
func (q *Queue) seekTakeover() {
	t := &q.takeover
	if t.running || !slices.ContainsFunc(q.paths, (*path).canTakeOver) ||
		slices.ContainsFunc(q.paths, func(p *path) bool { return p.verified() && p.state.serves() }) {
		return
	}
	switch needed := q.waiting.Len()+len(q.delayed) > 0 || q.wanted || q.failure != nil; {
	case q.disk == nil && q.allTried(): // Opening needs a size, which this standby does not tell.
	case q.disk != nil && !needed:
		q.outage = max(q.outage, q.now-takeoverGrace) // An outage that is our own choice does not count.
		return
	case q.disk == nil || q.now-q.outage < takeoverGrace:
		return
	}
	for i := 0; i < len(q.paths) && q.now-t.ended >= takeoverGrace; i++ {
		p := q.paths[t.next]
		if t.next = (t.next + 1) % len(q.paths); p.canTakeOver() && !p.session.inDoubt() {
			q.takeOver(p.session)
			return
		}
	}
}

func (p *path) canTakeOver() bool {
	return p.verified() && p.state == PathStandby && p.session.disk.takesOver
}

func (q *Queue) takeOver(s *session) {
	q.takeover.running = true
	list := binary.BigEndian.AppendUint16([]byte{4: accessOptimized, 5: 0}, s.disk.group)
	cdb := scsi.CDB{0: byte(scsi.OpMaintenanceOut), 1: byte(scsi.ActionSetTargetPortGroups), 9: byte(len(list))}
	q.helpers.Go(func() {
		_, err := s.run(q.background, cdb, list, 0)
		q.post(func() {
			q.takeover.running, q.takeover.ended = false, q.now
			s.doubt()
			if err == nil {
				q.count(&q.status.stats.Takeovers)
				s.path.log().Info("a standby path took over")
			} else if !q.closed {
				s.path.log().Warn("a standby path did not take over", zap.String("error", err.Error()))
			}
		})
	})
}
