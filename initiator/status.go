package initiator

import (
	"slices"
	"sync"
	"sync/atomic"
)

// status is what the owner publishes for other goroutines to read.
type status struct {
	info atomic.Pointer[Info]

	mu    sync.Mutex
	paths []PathStatus
	stats Stats
}

func (s *status) copyPaths() []PathStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.paths)
}

func (s *status) setPaths(paths []PathStatus) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paths = paths
}

func (s *status) copyStats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stats
}

// count adds more to the statistics.
func (s *status) count(more Stats) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stats.Retries += more.Retries
	s.stats.Timeouts += more.Timeouts
	s.stats.Reconnects += more.Reconnects
	s.stats.Fences += more.Fences
	s.stats.Takeovers += more.Takeovers
}
