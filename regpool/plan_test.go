package regpool

import (
	"errors"
	"testing"

	"pgregory.net/rapid"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs"
)

func roomy() verbs.Limits {
	return verbs.Limits{MaxRequests: 1 << 14, MaxCompletions: 1 << 15, MaxSpans: 2, MaxTransfer: 1 << 30, MaxWindows: 1 << 16, PinsMemory: true}
}

func TestPlan(t *testing.T) {
	for name, c := range map[string]struct {
		lower    func(*verbs.Limits, *Needs)
		commands int // Zero for a refusal.
		strategy Strategy
	}{
		"Roomy":          {func(*verbs.Limits, *Needs) {}, 128, Window},
		"ShortQueue":     {func(l *verbs.Limits, _ *Needs) { l.MaxRequests = 64 }, 15, Window},
		"OneCommand":     {func(l *verbs.Limits, _ *Needs) { l.MaxRequests = 11 }, 1, Window},
		"NoCommand":      {func(l *verbs.Limits, _ *Needs) { l.MaxRequests = 10 }, 0, ""},
		"FewCompletions": {func(l *verbs.Limits, _ *Needs) { l.MaxCompletions = 15 }, 0, ""},
		"ShortMessages":  {func(l *verbs.Limits, _ *Needs) { l.MaxTransfer = 8192 }, 0, ""},
		"FewWindows":     {func(l *verbs.Limits, _ *Needs) { l.MaxWindows = 8 }, 6, Window},
		"NoWindows":      {func(l *verbs.Limits, _ *Needs) { l.MaxWindows = 0 }, 128, PerCommand},
		"OnlyType1":      {func(l *verbs.Limits, _ *Needs) { l.MaxWindows, l.MaxType1Windows = 0, 8 }, 6, Type1Window},
		"BothTypes":      {func(l *verbs.Limits, _ *Needs) { l.MaxType1Windows = 1000 }, 128, Window},
		"Type1Asked":     {func(l *verbs.Limits, n *Needs) { l.MaxType1Windows, n.Strategy = 1000, Type1Window }, 128, Type1Window},
		"Type1Missing":   {func(_ *verbs.Limits, n *Needs) { n.Strategy = Type1Window }, 0, ""},
		"TargetOnIrdma": {func(l *verbs.Limits, n *Needs) {
			n.Role, l.RemoteSink, l.MaxWindows, l.MaxType1Windows = Target, true, 0, 1000
		}, 128, Static},
		"Static":        {func(_ *verbs.Limits, n *Needs) { n.Strategy = "STATIC" }, 128, Static},
		"LittleMemory":  {func(_ *verbs.Limits, n *Needs) { n.LockedMemory = 256 << 10 }, 23, Window},
		"Target":        {func(_ *verbs.Limits, n *Needs) { n.Role = Target }, 128, ""},
		"TargetOnIWARP": {func(l *verbs.Limits, n *Needs) { n.Role, l.RemoteSink = Target, true }, 128, Window},
		"TargetOnSIW":   {func(l *verbs.Limits, n *Needs) { n.Role, l.RemoteSink, l.MaxWindows = Target, true, 0 }, 128, Static},
	} {
		limits, needs := roomy(), Needs{Commands: 128}
		c.lower(&limits, &needs)
		plan, err := NewPlan(limits, needs)
		if plan.Commands != c.commands || plan.Strategy != c.strategy || errors.Is(err, ErrDeviceTooSmall) != (c.commands == 0) {
			t.Errorf("%s: got %+v, %v; want %d commands with %q", name, plan, err, c.commands, c.strategy)
		}
	}
	if _, err := NewPlan(roomy(), Needs{Strategy: "fast"}); err == nil {
		t.Error("an unknown strategy was accepted")
	}
}

func TestEveryPlanFitsItsDevice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := func(name string, most int) int { return rapid.IntRange(0, most).Draw(t, name) }
		limits := verbs.Limits{
			MaxRequests: 8 + number("requests", 4000), MaxCompletions: 12 + number("completions", 8000),
			MaxSpans: 1 + number("spans", 1), MaxTransfer: MessageSize + number("transfer", 1<<20), MaxWindows: number("windows", 2000),
			MaxType1Windows: number("type 1 windows", 2000), RemoteSink: number("iWARP", 1) == 1, PinsMemory: true,
		}
		needs := Needs{Role: Role(number("role", 1)), Commands: number("commands", 2000), LockedMemory: number("memory", 8<<20)}
		p, err := NewPlan(limits, needs)
		switch {
		case err != nil:
			if limits.MaxRequests > 10 && limits.MaxCompletions > 15 {
				t.Fatal(err)
			}
		case p.Commands < 1 || p.Commands > min(max(needs.Commands, 1), iscsi.MaxCommands) || p.Spare < minSpare:
			t.Fatalf("%+v has the wrong number of slots", p)
		case p.Sends <= p.Slots()*p.RequestsPerCommand || p.Receives < p.Slots():
			t.Fatalf("%+v has queues that its slots can overflow", p)
		case max(p.Sends, p.Receives) >= limits.MaxRequests || p.Sends+p.Receives+2 > limits.MaxCompletions,
			p.Strategy == Window && p.Slots() > limits.MaxWindows,
			p.Strategy == Type1Window && p.Slots() > limits.MaxType1Windows,
			p.Chunk == 0 || p.Chunk > limits.MaxTransfer || p.Chunk%minChunk != 0:
			t.Fatalf("%+v does not fit", p)
		}
	})
}
