// Package soak runs verified I/O on many sessions while faults strike at random. `go test` runs
// each kind of fault once, and `make soak` goes on for 20 minutes.
package soak

import (
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs/iwarp"
)

var (
	duration    = flag.Duration("time", 0, "go on for this long, and check that memory stays flat")
	leastFaults = flag.Int("faults", 0, "go on for at least this many faults")
	seed        = flag.Uint64("seed", 1, "the seed of the faults and the I/O")
	sessions    = flag.Int("sessions", 0, "how many sessions (default 16, and 8 in the guest or as a card)")
	rdmaHost    = flag.String("rdma", "", "the address of an RDMA device to use too; needs the tag rdma")
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSoakOnADevice(t *testing.T) { guest.Run(t, guest.Options{}, "./test/soak", "^TestSoak$") }

func TestSoak(t *testing.T) { soak(t, nil) }

func TestSoakLikeEachCard(t *testing.T) {
	for _, card := range rig.Cards() {
		t.Run(card.Name, func(t *testing.T) {
			t.Parallel()
			soak(t, &card.Options)
		})
	}
}

// soak uses every transport or, given the options of a card, only the built-in provider with those.
func soak(t *testing.T, card *iwarp.Options) {
	w := newWorld(t, rand.New(rand.NewPCG(*seed, 0)), card)
	kinds := slices.Sorted(maps.Keys(faults))
	var samples []sample
	began, struck := time.Now(), 0
	for struck == 0 || struck < *leastFaults || time.Since(began) < *duration {
		w.random.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
		for _, kind := range kinds {
			// With no pause, a fault can hit during the recovery from the last.
			time.Sleep(time.Duration(w.random.IntN(3)*w.random.IntN(100)) * time.Millisecond)
			w.doing = kind
			faults[kind](w)
			struck++
		}
		w.awaitProgress(w.clients...)
		samples = append(samples, measure(t))
		if len(samples)%10 == 0 {
			t.Logf("%v: %d faults, %d requests, %v", time.Since(began).Round(time.Second), struck, w.requests(), samples[len(samples)-1])
		}
	}

	w.kernel.settle()
	for _, c := range w.clients {
		c.stop()
		rig.Check(t, c.load.Check(c.storage))
	}
	rig.Eventually(t, "the target has no connections, and its buffers back", func() bool {
		status := w.server.Status()
		return status.Connections == 0 && status.BuffersLent == 0
	})
	if log := w.errors.String() + w.process.Log(); strings.TrimSpace(log) != "" {
		t.Errorf("the targets logged errors:\n%s", log)
	}
	t.Logf("%v: %d sessions, %d faults of %d kinds, %d requests, %+v, changes %+v",
		time.Since(began).Round(time.Second), len(w.clients), struck, len(kinds), w.requests(), w.recovery, w.changes)
	if *duration > 0 {
		checkFlat(t, samples)
	}
}
