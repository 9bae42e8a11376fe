package test

import (
	"regexp"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

func TestVerbsOnDevices(t *testing.T) {
	for _, options := range []guest.Options{
		{Device: guest.RXE, MaySkip: regexp.MustCompile(`/WindowAsSink$`)},
		{Device: guest.SIW, MaySkip: regexp.MustCompile(`/(Window\w+|BoundRegionStaysOpen|DeadKey/(\w+Invalidation|Rebinding))$`)},
	} {
		t.Run(string(options.Device), func(t *testing.T) {
			t.Parallel()
			guest.Run(t, options, "./verbs/ibv", ".")
			guest.Run(t, options, "./iser", "^Test")
		})
	}
}
