package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/target"
)

func TestFrameFitsItsRowsAndKeepsNamesAsText(t *testing.T) {
	named := func(prefix string, n int) (all []namedActivity) {
		for i := range n {
			all = append(all, namedActivity{Name: fmt.Sprint(prefix, i, "\x1b[2J\n")})
		}
		return all
	}
	for _, c := range []struct{ disks, hosts, rows, wantDisks, wantHosts int }{
		{100, 100, 19, 10, 9}, {100, 2, 19, 17, 2}, {2, 100, 19, 2, 17}, {2, 3, 19, 2, 3}, {2, 3, 0, 0, 0},
	} {
		text := frame{Disks: named("vm", c.disks), Hosts: named("node", c.hosts)}.text(c.rows)
		if strings.Count(text, "vm") != c.wantDisks || strings.Count(text, "node") != c.wantHosts ||
			strings.Count(text, "\n") > c.rows+frameOverhead || strings.Contains(text, "\x1b") {
			t.Errorf("%+v gave:\n%q", c, text)
		}
	}
}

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
	if len(got) != 2 || got[0] != (namedActivity{Name: "vm", activity: activity{Reads: 50}}) ||
		got[1] != (namedActivity{Name: "shared", activity: activity{Reads: 10, Writes: 20}}) {
		t.Errorf("got %+v", got)
	}
}
