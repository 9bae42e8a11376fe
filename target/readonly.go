package target

import (
	"sync"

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

// follower tells a reload when a session has taken up the latest catalog.
type follower struct {
	mu      sync.Mutex
	catalog *catalog
	caught  chan struct{} // Made by the first to wait, and closed when the session catches up.
}

// noteCatalog is called by the session once its access is that of the catalog.
func (s *session) noteCatalog() {
	f := &s.follower
	f.mu.Lock()
	defer f.mu.Unlock()
	f.catalog = s.catalog
	if f.caught != nil && f.catalog == s.server.catalog.Load() {
		close(f.caught)
		f.caught = nil
	}
}

// awaitCatalog returns once the session has taken up the latest catalog, or has ended.
func (s *session) awaitCatalog() {
	f := &s.follower
	f.mu.Lock()
	current := f.catalog == s.server.catalog.Load()
	if f.caught == nil {
		f.caught = make(chan struct{})
	}
	caught := f.caught
	f.mu.Unlock()
	if !current {
		select {
		case <-caught:
		case <-s.gone:
		}
	}
}

// finishWrites waits for the writes of sessions that may no longer write to a disk. It then flushes the
// disk, since an initiator does not flush one that is write protected.
func (s *Server) finishWrites(d *disk, sessions []*session) {
	for _, each := range sessions {
		each.awaitCatalog()
	}
	d.storage.queue.Volume().Fence()
	if err := d.storage.queue.Flush(); err != nil {
		s.log.Error("a disk could not be flushed when it became read-only to a host", zap.String("disk", d.config.Name), zap.Error(err))
	}
}
