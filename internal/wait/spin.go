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
	// dozeTime is as long as Go lets a system call keep its processor.
	dozeTime = 10 * time.Millisecond
	// yieldEvery is less than Go's time slice. Going over that costs a signal, and has the runtime's
	// monitor thread wake dozens of times.
	yieldEvery = 7 * time.Millisecond
)

// Crowd counts the owners in a process that hold on to one of Go's processors. They may spin or doze
// only while that leaves one for everything else, the netpoller included.
type Crowd struct {
	awake              atomic.Int32
	dozeRoom, spinRoom int32
}

// NewCrowd returns a Crowd sized for the processors that the process has now.
func NewCrowd() *Crowd {
	processors := runtime.GOMAXPROCS(0)
	return &Crowd{dozeRoom: int32(processors - 1), spinRoom: int32(min(processors, runtime.NumCPU()) - 1)}
}

// Slice keeps a goroutine that never parks within Go's time slice. Its zero value is a fresh one.
type Slice struct{ began time.Time }

// Renew yields if the slice is nearly over.
func (s *Slice) Renew(now time.Time) {
	if now.Sub(s.began) >= yieldEvery {
		if !s.began.IsZero() {
			runtime.Gosched()
		}
		s.began = now
	}
}

// Spinner decides whether an owner that found no work should look again, doze or park.
type Spinner struct {
	crowd  *Crowd
	until  time.Time // Zero unless a spin is under way.
	misses int
	slice  Slice
	lively bool // Whether there has been work since a doze last ran out.
}

// Join counts the caller as awake until it calls Leave.
func (c *Crowd) Join() Spinner {
	c.awake.Add(1)
	return Spinner{crowd: c}
}

// Leave ends what Join began.
func (s *Spinner) Leave() { s.crowd.awake.Add(-1) }

// Worked records that the owner found work.
func (s *Spinner) Worked(now time.Time) {
	s.slice.Renew(now)
	if s.lively = true; !s.until.IsZero() {
		s.until, s.misses = time.Time{}, 0
	}
}

// Spin reports whether to look for work again at once.
func (s *Spinner) Spin(now time.Time) bool {
	if s.until.IsZero() {
		if s.crowd.awake.Load() > s.crowd.spinRoom {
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

// Doze sleeps on the owner's own thread, until w is woken, an interest is ready or patience ends.
// The kernel alone ends that sleep, where the netpoller would wake two or three of Go's threads. If
// it returns false, more work is not likely soon, and the owner should park.
func (s *Spinner) Doze(w *Waiter, interests []Interest, patience time.Duration) bool {
	s.lively = s.lively && s.crowd.awake.Load() <= s.crowd.dozeRoom && w.doze(interests, min(patience, dozeTime))
	return s.lively
}

// Park sleeps on w, and meanwhile leaves room for others to spin.
func (s *Spinner) Park(w *Waiter, deadline time.Time) {
	s.crowd.awake.Add(-1)
	w.Park(deadline)
	s.crowd.awake.Add(1)
	s.slice = Slice{}
}
