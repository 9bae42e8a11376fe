package initiator

import (
	"context"
	"encoding/binary"

	"github.com/goiser/goiser/internal/scsi"
)

// The asymmetric access states of SPC-4.
const (
	accessOptimized    = 0x0
	accessNonOptimized = 0x1
	accessStandby      = 0x2
	accessDependsOnLBA = 0x4
)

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
