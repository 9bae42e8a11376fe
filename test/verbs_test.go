package test

import (
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

func TestVerbsOnDevices(t *testing.T) {
	for _, options := range []guest.Options{
		{Device: guest.RXE},
		{Device: guest.SIW},
	} {
		t.Run(string(options.Device), func(t *testing.T) {
			t.Parallel()
			guest.Run(t, options, "./verbs/ibv", ".")
		})
	}
}
