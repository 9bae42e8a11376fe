package iwarp

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func loopback() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func TestSuite(t *testing.T) {
	for name, options := range map[string]Options{
		"Default":  {},
		"CRC":      {CRC: true},
		"Quirks":   {Quirks: Quirks{SendsPassReads: true, LatePlacement: true, NoInline: true, Type1Windows: true}},
		"LikeRoCE": {Quirks: Quirks{LatePlacement: true, LocalSink: true}},
		"LowLimits": {Limits: func(l *verbs.Limits) {
			*l = verbs.Limits{MaxRequests: 17, MaxCompletions: 34, MaxSpans: 1, MaxTransfer: 4096, MaxReadsOut: 1, MaxReadsIn: 1}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.Run(t, verbstest.Config{Provider: New(options), Addr: loopback(), Strict: true})
		})
	}
}
