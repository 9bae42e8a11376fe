package reactor

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// pollTime is how long a loop busy-polls before it sleeps. It is enough for a peer on the same machine or a
	// fast fabric to answer. Sleeping and waking cost about a third of it.
	pollTime = 60 * time.Microsecond
	// After freeMisses busy-polls in a row that found nothing, a loop skips one, then two, and so on up to
	// maxSkips. This saves CPU when the peer is slow, or needs this same core in order to answer.
	freeMisses = 4
	maxSkips   = 128
	// keepThreadTime is how long the Go runtime lets a system call keep its processor.
	keepThreadTime = 10 * time.Millisecond
	// yieldEvery is less than Go's time slice. Going over that costs a signal, and has the runtime's
	// monitor thread wake dozens of times.
	yieldEvery = 7 * time.Millisecond
	// yieldAfterServed is how soon a loop yields once a member waits for another goroutine. That goroutine may be
	// queued behind the loop on the same processor, while the other processors are busy too.
	yieldAfterServed = time.Millisecond
)

// CPUBudget counts the loops that are occupying one of Go's processors, so that they can leave one for other
// goroutines. Loops that run side by side share one.
type CPUBudget struct {
	awake      atomic.Int32
	processors int32
}

// NewCPUBudget returns a CPUBudget for the processors that the process has now.
func NewCPUBudget() *CPUBudget { return &CPUBudget{processors: int32(usableCores())} }

func usableCores() int { return min(runtime.GOMAXPROCS(0), runtime.NumCPU()) }

// TimeSlice makes a goroutine that never parks yield before Go's time slice ends. The zero value is ready for use.
type TimeSlice struct{ end time.Time }

// Renew yields if the slice is nearly over.
func (s *TimeSlice) Renew(now time.Time) {
	if !now.Before(s.end) {
		if !s.end.IsZero() {
			runtime.Gosched()
		}
		s.end = now.Add(yieldEvery)
	}
}

func (s *TimeSlice) endBy(limit time.Time) {
	if limit.Before(s.end) {
		s.end = limit
	}
}

// pacer decides how a loop that has found no work waits for more.
type pacer struct {
	budget      *CPUBudget // Nil for a loop that always parks.
	serves      bool       // Whether the loop is a reactor's.
	counted     bool       // Whether the budget counts it as occupying a processor.
	slice       TimeSlice
	expectsWork bool // Whether more work is likely soon.

	until         time.Time // Zero unless it is polling.
	misses, skips int
}

// worked records a round that has found work.
func (p *pacer) worked(now time.Time, moreIsLikely bool) {
	if p.budget == nil {
		return
	}
	if !p.counted {
		p.counted = true
		p.budget.awake.Add(1)
	}
	p.slice.Renew(now)
	p.expectsWork = moreIsLikely
	if !moreIsLikely {
		p.slice.endBy(now.Add(yieldAfterServed))
	}
	if !p.until.IsZero() {
		p.endPoll(now.Before(p.until))
	}
}

// leave stops counting the loop as occupying a processor, until it next finds work.
func (p *pacer) leave() {
	if p.counted {
		p.counted, p.expectsWork, p.slice = false, false, TimeSlice{}
		p.budget.awake.Add(-1)
	}
}

// allProcessorsBusy reports whether loops occupy all of the processors.
func (p *pacer) allProcessorsBusy() bool {
	return p.counted && p.budget.awake.Load() >= p.budget.processors
}

// polls reports whether to busy-poll, by running another round at once. Loops do so only while that leaves a
// processor for other goroutines, unless the process has just one.
func (p *pacer) polls(now time.Time) bool {
	switch {
	case !p.until.IsZero():
		if !now.Before(p.until) {
			p.endPoll(false)
		}
	case !p.expectsWork || p.allProcessorsBusy() && p.budget.processors > 1:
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

// keepsThread reports whether to sleep in a system call instead of parking on Go's netpoller. The kernel then
// wakes only this thread, where the netpoller would wake two or three, but no other goroutine can use the
// processor meanwhile. In a process with one processor only a reactor does so, because an initiator's next work
// comes from other goroutines as often as from the kernel.
func (p *pacer) keepsThread() bool {
	return p.expectsWork && (!p.allProcessorsBusy() || p.serves && p.budget.processors == 1)
}
