// Package engine measures our target and our initiator with no disk behind them: what a command costs
// each end, and what each mechanism of the iSER path adds or saves.
package engine

import (
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/internal/tap"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

const depth = 32

// load keeps depth requests of 4 KiB in flight to a null disk.
type load struct {
	t        testing.TB
	queue    *initiator.Queue
	requests [depth]initiator.Request
}

func newLoad(t testing.TB, addr netip.Addr, serving verbs.Provider, op initiator.Op, options initiator.Options) *load {
	config := rig.Disks(backend.NewNull(1 << 30))
	config.Logger = zap.NewNop()
	config.Targets[0].Access = []target.Rule{{Initiator: rig.InitiatorName}}
	config.Portals = []target.Portal{{Address: netip.AddrPortFrom(addr, 0).String(), Transports: []target.Transport{target.ISER}, Provider: serving}}
	options.InitiatorName, options.Depth = rig.InitiatorName, depth
	queue, err := initiator.OpenQueue(t.Context(), rig.Serve(t, config).URL("iser", 0), depth*payload, options)
	rig.Check(t, err)
	t.Cleanup(func() { queue.Close() })
	l := &load{t: t, queue: queue}
	for i := range l.requests {
		l.requests[i] = initiator.Request{Op: op, Offset: int64(i) * payload, Data: queue.Memory()[i*payload:][:payload]}
	}
	l.run(2 * depth)
	return l
}

func (l *load) run(count int) {
	for i := range min(count, depth) {
		l.queue.Submit(&l.requests[i])
	}
	for ctx := l.t.Context(); count > 0; {
		finished, err := l.queue.Wait(ctx)
		if err != nil {
			l.t.Fatal(err)
		}
		for _, request := range finished {
			if request.Err != nil {
				l.t.Fatal(request.Err)
			}
			count--
			if count >= depth {
				l.queue.Submit(request)
			}
		}
	}
}

func loopback() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

type operation struct {
	name string
	op   initiator.Op
}

func operations() []operation {
	return []operation{{"read", initiator.OpRead}, {"write", initiator.OpWrite}}
}

// BenchmarkEngine reports the time that each end works on a command, apart from waiting and from the
// provider's own time.
func BenchmarkEngine(b *testing.B) {
	for _, o := range operations() {
		b.Run(o.name, func(b *testing.B) {
			j := new(memoryProvider)
			l := newLoad(b, loopback(), j, o.op, initiator.Options{Provider: j})
			j.target.Store(0)
			j.initiator.Store(0)
			measure(b, l)
			b.ReportMetric(float64(j.target.Load())/float64(b.N), "target-ns/op")
			b.ReportMetric(float64(j.initiator.Load())/float64(b.N), "initiator-ns/op")
		})
	}
}

func measure(b *testing.B, l *load) {
	b.ReportAllocs()
	b.ResetTimer()
	l.run(b.N)
	b.StopTimer()
}

// benchmarkOptions reads through the RDMA device at $LAB_IP, or else through the built-in provider.
func benchmarkOptions(b *testing.B, name string, options initiator.Options) {
	b.Run(name, func(b *testing.B) {
		addr := loopback()
		options.Provider = iwarp.New(iwarp.Options{})
		if os.Getenv("LAB_IP") != "" {
			addr, options.Provider = device(b)
		}
		l := newLoad(b, addr, options.Provider, initiator.OpRead, options)
		if got := l.queue.Info().Registration; options.Registration != "" && got != options.Registration {
			b.Skipf("the device makes it %s", got)
		}
		measure(b, l)
	})
}

func device(t testing.TB) (netip.Addr, verbs.Provider) {
	addr, _ := guest.Inside(t)
	provider, err := ibv.New(ibv.Options{})
	rig.Check(t, err)
	return addr, provider
}

func BenchmarkRegistration(b *testing.B) {
	for _, strategy := range []regpool.Strategy{regpool.Window, regpool.PerCommand, regpool.Static} {
		benchmarkOptions(b, string(strategy), initiator.Options{Registration: strategy})
	}
}

func BenchmarkTimestamps(b *testing.B) {
	benchmarkOptions(b, "off", initiator.Options{})
	benchmarkOptions(b, "on", initiator.Options{Timestamps: true})
}

// calls counts what one end asks of its provider.
type calls struct{ posts, signalled atomic.Int64 }

func (c *calls) tap(provider verbs.Provider) verbs.Provider {
	return tap.Provider{Provider: provider, Posting: func(requests []verbs.Request) {
		c.posts.Add(1)
		for _, request := range requests {
			if request.Common().Signal {
				c.signalled.Add(1)
			}
		}
	}}
}

func TestCallsPerIO(t *testing.T) {
	guest.Run(t, guest.Options{}, "./test/engine", "^TestCallsOnADevice$")
}

func TestCallsOnADevice(t *testing.T) {
	const count, cgoCalls = 4000, "cgo calls of the average end"
	addr, provider := device(t)
	for _, o := range operations() {
		t.Run(o.name, func(t *testing.T) {
			var atTarget, atInitiator calls
			l := newLoad(t, addr, atTarget.tap(provider), o.op, initiator.Options{Provider: atInitiator.tap(provider)})
			counts := func() map[string]int64 {
				return map[string]int64{
					"posts of the target": atTarget.posts.Load(), "signalled requests of the target": atTarget.signalled.Load(),
					"posts of the initiator": atInitiator.posts.Load(), "signalled requests of the initiator": atInitiator.signalled.Load(),
					cgoCalls: runtime.NumCgoCall() / 2,
				}
			}
			before := counts()
			l.run(count)
			for name, after := range counts() {
				each, most := float64(after-before[name])/count, 0.25
				if name == cgoCalls {
					most *= 2 // They take in empty polls, whose number is up to the scheduler.
				}
				t.Logf("%.3f %s", each, name)
				if each == 0 || each > most {
					t.Errorf("want at most %v per I/O", most)
				}
			}
		})
	}
}
