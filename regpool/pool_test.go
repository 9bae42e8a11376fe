package regpool

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// postRecorder is a queue pair that records each Post, with a star on signalled requests.
type postRecorder struct {
	verbs.QueuePair
	chains    [][]verbs.Request
	posts     []string
	signalled []uint64 // The IDs of the completions that are due.
}

type window struct{}

func (window) InitialKey() verbs.Key { return 0x1ff }

func (n *postRecorder) NewWindow() (verbs.Window, error) { return window{}, nil }

func (n *postRecorder) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	n.chains = append(n.chains, requests)
	return verbs.Chain(len(n.chains) - 1), nil
}

func (n *postRecorder) Post(_ []verbs.Receive, chains []verbs.Chain) error {
	var names []string
	for _, chain := range chains {
		for _, request := range n.chains[chain] {
			name := strings.TrimPrefix(fmt.Sprintf("%T", request), "*verbs.")
			if work := request.Common(); work.Signal {
				name, n.signalled = name+"*", append(n.signalled, work.ID)
			}
			names = append(names, name)
		}
	}
	n.posts = append(n.posts, strings.Join(names, " "))
	return nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newPool returns a pool with windows, and a function that flushes it, checks the one Post that this
// makes and completes it.
func newPool(t *testing.T, needs Needs) (*Pool, func(want string)) {
	endpoint, err := iwarp.New(iwarp.Options{Quirks: iwarp.Quirks{Type1Windows: true}}).Resolve(t.Context(), netip.MustParseAddrPort("127.0.0.1:0"))
	must(t, err)
	domain, err := endpoint.Device().NewDomain()
	must(t, err)
	needs.Commands = 4
	plan, err := PlanFor(endpoint.Device(), needs)
	must(t, err)
	buffers, err := Register(domain, make([]byte, signalEvery), plan)
	must(t, err)
	qp := new(postRecorder)
	p, err := New(qp, domain, plan, -1)
	must(t, err)
	must(t, p.Build(plan.Slots(), buffers))
	t.Cleanup(func() { must(t, errors.Join(p.Close(), buffers.Close(), domain.Close())) })
	return p, func(want string) {
		t.Helper()
		must(t, p.Flush())
		if got := strings.Join(qp.posts, "; "); got != want {
			t.Errorf("posted %q, want %q", got, want)
		}
		for _, id := range qp.signalled {
			p.Complete(id)
		}
		qp.posts, qp.signalled = nil, nil
		for p.Retire() != nil {
			continue
		}
	}
}

func TestInitiatorPairs(t *testing.T) {
	p, expect := newPool(t, Needs{Role: Initiator})
	a, b := p.Get(), p.Get()
	var key verbs.Key
	for _, slot := range []*Slot{a, b} {
		remote, err := slot.Open(p.data.bytes[:512], verbs.RemoteWrite)
		must(t, err)
		slot.Send(76, nil, 0)
		key = remote.Key
	}
	expect("Bind Send Bind Send*")
	if a.Busy() || b.Busy() || key != 0x100 || b.Invalidated(key.Next()) || !b.Invalidated(key) || b.Invalidated(key) {
		t.Errorf("the key %#x must wrap within its low byte, and die once", key)
	}
	must(t, errors.Join(a.Shut(), b.Shut()))
	expect("Invalidate*")
	p.Put(a)
	p.Put(b)
	expect("")
}

func TestTargetPairs(t *testing.T) {
	p, expect := newPool(t, Needs{Role: Target})
	a, b, small := p.Get(), p.Get(), p.data.bytes[:512]
	a.Write(small, verbs.Remote{})
	b.Read(small, verbs.Remote{})
	expect("Write* Bind Read*")
	must(t, b.Shut())
	expect("Invalidate*")
	b.Read(small, verbs.Remote{})
	a.WriteAndSend(small, verbs.Remote{}, 76, 0)
	expect("Bind Read* Write Send*")
	a.WriteAndSend(p.data.bytes, verbs.Remote{}, 76, 0)
	b.Send(76, nil, 0)
	expect("Write Send* Invalidate* Send*") // A large transfer is reported by itself.
}

func TestType1WindowIsUnboundUnderAKeyOfItsOwn(t *testing.T) {
	p, expect := newPool(t, Needs{Role: Initiator, Strategy: Type1Window})
	slot := p.Get()
	for _, want := range []verbs.Key{0x100, 0x102} {
		remote, err := slot.Open(p.data.bytes[:512], verbs.RemoteWrite)
		must(t, err)
		slot.Send(76, nil, 0)
		expect("Bind Send*")
		if remote.Key != want || slot.Invalidated(remote.Key) {
			t.Errorf("got the key %#x, want %#x, which the peer cannot kill", remote.Key, want)
		}
		must(t, slot.Shut())
		expect("Bind*")
		if u := slot.unbind; u.Key != want.Next() || len(u.Bytes) != 0 || u.Access != 0 || u.Region == nil {
			t.Errorf("the window was closed with %+v", u)
		}
	}
	p.Put(slot)
}

// The completions of one post come in every order, and each frees its own slot and no other.
func TestNoCompletionStandsForAReadOrAnInvalidation(t *testing.T) {
	for _, order := range [][3]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		p, expect := newPool(t, Needs{Role: Target})
		slots, small := []*Slot{p.Get(), p.Get(), p.Get()}, p.data.bytes[:512]
		slots[1].Read(small, verbs.Remote{})
		expect("Bind Read*")

		slots[0].Read(small, verbs.Remote{})
		must(t, slots[1].Shut())
		slots[2].Send(76, nil, 0)
		must(t, p.Flush())
		ids := p.qp.(*postRecorder).signalled
		if len(ids) != len(slots) {
			t.Fatalf("%d of the requests are signalled, want the Read, the Invalidate and the Send", len(ids))
		}
		for _, i := range order {
			p.Complete(ids[i])
			if p.Retire() != slots[i] || p.Retire() != nil {
				t.Errorf("in the order %v, completion %d did not retire its own slot alone", order, i)
			}
		}
	}
}

func TestOpenSlotCannotBeReturned(t *testing.T) {
	p, _ := newPool(t, Needs{Role: Initiator})
	slot := p.Get()
	_, err := slot.Open(p.data.bytes, verbs.RemoteRead)
	must(t, err)
	defer func() {
		if recover() == nil {
			t.Error("a slot went back with a live key")
		}
	}()
	p.Put(slot)
}
