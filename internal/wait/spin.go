package wait

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// spinTime covers a peer's turn-around on the same machine or a fast fabric. Sleeping and waking
	// cost about a third of it.
	spinTime = 60 * time.Microsecond
	// A connection whose last maxMisses spins found nothing spins again after retryEvery sleeps.
	maxMisses  = 4
	retryEvery = 16
)

// Crowd counts the owners in a process that are awake. They may spin only while that leaves a
// processor for everything else, the netpoller included.
type Crowd struct {
	awake atomic.Int32
	room  int32
}

// NewCrowd returns a Crowd sized for the processors that the process has now.
func NewCrowd() *Crowd {
	return &Crowd{room: int32(runtime.GOMAXPROCS(0) - 1)}
}

// Spinner decides whether an owner that found no work should look again or sleep.
type Spinner struct {
	crowd  *Crowd
	until  time.Time // Zero unless a spin is under way.
	misses int
}

// Join counts the caller as awake until it calls Leave.
func (c *Crowd) Join() Spinner {
	c.awake.Add(1)
	return Spinner{crowd: c}
}

// Leave ends what Join began.
func (s *Spinner) Leave() { s.crowd.awake.Add(-1) }

// Worked records that the owner found work.
func (s *Spinner) Worked() {
	if !s.until.IsZero() {
		s.until, s.misses = time.Time{}, 0
	}
}

// Spin reports whether to look for work again at once.
func (s *Spinner) Spin(now time.Time) bool {
	if s.until.IsZero() {
		if s.crowd.awake.Load() > s.crowd.room {
			return false
		}
		if s.misses >= maxMisses && s.misses%retryEvery != 0 {
			s.misses++
			return false
		}
		s.until = now.Add(spinTime)
	}
	if now.Before(s.until) {
		return true
	}
	s.until = time.Time{}
	s.misses++
	return false
}

// Park sleeps on w, and meanwhile leaves room for others to spin.
func (s *Spinner) Park(w *Waiter, deadline time.Time) {
	s.crowd.awake.Add(-1)
	w.Park(deadline)
	s.crowd.awake.Add(1)
}
