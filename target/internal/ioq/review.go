package ioq

import "time"

const (
	// reviewInterval is the time between reviews.
	reviewInterval = 500 * time.Millisecond
	// checksPerReview bounds how many volumes are asked in each interval whether their files are
	// still in place, so that an idle server with many disks uses little CPU.
	checksPerReview = 128
)

// review looks at the volumes' health, and gives back the workers and rings that are not needed.
func (s *Scheduler) review() {
	defer close(s.stopped)
	ticker := time.NewTicker(reviewInterval)
	defer ticker.Stop()
	var queues []*Queue
	stalled := map[*domain]bool{} // It has every domain.
	for next := 0; ; {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
		}
		s.mu.Lock()
		queues = append(queues[:0], s.queues...)
		s.mu.Unlock()

		for _, q := range queues {
			stalled[q.domain] = stalled[q.domain] || q.volume.Stalled()
		}
		now := time.Now()
		for _, q := range queues {
			q.volume.Review(now, stalled[q.domain] && q.starved.Load() > 0)
		}
		for d := range stalled {
			for c := range classes {
				d.pools[c].trim()
			}
		}
		s.lender.trim(false)
		for range min(len(queues), checksPerReview) {
			next = (next + 1) % len(queues)
			queues[next].check()
		}
		clear(queues)
		clear(stalled)
	}
}
