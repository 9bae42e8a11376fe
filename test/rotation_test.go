package test

import (
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// The credentials may be in a file on the disk that is away.
func TestStalledRenewalDoesNotHoldUpALogin(t *testing.T) {
	server := serveWithCHAP(t, tcp, userSecret, targetSecret)
	proxy := rig.NewProxy(t, server.Address)
	var calls atomic.Int32
	disk := rig.Dial(t, urlOf(tcp, proxy.Address, 0), initiator.Options{
		InitiatorName: alice,
		RenewCHAP: func() (chap, targetCHAP initiator.Credentials, err error) {
			if calls.Add(1) > 1 {
				<-t.Context().Done()
			}
			return userSecret, targetSecret, nil
		},
	})
	for range 2 {
		proxy.Cut()
		put(t, disk, rig.Random(1, block))
	}
	equal(t, "calls, of which one is stuck", calls.Load(), 2)
}

func TestRenewalThatAsksForTheTargetsProofNeverDoesWithoutIt(t *testing.T) {
	server := serveWithCHAP(t, tcp, userSecret, target.Credentials{})
	_, err := initiator.Dial(t.Context(), server.URL(tcp, 0), rig.Options(t, initiator.Options{
		InitiatorName: alice, CHAP: userSecret,
		RenewCHAP: func() (chap, targetCHAP initiator.Credentials, err error) { return userSecret, targetSecret, nil },
	}))
	wantError(t, err, initiator.ErrAuthentication)
}
