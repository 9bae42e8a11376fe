//go:build rdma && cgo

package ibv

import (
	"testing"

	"github.com/goiser/goiser/verbs/verbstest"
)

func TestSuite(t *testing.T) {
	for name, options := range map[string]Options{"Iterator": {}, "Legacy": {Polling: LegacyPolling}} {
		t.Run(name, func(t *testing.T) {
			p, addr := lab(t, options)
			verbstest.Run(t, verbstest.Config{Provider: p, Addr: addr.Addr()})
		})
	}
}
