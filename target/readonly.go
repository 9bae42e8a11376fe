package target

import (
	"context"

	"go.uber.org/zap"
)

// readOnlyLUNs returns the LUNs that a grant shows and does not let the initiator change.
func (g *grant) readOnlyLUNs() map[uint16]bool {
	if !g.ReadOnly && len(g.ReadOnlyLUNs) == 0 {
		return nil
	}
	luns := map[uint16]bool{}
	for _, number := range g.ReadOnlyLUNs {
		luns[number] = true
	}
	if g.ReadOnly {
		for number := range g.disks {
			luns[number] = true
		}
	}
	return luns
}

// finishWrites waits for the writes of sessions that may no longer write to a disk. It then flushes the
// disk, since an initiator does not flush one that is write protected.
func (s *Server) finishWrites(d *disk, sessions []*session) {
	_ = awaitAccess(context.Background(), sessions) // Only its context can fail it.
	d.storage.queue.Volume().Fence()
	if err := d.storage.queue.Flush(); err != nil {
		s.log.Error("a disk could not be flushed when it became read-only to a host", zap.String("disk", d.config.Name), zap.Error(err))
	}
}
