package rig

import (
	"cmp"
	"testing"

	"github.com/goiser/goiser/initiator"
)

// Dial opens a disk with our initiator, by default as InitiatorName, until the test ends.
func Dial(t testing.TB, url string, options initiator.Options) *initiator.Disk {
	t.Helper()
	disk, err := initiator.Dial(t.Context(), url, Options(t, options))
	Check(t, err)
	t.Cleanup(func() { disk.Close() })
	return disk
}

// Options fills in a name, a logger, and timeouts that a loaded machine does not reach.
func Options(t testing.TB, options initiator.Options) initiator.Options {
	options.InitiatorName = cmp.Or(options.InitiatorName, InitiatorName)
	options.LoginTimeout = cmp.Or(options.LoginTimeout, Timeout)
	options.PingInterval = cmp.Or(options.PingInterval, Timeout)
	if options.Logger == nil {
		options.Logger, _ = Logger(t, "initiator")
	}
	return options
}
