package ioq

import "time"

const (
	// housekeepingInterval is the time between two rounds of housekeeping.
	housekeepingInterval = 500 * time.Millisecond
	// checksPerInterval bounds how many volumes are asked in each interval whether their files are
	// still in place, so that an idle server with many disks uses little CPU.
	checksPerInterval = 128
)

// housekeeping looks at the volumes' health, and gives back the workers and rings that are not needed.
func (s *Scheduler) housekeeping() {
	defer close(s.stopped)
	ticker := time.NewTicker(housekeepingInterval)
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
			q.volume.UpdateHealth(now, stalled[q.domain] && q.bufferWaiters.Load() > 0)
		}
		for d := range stalled {
			for c := range classes {
				d.pools[c].trim()
			}
		}
		s.rings.trim(false)
		for range min(len(queues), checksPerInterval) {
			next = (next + 1) % len(queues)
			queues[next].check()
		}
		clear(queues)
		clear(stalled)
	}
}
