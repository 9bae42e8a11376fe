package rig

import (
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// Card is the built-in provider, made to behave as a family of RDMA cards does.
type Card struct {
	Name    string
	Options iwarp.Options
	// Strategy is the one that an initiator should choose on it.
	Strategy regpool.Strategy
}

// Cards returns the families in docs/rdma.md, and last a device with every quirk that verbs allow. All of them
// place data late, and read a Send's bytes late, since any card may.
func Cards() []Card {
	type traits struct {
		iWARP, type1, type2, sendsPassReads, noInvalidation, oneSpan bool

		readDepth int
	}
	card := func(name string, strategy regpool.Strategy, has traits) Card {
		return Card{Name: name, Strategy: strategy, Options: iwarp.Options{
			Quirks: iwarp.Quirks{
				LatePlacement: true, NoInline: true,
				LocalSink: !has.iWARP, Type1Windows: has.type1, SendsPassReads: has.sendsPassReads,
			},
			Limits: func(l *verbs.Limits) {
				l.MaxReadsIn, l.MaxReadsOut, l.NoRemoteInvalidation = has.readDepth, has.readDepth, has.noInvalidation
				if !has.type2 {
					l.MaxWindows = 0
				}
				if has.oneSpan {
					l.MaxSpans = 1
				}
			},
		}}
	}
	return []Card{
		card("mlx5 and mlx4", regpool.Window, traits{type1: true, type2: true, readDepth: 16}),
		card("irdma on RoCE", regpool.Type1Window, traits{type1: true, readDepth: 127}),
		card("irdma on iWARP", regpool.Type1Window, traits{iWARP: true, type1: true, readDepth: 63}),
		card("cxgb4", regpool.PerCommand, traits{iWARP: true, sendsPassReads: true, readDepth: 32}),
		card("bnxt_re", regpool.PerCommand, traits{noInvalidation: true, readDepth: 126}),
		card("qedr and hns", regpool.PerCommand, traits{readDepth: 32}),
		card("erdma", regpool.PerCommand, traits{iWARP: true, noInvalidation: true, readDepth: 128}),
		card("the least that verbs allow", regpool.Window, traits{iWARP: true, type2: true, sendsPassReads: true, noInvalidation: true, oneSpan: true, readDepth: 1}),
	}
}
