// Package verbstest checks that a provider behaves as package verbs says. Call [Run] from the provider's tests.
//
// The suite polls both ends of each connection from one goroutine. It asserts nothing about speed, so it also runs
// on an emulated machine.
package verbstest

import (
	"net/netip"
	"testing"

	"github.com/goiser/goiser/verbs"
)

// Config says what to test.
type Config struct {
	// Provider serves both ends. Its device must allow queues of 16 requests and transfers of 4 KiB.
	// Cases that need windows or two spans are skipped if it has none. It must not have type 2
	// windows without remote invalidation.
	Provider verbs.Provider
	// Addr is where to listen, on a free port.
	Addr netip.Addr
	// Strict adds the cases that only a provider which checks everything passes. Never set it for
	// Soft-RoCE, which ignores a window's bounds and crashes the kernel on a wrong invalidation.
	Strict bool
}

// Run runs the suite as subtests of t.
func Run(t *testing.T, config Config) {
	for _, c := range []struct {
		name string
		run  func(*testing.T, Config)
	}{
		{"Offers", testOffers},
		{"NothingListens", testNothingListens},
		{"Rejection", testRejection},
		{"ListenerClose", testListenerClose},
		{"Disconnect", testDisconnect},
		{"TeardownInFlight", testTeardownInFlight},
		{"Send", testSend},
		{"Gather", testGather},
		{"Write", testWrite},
		{"Read", testRead},
		{"ReadsBeyondDepth", testReadsBeyondDepth},
		{"SelectiveSignalling", testSelectiveSignalling},
		{"WakeUp", testWakeUp},
		{"Timestamps", testTimestamps},
		{"NoAllocation", testNoAllocation},
		{"WindowKeysWrap", testWindowKeysWrap},
		{"WindowAsSink", testWindowAsSink},
		{"WindowOfType1", testWindowOfType1},
		{"BoundRegionStaysOpen", testBoundRegionStaysOpen},
		{"DeadKey", testDeadKey},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(t, config) })
	}
	if config.Strict {
		t.Run("Strict", func(t *testing.T) { testStrict(t, config) })
	}
}
