package reactor

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// pollTime covers a peer's turn-around on the same machine or a fast fabric. Sleeping and waking
	// cost about a third of it.
	pollTime = 60 * time.Microsecond
	// A loop that has polled in vain freeMisses times in a row leaves out one poll, then two, and so on
	// up to maxSkips. That covers a slow peer, and one that needs this very core.
	freeMisses = 4
	maxSkips   = 128
	// keepThreadTime is as long as Go lets a system call keep its processor.
	keepThreadTime = 10 * time.Millisecond
	// yieldEvery is less than Go's time slice. Going over that costs a signal, and has the runtime's
	// monitor thread wake dozens of times.
	yieldEvery = 7 * time.Millisecond
	// yieldAfterServed is the longest that a loop runs on once a member waits for another goroutine.
	// That may be queued behind the loop, while the other processors are busy too.
	yieldAfterServed = time.Millisecond
)

// Crowd counts the loops in a process that hold on to one of Go's processors.
type Crowd struct {
	awake      atomic.Int32
	processors int32
}

// NewCrowd returns a Crowd for the processors that the process has now.
func NewCrowd() *Crowd { return &Crowd{processors: int32(usableCores())} }

func usableCores() int { return min(runtime.GOMAXPROCS(0), runtime.NumCPU()) }

// Slice keeps a goroutine that never parks within Go's time slice. Its zero value is a fresh one.
type Slice struct{ end time.Time }

// Renew yields if the slice is nearly over.
func (s *Slice) Renew(now time.Time) {
	if !now.Before(s.end) {
		if !s.end.IsZero() {
			runtime.Gosched()
		}
		s.end = now.Add(yieldEvery)
	}
}

func (s *Slice) endBy(limit time.Time) {
	if limit.Before(s.end) {
		s.end = limit
	}
}

// pacer decides how a loop that has found no work waits for more.
type pacer struct {
	crowd   *Crowd // Nil for a loop that always parks.
	serves  bool   // Whether the loop is a reactor's.
	counted bool   // Whether the crowd counts it as awake.
	slice   Slice
	lively  bool // Whether more work is likely soon.

	until         time.Time // Zero unless it is polling.
	misses, skips int
}

// worked records a round that has found work.
func (p *pacer) worked(now time.Time, moreIsLikely bool) {
	if p.crowd == nil {
		return
	}
	if !p.counted {
		p.counted = true
		p.crowd.awake.Add(1)
	}
	p.slice.Renew(now)
	p.lively = moreIsLikely
	if !moreIsLikely {
		p.slice.endBy(now.Add(yieldAfterServed))
	}
	if !p.until.IsZero() {
		p.endPoll(now.Before(p.until))
	}
}

// leave gives the loop's place in the crowd to others, until it next works.
func (p *pacer) leave() {
	if p.counted {
		p.counted, p.lively, p.slice = false, false, Slice{}
		p.crowd.awake.Add(-1)
	}
}

// crowded reports whether loops have all of the processors.
func (p *pacer) crowded() bool { return p.counted && p.crowd.awake.Load() >= p.crowd.processors }

// polls reports whether to take another round at once. Loops poll only while that leaves a processor
// for everything else, unless the process has just one.
func (p *pacer) polls(now time.Time) bool {
	switch {
	case !p.until.IsZero():
		if !now.Before(p.until) {
			p.endPoll(false)
		}
	case !p.lively || p.crowded() && p.crowd.processors > 1:
	case p.skips > 0:
		p.skips--
	default:
		p.until = now.Add(pollTime)
	}
	return !p.until.IsZero()
}

func (p *pacer) endPoll(hit bool) {
	p.until = time.Time{}
	switch {
	case hit:
		p.misses = 0
	case p.misses < freeMisses:
		p.misses++
	default:
		p.skips = 1 << (p.misses - freeMisses)
		if p.skips < maxSkips {
			p.misses++
		}
	}
}

// keepsThread reports whether to sleep in a system call. The kernel alone ends that sleep, where the
// netpoller would wake two or three of Go's threads, but it keeps a processor from other goroutines.
// Only a reactor does so on a process's one processor, since an initiator's next work comes from other
// goroutines as often as from the kernel.
func (p *pacer) keepsThread() bool {
	return p.lively && (!p.crowded() || p.serves && p.crowd.processors == 1)
}
