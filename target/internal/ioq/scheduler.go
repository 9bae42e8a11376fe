package ioq

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/internal/volume"
)

// Scheduler has a server's workers and rings, its watchdog, and the goroutine that does housekeeping.
type Scheduler struct {
	log      *zap.Logger
	epoch    time.Time // Reading the time since an epoch is cheaper than reading the time of day.
	watchdog watchdog
	rings    ringPool
	running  atomic.Int32 // Workers that have an operation.

	stop    chan struct{}
	stopped chan struct{}

	mu      sync.Mutex
	domains map[string]*domain // Those that have a name.
	queues  []*Queue
	lastID  uint64
}

// domain is a failure domain: the volumes on one filesystem, device or cluster, which stall together.
type domain struct {
	id     uint64
	name   string
	queues int // The scheduler's lock guards this.
	pools  [classes]pool
	thread ringThread

	loans   int          // The ring pool's lock guards this.
	blocked atomic.Int32 // Inline calls that are still blocked after the watchdog had their reactors taken over.
}

// NewScheduler returns a scheduler, which the caller closes.
func NewScheduler(log *zap.Logger) *Scheduler {
	s := &Scheduler{
		log: log, epoch: time.Now(), rings: ringPool{processors: runtime.GOMAXPROCS(0)},
		domains: map[string]*domain{}, stop: make(chan struct{}), stopped: make(chan struct{}),
	}
	go s.housekeeping()
	return s
}

// Close stops the scheduler. Close every queue first.
func (s *Scheduler) Close() {
	close(s.stop)
	<-s.stopped
	s.rings.trim(true)
}

// Open returns the queue of a volume. It does not block.
func (s *Scheduler) Open(v *volume.Volume) *Queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastID++
	name := v.Properties().FailureDomain
	d := s.domains[name]
	if d == nil {
		d = &domain{id: s.lastID, name: name, thread: ringThread{log: s.log}}
		for c := range classes {
			d.pools[c].init(c, &s.running)
		}
		if name != "" {
			s.domains[name] = d
		}
	}
	d.queues++
	q := newQueue(s, s.lastID, v, d)
	q.index, s.queues = len(s.queues), append(s.queues, q)
	q.check()
	return q
}

// forget takes a queue out of the scheduler and its domain, and stops the domain if it was the last.
func (s *Scheduler) forget(q *Queue) {
	d := q.domain
	s.mu.Lock()
	end := len(s.queues) - 1
	s.queues[q.index], s.queues[end].index = s.queues[end], q.index
	s.queues = slices.Delete(s.queues, end, end+1)
	d.queues--
	last := d.queues == 0
	if last {
		delete(s.domains, d.name)
	}
	s.mu.Unlock()
	if last {
		d.thread.stop()
		for c := range classes {
			d.pools[c].stop()
		}
	}
}
