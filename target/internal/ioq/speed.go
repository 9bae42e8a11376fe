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
	proofTime  = 5 * time.Millisecond
)

// speed is what a volume's blocking calls have shown of it. An update may lose a race with that of
// another call, which is as good a sample.
type speed struct {
	slowWrites atomic.Int32
	unproved   atomic.Int32 // How many more quick calls it takes to undo a trip.
}

// trip sends the volume's operations to the workers, after one has blocked inline.
func (q *Queue) trip() {
	q.speed.unproved.Store(proofCalls)
	q.speed.slowWrites.Store(maxSlowWrites)
}

func (q *Queue) tripped() bool { return q.speed.unproved.Load() > 0 }

// cachesWritesQuickly reports whether a blocking write is worth making inline. It hardly ever waits,
// and the trip to a worker costs more than the write.
func (q *Queue) cachesWritesQuickly() bool {
	return !q.volume.Properties().Uncached && q.speed.slowWrites.Load() < maxSlowWrites/2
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
