package reactor

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// companion only stores its reactor's takeOver function.
type companion struct{ takeOver func() }

func (*companion) Turn() Outcome              { return Idle }
func (*companion) Interest() (Interest, bool) { return Interest{}, false }
func (*companion) Close()                     {}

// guest is a member of a pool. It records which reactor gave it its last turn.
type guest struct {
	*Member
	busy, leaving atomic.Bool
	turns         atomic.Int64
	loop          atomic.Pointer[Loop]
	cpus          atomic.Int32
	block         atomic.Pointer[chan struct{}]
}

func (g *guest) Turn(time.Time) Outcome {
	g.turns.Add(1)
	g.loop.Store(g.Member.loop.Load())
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(0, &set)
	g.cpus.Store(int32(set.Count()))
	if thawed := g.block.Swap(nil); thawed != nil {
		g.Companion().(*companion).takeOver()
		<-*thawed
		return TakenOver
	}
	if g.leaving.Load() {
		g.Leave()
	}
	if g.busy.Load() {
		return Worked
	}
	return Idle
}

func (*guest) Arm()  {}
func (*guest) Rest() {}

func newPool(t *testing.T, placements ...*placement) *Pool {
	p := NewPool(zap.NewNop(), func(takeOver func()) Companion { return &companion{takeOver} })
	p.placements = placements
	t.Cleanup(p.Wait)
	return p
}

func join(t *testing.T, p *Pool, node int) *guest {
	g := &guest{Member: NewMember()}
	check(t, p.Add(g.Member, g, node))
	t.Cleanup(func() {
		g.leaving.Store(true)
		g.Wake()
	})
	eventually(t, "a newcomer gets a turn", func() bool { return g.loop.Load() != nil })
	return g
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain: %s", what)
		}
	}
}

func (p *Pool) size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.reactors)
}

func TestReactorsFollowTheLoad(t *testing.T) {
	p := newPool(t, &placement{node: AnyNode}, &placement{node: AnyNode})
	guests := []*guest{join(t, p, AnyNode), join(t, p, AnyNode), join(t, p, AnyNode), join(t, p, AnyNode)}
	together := func() bool {
		return !slices.ContainsFunc(guests, func(g *guest) bool { return g.loop.Load() != guests[0].loop.Load() })
	}
	if !together() {
		t.Error("idle members have more than one reactor")
	}
	for _, g := range guests {
		g.busy.Store(true)
		g.Wake()
	}
	eventually(t, "a full reactor gives members to another", func() bool { return !together() })
	if p.size() != 2 {
		t.Errorf("two seats have %d reactors", p.size())
	}
	eventually(t, "a light load comes back to one reactor, and the other ends", func() bool {
		for _, g := range guests { // Each works for a moment.
			before := g.turns.Load()
			g.busy.Store(true)
			g.Wake()
			eventually(t, "a member that may be moving gets its turn", func() bool { return g.turns.Load() > before })
			g.busy.Store(false)
		}
		time.Sleep(period / 3)
		return p.size() == 1
	})
}

func TestMembersOutlastABlockedTurn(t *testing.T) {
	p := newPool(t, &placement{node: AnyNode})
	blocked, other, thawed := join(t, p, AnyNode), join(t, p, AnyNode), make(chan struct{})
	defer close(thawed)
	other.busy.Store(true)
	other.Wake()
	for range 3 {
		before := blocked.turns.Load()
		blocked.block.Store(&thawed)
		blocked.Wake()
		eventually(t, "the member has another turn", func() bool { return blocked.turns.Load() >= before+2 && blocked.block.Load() == nil })
		before = other.turns.Load()
		eventually(t, "its neighbour goes on", func() bool { return other.turns.Load() > before })
	}
}

func TestMembersPreferTheirNode(t *testing.T) {
	p := newPool(t, &placement{node: 0}, &placement{node: 1})
	first, second, again, nowhere := join(t, p, 0), join(t, p, 1), join(t, p, 1), join(t, p, 7)
	if first.loop.Load() == second.loop.Load() || again.loop.Load() != second.loop.Load() || nowhere.loop.Load() != first.loop.Load() {
		t.Error("members are not with the others of their node")
	}
}

func TestPlaceMovesIdleMembers(t *testing.T) {
	p := newPool(t, placementsFor(nil)...)
	g := join(t, p, AnyNode)
	for _, cpus := range [][]int{allowedCPUs()[:1], nil} {
		before := g.loop.Load()
		p.Place(cpus)
		eventually(t, "the member moves", func() bool { return g.loop.Load() != before && (cpus == nil || g.cpus.Load() == 1) })
	}
}

func TestSeatsAreDealtToNodes(t *testing.T) {
	for _, c := range []struct {
		cpus  []int
		count int
		want  string
	}{
		{[]int{0, 1, 2}, 2, "{[] -1}{[] -1}"},
		{nil, 1, "{[] -1}"},
		{[]int{0, 1, 2, 4}, 4, "{[0 1 2] 0}{[4] 1}{[0 1 2] 0}{[0 1 2] 0}"},
		{[]int{0, 1, 4, 5}, 2, "{[0 1] 0}{[4 5] 1}"},
	} {
		got := ""
		for _, s := range placementsByNode(c.cpus, c.count, func(cpu int) int { return cpu / 4 }) {
			got += fmt.Sprint(*s)
		}
		if got != c.want {
			t.Errorf("%d seats on %v are %s, want %s", c.count, c.cpus, got, c.want)
		}
	}
}
