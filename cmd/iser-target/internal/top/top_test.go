package top

import (
	"fmt"
	"strings"
	"testing"

	"github.com/goiser/goiser/cmd/iser-target/internal/activity"
)

func TestFrameFitsItsRowsAndKeepsNamesAsText(t *testing.T) {
	named := func(prefix string, n int) (all []activity.Named) {
		for i := range n {
			all = append(all, activity.Named{Name: fmt.Sprint(prefix, i, "\x1b[2J\n")})
		}
		return all
	}
	for _, c := range []struct{ disks, hosts, rows, wantDisks, wantHosts int }{
		{100, 100, 19, 10, 9}, {100, 2, 19, 17, 2}, {2, 100, 19, 2, 17}, {2, 3, 19, 2, 3}, {2, 3, 0, 0, 0},
	} {
		text := frameText(activity.Frame{Disks: named("vm", c.disks), Hosts: named("node", c.hosts)}, c.rows)
		if strings.Count(text, "vm") != c.wantDisks || strings.Count(text, "node") != c.wantHosts ||
			strings.Count(text, "\n") > c.rows+frameOverhead || strings.Contains(text, "\x1b") {
			t.Errorf("%+v gave:\n%q", c, text)
		}
	}
}
