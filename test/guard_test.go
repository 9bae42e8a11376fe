package test

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestOnlyAGuardedReloadRefusesASwap(t *testing.T) {
	server := rig.Serve(t, rig.Disks(rig.Memory(t, mib), rig.Memory(t, mib)))
	login(t, server, alice)
	config := server.Config
	config.Targets = slices.Clone(config.Targets)
	config.Targets[0].Access, config.GuardLUNs = []target.Rule{{LUNs: map[uint16]uint16{0: 1}}}, true
	_, err := server.Reload(config)
	wantError(t, err, target.ErrLUNInUse)
	config.GuardLUNs = false
	change, err := server.Apply(t.Context(), config)
	rig.Check(t, err)
	equal(t, "swaps", len(change.Swaps), 1)
}

// sizeHook waits when the server first asks for its size, which is while a reload opens it.
type sizeHook struct {
	backend.Backend
	asked, proceed chan struct{}
	once           atomic.Bool
}

func (s *sizeHook) Size() int64 {
	if !s.once.Swap(true) {
		close(s.asked)
		<-s.proceed
	}
	return s.Backend.Size()
}

func TestLoginDuringAReloadIsGuarded(t *testing.T) {
	first := rig.Memory(t, mib)
	server := rig.Serve(t, rig.Disks(first))
	other := &sizeHook{Backend: rig.Memory(t, mib), asked: make(chan struct{}), proceed: make(chan struct{})}
	config := server.Config
	config.Targets, config.GuardLUNs = []target.Target{{Name: rig.TargetName, Disks: []target.Disk{{Name: "other", Backend: other}}}}, true
	failure := make(chan error, 1)
	go func() {
		_, err := server.Reload(config)
		failure <- err
	}()
	<-other.asked
	host, data := login(t, server, alice), rig.Random(1, block)
	close(other.proceed)
	wantError(t, <-failure, target.ErrLUNInUse)
	wantStatus(t, "a write", host.Do(0, scsi.Write(0, 1, false), 0, data), scsi.StatusGood)
	rig.Same(t, "the first disk", contents(t, first, 0, block), data)
	login(t, server, bob)
}
