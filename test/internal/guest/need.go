package guest

import (
	"os"
	"os/exec"
	"testing"
)

// requirePeers names the variable that `make test` sets to 1, so that nothing is skipped for want
// of a peer.
const requirePeers = "GOISER_REQUIRE_PEERS"

// Missing ends a test that lacks something: as a failure with GOISER_REQUIRE_PEERS=1, and
// otherwise as a skip.
func Missing(t testing.TB, why string) {
	t.Helper()
	if os.Getenv(requirePeers) == "1" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// Need calls [Missing] unless all the programs are on the PATH.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			Missing(t, program+" is not on the PATH; run test/guest/run --install")
		}
	}
}

// NeedRoot calls [Missing] unless the test runs as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "this test needs root")
	}
}
