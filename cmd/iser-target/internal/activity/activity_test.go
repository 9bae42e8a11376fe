package activity

import (
	"testing"
	"time"

	"github.com/goiser/goiser/target"
)

func TestDiskActivityAddsUpPathsAndSurvivesAReset(t *testing.T) {
	status := func(first, second, exported uint64) target.Status {
		return target.Status{
			Disks:      []target.DiskStatus{{Target: "a", Name: "shared"}, {Target: "b", LUN: 3, Name: "shared"}},
			AddedDisks: []target.DiskStatus{{Target: "a", Name: "vm"}},
			Traffic: []target.Traffic{
				{Target: "a", Operation: "read", Commands: first},
				{Target: "b", LUN: 3, Operation: "write", Commands: second},
				{Target: "a", Exported: "vm", Operation: "read", Commands: exported},
			},
		}
	}
	got := diskActivity(status(10, 20, 5000), status(30, 60, 100), 2*time.Second)
	if len(got) != 2 || got[0] != (Named{Name: "vm", Rates: Rates{Reads: 50}}) ||
		got[1] != (Named{Name: "shared", Rates: Rates{Reads: 10, Writes: 20}}) {
		t.Errorf("got %+v", got)
	}
}
