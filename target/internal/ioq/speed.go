package ioq

import (
	"sync/atomic"
	"time"
)

const (
	// A write that takes less than cacheTime, plus a nanosecond for each byte, is taken to have gone to a cache
	// without waiting for a device.
	cacheTime = 40 * time.Microsecond
	// maxSlowWrites caps a score that each slow write raises by one, and each quick write lowers. From half of it
	// up, writes are expected to block and go to workers.
	maxSlowWrites = 8
	// After inline calls have been disabled, recoveryCalls calls in a row, each under quickCallTime, enable them
	// again.
	recoveryCalls = 16
	quickCallTime = 2 * time.Millisecond
	// A run of inline calls is slow if it takes more than quickCallTime, plus callTime for each call. The
	// watchdog may never see it. Slow runs raise a score and quick ones lower it, and at maxSlowRuns the volume's
	// inline calls are disabled.
	callTime    = 100 * time.Microsecond
	maxSlowRuns = 8
)

// speed records how fast a volume's calls have been. Concurrent updates may overwrite each other, which is
// harmless, since either call is as good a sample.
type speed struct {
	slowWrites       atomic.Int32
	slowRuns         atomic.Int32
	quickCallsNeeded atomic.Int32 // How many more quick calls it takes to enable inline calls again.
}

// disableInline sends the volume's operations to the workers, after they have blocked inline.
func (q *Queue) disableInline() {
	q.speed.quickCallsNeeded.Store(recoveryCalls)
	q.speed.slowWrites.Store(maxSlowWrites)
	q.speed.slowRuns.Store(0)
}

func (q *Queue) inlineDisabled() bool { return q.speed.quickCallsNeeded.Load() > 0 }

// cachesWritesQuickly reports whether a blocking write is worth making inline. It hardly ever waits,
// and the trip to a worker costs more than the write.
func (q *Queue) cachesWritesQuickly() bool {
	return !q.volume.Properties().Uncached && q.speed.slowWrites.Load() < maxSlowWrites/2
}

// noteRun records how long some inline calls in a row took. A very slow run counts as several, but one alone
// never disables inline calls, since the thread may only have been preempted.
func (q *Queue) noteRun(took time.Duration, calls int) {
	allowed, slow := quickCallTime+time.Duration(calls)*callTime, q.speed.slowRuns.Load()
	if took < allowed {
		if slow > 0 {
			q.speed.slowRuns.Store(slow - 1)
		}
		return
	}
	slow += int32(min(took/allowed, maxSlowRuns/2))
	q.speed.slowRuns.Store(slow)
	if slow >= maxSlowRuns {
		q.disableInline()
	}
}

func (q *Queue) noteSpeed(took time.Duration, bytes int, cachedWrite bool) {
	s := &q.speed
	if needed := s.quickCallsNeeded.Load(); needed > 0 {
		// Uncached storage only starts its transfers inline, so it is enough that it answers.
		if took < quickCallTime || q.volume.Properties().Uncached {
			s.quickCallsNeeded.Store(needed - 1)
		} else {
			s.quickCallsNeeded.Store(recoveryCalls)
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
