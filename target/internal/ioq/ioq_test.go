package ioq

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/volume"
)

// These tests run in synctest bubbles, where time passes only while every goroutine waits.

// stallable is a backend whose reads wait while it is stalled.
type stallable struct {
	backend.Backend
	domain         string
	inline         bool
	latency        time.Duration
	thawed         chan struct{}
	waiting, tries atomic.Int32
}

func (s *stallable) Properties() backend.Properties {
	return backend.Properties{FailureDomain: s.domain}
}

func (s *stallable) ReadAt(p []byte, _ int64) (int, error) {
	s.waiting.Add(1)
	<-s.thawed
	time.Sleep(s.latency)
	s.waiting.Add(-1)
	return len(p), nil
}

func (s *stallable) TryReadAt(p []byte, off int64) bool {
	if s.inline {
		s.tries.Add(1)
		_, _ = s.ReadAt(p, off)
	}
	return s.inline
}

type reader struct{ internalClient }

func (reader) Run() error { return nil }

type fixture struct {
	*Scheduler
	t      *testing.T
	thawed chan struct{}
}

func newFixture(t *testing.T) *fixture {
	b := &fixture{NewScheduler(zap.NewNop()), t, make(chan struct{})}
	t.Cleanup(b.Close)
	return b
}

func (b *fixture) open(domain string, stalled bool) (*Queue, *stallable) {
	s := &stallable{Backend: backend.NewNull(1 << 30), domain: domain, thawed: b.thawed}
	if !stalled {
		s.thawed = make(chan struct{})
		close(s.thawed)
	}
	return b.serve(s), s
}

func (b *fixture) serve(storage backend.Backend) *Queue {
	v, err := volume.Open(storage, zap.NewNop())
	if err != nil {
		b.t.Fatal(err)
	}
	q := b.Open(v)
	b.t.Cleanup(func() { q.Close() })
	return q
}

// session is a channel with a reactor to itself.
type session struct {
	*Channel
	runner *Runner
}

func (b *fixture) session(takeOver func()) session {
	return session{NewChannel(func() {}), b.NewRunner(takeOver)}
}

// read takes one turn with some reads, and returns when nothing more can happen without time passing.
func (b *fixture) read(c session, q *Queue, count int) {
	for range count {
		c.Start(&Op{Kind: Read, Queue: q, Client: reader{}, Data: make([]byte, 512)})
	}
	go func() {
		if _, takenOver := c.runner.Run(c.Channel); !takenOver {
			c.Submit()
		}
	}()
	synctest.Wait()
}

func (b *fixture) collects(c session, want int) {
	b.t.Helper()
	synctest.Wait()
	if got := len(c.Collect()); got != want {
		b.t.Fatalf("%d operations are done, want %d", got, want)
	}
}

func TestStalledVolumesLeaveWorkersAtEveryLevel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const domains, volumes, reads = 40, 3, 2 * VolumeWorkers
		b := newFixture(t)
		stuck, other := b.session(nil), b.session(nil)
		total := 0
		for d := range domains {
			for v := range volumes {
				q, s := b.open(fmt.Sprint(d), true)
				b.read(stuck, q, reads)
				if d == 0 && int(s.waiting.Load()) != VolumeWorkers>>v {
					t.Errorf("volume %d of a domain has %d workers", v, s.waiting.Load())
				}
				total += int(s.waiting.Load())
			}
		}
		if total > serverWorkers+domains {
			t.Errorf("%d workers are stalled", total)
		}
		healthy, _ := b.open("healthy", false)
		b.read(other, healthy, reads)
		b.collects(other, reads)
		close(b.thawed)
		b.collects(stuck, domains*volumes*reads)
	})
}

func TestBlockedOwnerIsTakenOverAndItsVolumeLeftToWorkers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newFixture(t)
		q, s := b.open("", true)
		s.inline = true
		takenOver := make(chan time.Time, 1)
		c, began := b.session(func() { takenOver <- time.Now() }), time.Now()
		b.read(c, q, 3)
		if waited := (<-takenOver).Sub(began); waited > 2*watchInterval {
			t.Errorf("the reactor was taken over after %v", waited)
		}
		b.read(c, q, 1)
		if s.tries.Load() != 1 || s.waiting.Load() != 4 {
			t.Errorf("of %d calls, %d are inline", s.waiting.Load(), s.tries.Load())
		}
		time.Sleep(watchInterval)
		close(b.thawed)
		b.collects(c, 4)

		for _, tries := range []int32{1, 1 + recoveryCalls} {
			b.read(c, q, recoveryCalls)
			b.collects(c, recoveryCalls)
			if s.tries.Load() != tries {
				t.Errorf("%d calls were inline, want %d", s.tries.Load(), tries)
			}
		}
	})
}

func TestRunOfSlowCallsIsTakenOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const reads = 100
		b := newFixture(t)
		q, s := b.open("", false)
		s.inline, s.latency = true, watchInterval/3
		takenOver := make(chan struct{})
		c := b.session(func() { close(takenOver) })
		b.read(c, q, reads)
		<-takenOver
		b.read(c, q, 0)
		time.Sleep(reads * s.latency)
		b.collects(c, reads)
		if s.tries.Load() > 7 {
			t.Errorf("%d calls were inline", s.tries.Load())
		}
	})
}

func TestHeldVolumeKeepsItsOperationsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newFixture(t)
		q, _ := b.open("", false)
		release, err := q.Volume().Hold(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		c := b.session(nil)
		b.read(c, q, 5)
		b.collects(c, 0)
		if n := b.running.Load(); n != 0 {
			t.Errorf("they have %d workers", n)
		}
		release()
		b.collects(c, 5)
	})
}

func TestVolumeThatIsAlwaysALittleSlowGoesToWorkers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newFixture(t)
		q, s := b.open("", false)
		s.inline, s.latency = true, 2*quickCallTime
		c := b.session(func() { t.Error("the watchdog saw so short a call") })
		for range 5 * maxSlowRuns {
			b.read(c, q, 1)
			time.Sleep(watchInterval + s.latency)
			b.collects(c, 1)
		}
		if s.tries.Load() != maxSlowRuns {
			t.Errorf("%d calls were inline, want %d", s.tries.Load(), maxSlowRuns)
		}
	})
}

func TestRunEndsAfterItsShareOfBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newFixture(t)
		q, _ := b.open("", false)
		c := b.session(nil)
		for range 3 {
			c.Start(&Op{Kind: Write, Queue: q, Client: reader{}, Data: make([]byte, runBytes)})
		}
		for range 3 {
			c.runner.Run(c.Channel)
			b.collects(c, 1)
		}
	})
}

// waiter is a client whose function waits until the stall ends.
type waiter struct {
	internalClient
	thawed chan struct{}
}

func (w waiter) Run() error {
	<-w.thawed
	return nil
}

func TestBulkOperationsHoldUpNoOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 2 * VolumeWorkers
		b := newFixture(t)
		memory, err := backend.NewMemory(1 << 20)
		if err != nil {
			t.Fatal(err)
		}
		defer memory.Close()
		q := b.serve(memory)
		heavy, light := b.session(nil), b.session(nil)
		for range count {
			heavy.Start(&Op{Kind: Bulk, Queue: q, Client: waiter{thawed: b.thawed}})
		}
		heavy.Submit()
		light.Start(&Op{Kind: Call, Queue: q, Client: reader{}})
		light.Submit()
		b.collects(light, 1)
		if n := b.running.Load(); n != 1 {
			t.Errorf("on a cache they have %d workers", n)
		}
		close(b.thawed)
		b.collects(heavy, count)
	})
}
