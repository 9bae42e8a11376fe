package rig

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/target/backend"
)

// Stallable is a backend whose reads and writes can be made to wait. It has none of the optional
// interfaces, so no command is answered by an attempt that cannot block.
type Stallable struct {
	backend.Backend
	gate    sync.RWMutex
	waiting atomic.Int32
}

// Stall makes reads and writes wait until resume is called, or the test ends.
func (s *Stallable) Stall(t testing.TB) (resume func()) {
	s.gate.Lock()
	resume = sync.OnceFunc(s.gate.Unlock)
	t.Cleanup(resume)
	return resume
}

// Waiting returns how many calls have yet to reach the backend.
func (s *Stallable) Waiting() int { return int(s.waiting.Load()) }

func (s *Stallable) enter() {
	s.waiting.Add(1)
	s.gate.RLock()
	s.waiting.Add(-1)
}

// ReadAt implements backend.Backend.
func (s *Stallable) ReadAt(p []byte, off int64) (int, error) {
	s.enter()
	defer s.gate.RUnlock()
	return s.Backend.ReadAt(p, off)
}

// WriteAt implements backend.Backend.
func (s *Stallable) WriteAt(p []byte, off int64) (int, error) {
	s.enter()
	defer s.gate.RUnlock()
	return s.Backend.WriteAt(p, off)
}
