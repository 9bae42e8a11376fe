package cards

import (
	"fmt"
	"os"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestGuestLikeIrdma(t *testing.T) {
	irdma := buildStandIn(t)
	addr, _ := guest.Inside(t)
	serve := func(file string, args ...string) []string {
		return append([]string{"serve", "--listen", addr.String() + ":0", "--allow", "any", "--transport", "iser", file}, args...)
	}
	for i, c := range []struct {
		name, trait, polling          string
		wantPolling, wantRegistration string
		wantInvalidation              bool
	}{
		{"by default", "", "auto", "legacy", "type1-window", false},
		{"on the extended queue", "", "extended", "extended", "type1-window", false},
		{"with no number of windows", "no-count", "auto", "legacy", "type1-window", false},
		{"third generation", "type2", "auto", "legacy", "window", true},
		{"third generation on the extended queue", "type2", "extended", "extended", "window", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			data, file := rig.Random(uint64(i), 2*mib), rig.File(t, 2*mib)
			url := rig.Start(t, irdma.command(t, c.trait, "iser-target", serve(file, "--polling", c.polling)...)).URL("iser")
			expect(t, irdma.command(t, c.trait, "iser-init", "info", "--json", "--polling", c.polling, url), 0,
				fmt.Sprintf(`"polling": %q`, c.wantPolling), fmt.Sprintf(`"registration": %q`, c.wantRegistration),
				fmt.Sprint(`"remote_invalidation": `, c.wantInvalidation))
			expect(t, irdma.command(t, c.trait, "iser-init", "copy", "--verify", "--polling", c.polling, rig.File(t, 2*mib, data...), url), 0)
			stored, err := os.ReadFile(file)
			rig.Check(t, err)
			rig.Same(t, "the disk", stored, data)
		})
	}

	t.Run("doctor", func(t *testing.T) {
		expect(t, irdma.command(t, "", "iser-init", "doctor"), 0, "driver irdma and legacy polling", "a type 1 memory window")
	})
	t.Run("without RDMA Reads", func(t *testing.T) {
		expect(t, irdma.command(t, "no-reads", "iser-init", "doctor"), 1, "lab_rdma: the RDMA device cannot answer RDMA Reads")
		expect(t, irdma.command(t, "no-reads", "iser-target", serve(rig.File(t, mib))...), 1, "lab_rdma: the RDMA device cannot issue RDMA Reads")
	})
	t.Run("the self-test finds misplaced data", func(t *testing.T) {
		expect(t, irdma.command(t, "misplace", "iser-init", "doctor", "--self-test", addr.String(), "--time", "10ms", "--polling", "legacy", "--registration", "type1-window"),
			1, "driver     irdma", "FAIL  mixed I/O", "wrong data", "lab_rdma failed")
	})
}
