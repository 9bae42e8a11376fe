package cards

import (
	"encoding/json"
	"testing"

	"github.com/goiser/goiser/internal/selftest"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// It runs under the usual limit on locked memory, as an ordinary user's would.
func TestGuestSelfTestPasses(t *testing.T) {
	addr, device := guest.Inside(t)
	var report selftest.Report
	rig.Check(t, json.Unmarshal([]byte(rig.Run(t, "prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock",
		"iser-init", "doctor", "--self-test", addr.String(), "--time", "10ms", "--json")), &report))
	passed := 0
	for _, step := range report.Steps {
		if step.Verdict == selftest.Passed {
			passed++
		}
	}
	if want := map[guest.Device]int{guest.RXE: 27, guest.SIW: 10}[device]; !report.Passed || passed != want {
		t.Errorf("%d steps passed, want %d: %+v", passed, want, report)
	}
	if report.Device != "lab_rdma" || report.Driver != string(device) || report.Firmware == "" || report.RDMACore == "" || report.Kernel == "" {
		t.Errorf("the device is described as %+v", report)
	}
}

func TestGuestSelfTestNeedsADevice(t *testing.T) {
	guest.Peers(t, `ip link add plain type dummy; ip address add 198.51.100.1/32 dev plain; ip link set plain up`)
	for _, addr := range []string{"198.51.100.1", "127.0.0.1", "0.0.0.0"} {
		expect(t, rig.Command(t, "iser-init", "doctor", "--self-test", addr), 1, "FAIL  device", "RDMA device")
	}
}
