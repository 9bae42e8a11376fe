package faults

import (
	"errors"
	"flag"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

var stride = flag.Int("stride", 101, "the distance between the bytes at which a conversation is cut; 1 tries every byte")

// network is a target behind a proxy.
type network struct {
	*rig.Proxy
	server *rig.Server
	disk   backend.Backend
	url    string
}

// throughProxy runs a test, which must close its queues, and checks that both ends are left as they
// were. The target's device has windows for a few sessions only, so a leak of those shows too.
func throughProxy(t *testing.T, test func(t *testing.T, n network)) {
	eachTransport(t, func(t *testing.T, scheme string) {
		n := network{disk: rig.Memory(t, loadSize)}
		config := rig.Disks(n.disk)
		few := iwarp.Options{Limits: func(l *verbs.Limits) { l.MaxWindows = 1024 }}
		config.Portals = []target.Portal{{Address: "127.0.0.1:0", Builtin: few}}
		n.server = rig.Serve(t, config)
		n.Proxy = rig.NewProxy(t, n.server.Address)
		n.url = strings.Replace(n.server.URL(scheme, 0), n.server.Address, n.Address, 1)
		baseline := measure(t)
		test(t, n)
		awaitIdle(t, n.server)
		awaitBaseline(t, baseline)
		if strings.Contains(n.server.Log.String(), "windows") {
			t.Error("the target ran out of windows")
		}
	})
}

// The conversation is a login, a write, a read and a logout. A first login that is cut may fail.
// After it, nothing may.
func TestCutAtAnyByte(t *testing.T) {
	throughProxy(t, func(t *testing.T, n network) {
		converse := func(seed uint64) (whole bool) {
			q, err := initiator.OpenQueue(t.Context(), n.url, 0, initiator.Options{InitiatorName: rig.InitiatorName, Depth: 2})
			if err != nil {
				return false
			}
			defer q.Close()
			out, in := q.Memory()[:block], q.Memory()[block:2*block]
			copy(out, rig.Random(seed, block))
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpWrite, Data: out}))
			rig.Check(t, do(t, q, initiator.Request{Op: initiator.OpRead, Data: in}))
			rig.Same(t, "what was read", in, out)
			return q.Stats().Reconnects == 0
		}
		if !converse(0) {
			t.Fatal("the conversation fails without a cut")
		}
		for direction, length := range []int{rig.ToTarget: n.Bytes(rig.ToTarget), rig.ToInitiator: n.Bytes(rig.ToInitiator)} {
			cuts, noticed := 0, 0
			for at := 0; at < length; at += *stride {
				n.CutAfter(rig.Direction(direction), at)
				cuts++
				if !converse(uint64(direction*length + at + 1)) {
					noticed++
				}
				awaitIdle(t, n.server)
			}
			t.Logf("%d cuts in %d bytes", cuts, length)
			if noticed < cuts*3/4 {
				t.Errorf("the initiator noticed only %d", noticed)
			}
		}
	})
}

func TestCutsUnderLoad(t *testing.T) {
	throughProxy(t, func(t *testing.T, n network) {
		random := rand.New(rand.NewPCG(1, 2))
		q := open(t, n.url, initiator.Options{})
		load := start(t, q, verified.New(1, 0, depth))
		for i := range 12 {
			before := n.Connections()
			n.CutAfter(rig.Direction(i%2), random.IntN(1<<(9+i)))
			load.await("the initiator comes back", func() bool { return n.Connections() > before })
			load.progress()
		}
		load.stop()
		rig.Check(t, errors.Join(load.Check(n.disk), q.Close()))
	})
}

// The link goes silent with writes on it. They arrive after the initiator has come back and
// written newer data.
func TestHalfOpenConnections(t *testing.T) {
	throughProxy(t, func(t *testing.T, n network) {
		q := open(t, n.url, initiator.Options{PingInterval: 150 * time.Millisecond})
		load := start(t, q, verified.New(1, 0, depth))
		for range 4 {
			load.progress()
			before := n.Connections()
			n.Hold()
			load.await("the initiator comes back", func() bool { return n.Connections() > before })
			for range 4 {
				load.progress()
			}
			load.await("the old connection is gone", func() bool { return n.server.Status().Connections == 1 })
			n.Release()
		}
		load.progress()
		load.stop()
		rig.Check(t, errors.Join(load.Check(n.disk), q.Close()))
	})
}

// A queue that is not polled reads nothing from its socket.
func TestPeerThatStopsReading(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		s := rig.Serve(t, rig.Disks(rig.Memory(t, loadSize)))
		baseline := measure(t)
		deaf := open(t, s.URL(scheme, 0), initiator.Options{Depth: 128})
		submitReads(deaf, 128)
		rig.Eventually(t, "the target holds data for it", func() bool { return s.Status().BuffersLent >= 4*mebibyte })

		q := open(t, s.URL(scheme, 0), initiator.Options{})
		load := start(t, q, verified.New(1, 0, depth))
		for range 10 {
			load.progress()
		}
		load.stop()
		rig.Check(t, q.Close())
		if lent := s.Status().BuffersLent; lent > 16*mebibyte {
			t.Errorf("it holds %d bytes, more than a session may", lent)
		}
		deaf.Abort()
		deaf.Close()
		awaitIdle(t, s)
		awaitBaseline(t, baseline)
	})
}
