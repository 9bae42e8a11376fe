package test

import (
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// Package limits has the other tests of limits. This one is here because it also runs on the guest's devices.
func TestLimitSlowsVerifiedIO(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		const iops, rounds, burst = 200, 80, 20
		config := rig.Disks(rig.Memory(t, 16*mib))
		config.Targets[0].Disks[0].Limit = target.Limit{IOPS: iops}
		disk := rig.Dial(t, serve(t, over, config).URL(over, 0), initiator.Options{})
		began := time.Now()
		io := rig.StartLoad(t, disk, 8, 4*kib, 64*kib)
		io.Advance(t, rounds)
		io.Stop(t)
		if took, least := time.Since(began), (2*rounds-2*burst)*time.Second/iops; took < least {
			t.Errorf("%d writes and as many reads took %v, and the limit allows no less than %v", rounds, took, least)
		}
	})
}
