package volume

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goiser/goiser/target/backend"
)

const size = 1 << 30

var errFenced = errors.New("fenced")

type owner struct{ fenced atomic.Bool }

func (o *owner) Check() error {
	if o.fenced.Load() {
		return errFenced
	}
	return nil
}

func open(t *testing.T, b backend.Backend) (*Volume, *observer.ObservedLogs) {
	core, logs := observer.New(zap.InfoLevel)
	v, err := Open(b, zap.New(core))
	if err != nil {
		t.Fatal(err)
	}
	return v, logs
}

// running is a call on a goroutine of its own, in a synctest bubble.
type running chan error

func start(call func() error) running {
	r := make(running, 1)
	go func() { r <- call() }()
	return r
}

func (r running) waits(t *testing.T, what string) {
	t.Helper()
	synctest.Wait()
	if len(r) > 0 {
		t.Fatalf("%s did not wait, and gave %v", what, <-r)
	}
}

func (r running) gives(t *testing.T, want error) {
	t.Helper()
	if err := <-r; !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func lock(v *Volume, o Owner, offset int64) (*Lock, running) {
	l := &Lock{Range: Range{offset, 512}, Exclusive: true, Owner: o}
	return l, start(func() error { return v.Lock(l) })
}

// The ranges cross regions, and some wrap around the shards or cover all of them.
func TestWritersHaveTheirRangesAlone(t *testing.T) {
	const cell, cells, writer = 1 << (regionShift - 1), 4 * shardCount, 1 << 10
	v, _ := open(t, backend.NewNull(size))
	var users [cells]atomic.Int32
	var group sync.WaitGroup
	for seed := range uint64(8) {
		group.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 2000 {
				first := random.IntN(cells)
				count := 1 + random.IntN(min(cells-first, 1<<random.IntN(9)))
				l := &Lock{Range: Range{int64(first) * cell, int64(count) * cell}, Exclusive: random.IntN(2) == 0, Owner: new(owner)}
				take, weight := v.Lock, int32(1)
				if random.IntN(4) == 0 {
					take = v.TryLock
				}
				if l.Exclusive {
					weight = writer
				}
				if take(l) != nil {
					continue
				}
				for i := first; i < first+count; i++ {
					if users[i].Add(weight) > writer {
						t.Errorf("a writer shares cell %d", i)
					}
				}
				for i := first; i < first+count; i++ {
					users[i].Add(-weight)
				}
				v.Unlock(l)
			}
		})
	}
	group.Wait()
	if v.locks.wake(func(*Lock) bool { return true }) {
		t.Error("a lock is still listed")
	}
}

func TestFenceWaitsForTheFencedAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v, _ := open(t, backend.NewNull(size))
		victim, bystander := new(owner), new(owner)
		inBackend, first := lock(v, victim, 0)
		first.gives(t, nil)
		_, second := lock(v, bystander, 512)
		second.gives(t, nil)
		_, queued := lock(v, victim, 512)
		queued.waits(t, "a second writer")

		victim.fenced.Store(true)
		fence := start(func() error { v.Fence(); return nil })
		queued.gives(t, errFenced)
		fence.waits(t, "the fence")
		v.Unlock(inBackend)
		fence.gives(t, nil)
		_, later := lock(v, victim, 0)
		later.gives(t, errFenced)
	})
}

func TestHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v, _ := open(t, backend.NewNull(size))
		var release func()
		hold := func(ctx context.Context) running {
			return start(func() (err error) {
				release, err = v.Hold(ctx)
				return err
			})
		}
		inBackend, first := lock(v, new(owner), 0)
		first.gives(t, nil)

		ctx, cancel := context.WithCancel(t.Context())
		abandoned := hold(ctx)
		abandoned.waits(t, "a hold")
		passing, second := lock(v, new(owner), 512)
		second.waits(t, "a new operation")
		cancel()
		abandoned.gives(t, context.Canceled)
		second.gives(t, nil)
		v.Unlock(passing)

		held := hold(t.Context())
		held.waits(t, "a hold")
		v.Unlock(inBackend)
		held.gives(t, nil)
		victim := new(owner)
		_, fenced := lock(v, victim, 0)
		_, third := lock(v, new(owner), 0)
		third.waits(t, "a new operation")
		victim.fenced.Store(true)
		v.Fence()
		fenced.gives(t, errFenced)
		release()
		third.gives(t, nil)
	})
}

// syncer is a backend whose syncs end with what the test sends.
type syncer struct {
	backend.Backend
	outcomes chan error
}

func (s syncer) Sync() error { return <-s.outcomes }

func TestFlushesShareOnlyALaterSyncAndNeverForgetALoss(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outcomes, lost := make(chan error), errors.New("lost")
		v, _ := open(t, syncer{backend.NewNull(size), outcomes})
		v.AllowWrites()
		first := start(v.Flush)
		first.waits(t, "a flush")
		later := []running{start(v.Flush), start(v.Flush)}
		synctest.Wait()
		outcomes <- nil
		first.gives(t, nil)
		later[0].waits(t, "a flush that came during a sync")
		outcomes <- lost
		for _, flush := range append(later, start(v.Flush)) {
			flush.gives(t, lost)
		}
		if v.Health().State != Failed {
			t.Errorf("the volume is %v", v.Health())
		}
	})
}

func TestOnlyACallThatStaysPendingIsAStall(t *testing.T) {
	v, logs := open(t, backend.NewNull(size))
	now := time.Unix(0, 0)
	pass := func(span time.Duration, want State) {
		t.Helper()
		for end := now.Add(span); now.Before(end); now = now.Add(time.Second) {
			overlapping := v.Begin() // The volume is never idle.
			v.UpdateHealth(now, false)
			v.End(overlapping)
		}
		if got := v.Health(); got.State != want {
			t.Fatalf("the volume is %v, want %v", got, want)
		}
	}
	pass(3*StallTime, Ready)
	stuck := v.Begin()
	pass(StallTime-time.Second, Ready)
	pass(3*StallTime, Stalled)
	v.End(stuck)
	pass(2*time.Second, Ready)
	var messages []string
	for _, entry := range logs.All() {
		event, _, _ := strings.Cut(entry.Message, ":")
		messages = append(messages, event)
	}
	if !slices.Equal(messages, []string{"disk stalled", "stall ended"}) {
		t.Errorf("the log has %q", messages)
	}
}
