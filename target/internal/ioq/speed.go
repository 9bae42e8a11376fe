package ioq

import (
	"sync/atomic"
	"time"
)

const (
	// A write was copied into a cache, and waited for no device, if it took less than cacheTime plus
	// a nanosecond for each byte.
	cacheTime = 40 * time.Microsecond
	// maxSlowWrites bounds the lead of slow writes over quick ones. From half of it, writes are
	// expected to block.
	maxSlowWrites = 8
	// proofCalls is how many calls in a row, each under proofTime, let a volume that has tripped the
	// watchdog run inline again.
	proofCalls = 16
	proofTime  = 2 * time.Millisecond
	// Inline calls that keep a reactor for more than proofTime, plus callTime for each, are slow, though
	// the watchdog may never see them. A lead of maxSlowRuns over quick ones trips their volume.
	callTime    = 100 * time.Microsecond
	maxSlowRuns = 8
)

// speed is what a volume's blocking calls have shown of it. An update may lose a race with that of
// another call, which is as good a sample.
type speed struct {
	slowWrites atomic.Int32
	slowRuns   atomic.Int32
	unproved   atomic.Int32 // How many more quick calls it takes to undo a trip.
}

// trip sends the volume's operations to the workers, after they have blocked inline.
func (q *Queue) trip() {
	q.speed.unproved.Store(proofCalls)
	q.speed.slowWrites.Store(maxSlowWrites)
	q.speed.slowRuns.Store(0)
}

func (q *Queue) tripped() bool { return q.speed.unproved.Load() > 0 }

// cachesWritesQuickly reports whether a blocking write is worth making inline. It hardly ever waits,
// and the trip to a worker costs more than the write.
func (q *Queue) cachesWritesQuickly() bool {
	return !q.volume.Properties().Uncached && q.speed.slowWrites.Load() < maxSlowWrites/2
}

// noteRun takes the time of some inline calls in a row. A very slow run counts as several, but never
// trips the volume alone, since the thread may only have been preempted.
func (q *Queue) noteRun(took time.Duration, calls int) {
	allowed, slow := proofTime+time.Duration(calls)*callTime, q.speed.slowRuns.Load()
	if took < allowed {
		if slow > 0 {
			q.speed.slowRuns.Store(slow - 1)
		}
		return
	}
	slow += int32(min(took/allowed, maxSlowRuns/2))
	q.speed.slowRuns.Store(slow)
	if slow >= maxSlowRuns {
		q.trip()
	}
}

func (q *Queue) noteSpeed(took time.Duration, bytes int, cachedWrite bool) {
	s := &q.speed
	if unproved := s.unproved.Load(); unproved > 0 {
		// Uncached storage only starts its transfers inline, so it is enough that it answers.
		if took < proofTime || q.volume.Properties().Uncached {
			s.unproved.Store(unproved - 1)
		} else {
			s.unproved.Store(proofCalls)
		}
	}
	switch slow := s.slowWrites.Load(); {
	case !cachedWrite:
	case took >= cacheTime+time.Duration(bytes):
		s.slowWrites.Store(min(slow+1, maxSlowWrites))
	case slow > 0:
		s.slowWrites.Store(slow - 1)
	}
}
