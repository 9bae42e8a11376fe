package faults

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

var histories = flag.Uint64("histories", 8, "how many power cuts to try on each transport")

// Two sessions share a disk, and so its syncs, until the power fails.
func TestPowerCutKeepsWhatWasDurable(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme string) {
		lost := 0
		for seed := range *histories {
			t.Run(fmt.Sprint(seed), func(t *testing.T) { lost += cutPower(t, scheme, seed) })
		}
		if lost == 0 {
			t.Error("no cut lost anything, so nothing was proved")
		}
	})
}

func cutPower(t *testing.T, scheme string, seed uint64) (lost int) {
	disk := newVolatile(seed, make([]byte, 2*loadSize))
	s := rig.Serve(t, rig.Disks([]backend.Backend{disk, extendedVolatile{disk}}[seed%2]))
	loads := []*verified.Load{verified.New(seed, 0, depth), verified.New(seed, loadSize, depth)}
	queues := []*initiator.Queue{open(t, s.URL(scheme, 0), initiator.Options{}), open(t, s.URL(scheme, 0), initiator.Options{})}
	failures := make(chan error)
	for i, load := range loads {
		go func() { failures <- load.Run(t.Context(), queues[i]) }()
	}
	for range loads {
		if err := <-failures; !errors.As(err, new(*initiator.SCSIError)) {
			t.Errorf("a load ended with %v, want the disk's failure", err)
		}
	}
	if s.Close() == nil {
		t.Error("the last flush succeeded without power")
	}
	for _, load := range loads {
		load.PowerCut()
		rig.Check(t, load.Check(bytes.NewReader(disk.medium)))
	}
	return disk.lost
}
