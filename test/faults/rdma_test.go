package faults

import (
	"errors"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestFaultsOnDevices(t *testing.T) {
	for _, device := range []guest.Device{guest.RXE, guest.SIW} {
		t.Run(string(device), func(t *testing.T) { guest.Run(t, guest.Options{Device: device}, "./test/faults", "^TestRDMA") })
	}
}

// fabric is a target on the guest's RDMA device.
type fabric struct {
	server *rig.Server
	disk   *rig.Stallable
	device guest.Device
	url    string
}

// onDevice runs a test, which must close its queues, and checks that both ends and the kernel are
// left as they were.
func onDevice(t *testing.T, test func(f fabric)) {
	address, device := guest.Inside(t)
	f := fabric{disk: &rig.Stallable{Backend: rig.Memory(t, loadSize)}, device: device}
	config := rig.Disks(f.disk)
	config.Portals = []target.Portal{{Address: netip.AddrPortFrom(address, 3260).String(), Transports: []target.Transport{target.ISER}}}
	config.Targets[0].Access = []target.Rule{{Initiator: rig.InitiatorName}}
	f.server = rig.Serve(t, config)
	f.url = f.server.URL("iser", 0)
	rig.Check(t, open(t, f.url, initiator.Options{}).Close()) // The libraries open the device once.
	awaitIdle(t, f.server)
	baseline, kernel := measure(t), kernelResources(t)
	test(f)
	awaitIdle(t, f.server)
	awaitBaseline(t, baseline)
	// After a device has come back, the target registers its buffers there in its own time.
	rig.Eventually(t, "the kernel holds what it held: "+kernel, func() bool { return kernelResources(t) == kernel })
}

// kernelResources counts the device's queue pairs, completion queues and regions, and pinned memory.
func kernelResources(t *testing.T) string {
	status, err := os.ReadFile("/proc/self/status")
	rig.Check(t, err)
	all := rig.Run(t, "rdma", "resource", "show") + string(status)
	found := regexp.MustCompile(` (qp|cq|mr) \d+|VmPin:.*`).FindAllString(all, -1)
	if len(found) != 4 {
		t.Fatalf("cannot count resources in %s", all)
	}
	return strings.Join(found, ",")
}

func TestRDMAConnectionsCutUnderLoad(t *testing.T) {
	onDevice(t, func(f fabric) {
		load, options := verified.New(1, 0, depth), initiator.Options{ISID: initiator.NewISID()}
		for range 5 {
			q := open(t, f.url, options)
			r := start(t, q, load)
			r.progress()
			r.kill(q)
		}
		awaitIdle(t, f.server)
		rig.Check(t, load.Check(f.disk))
	})
}

func TestRDMAPeerThatStopsPolling(t *testing.T) {
	onDevice(t, func(f fabric) {
		deaf := open(t, f.url, initiator.Options{})
		submitReads(deaf, 8)
		q := open(t, f.url, initiator.Options{})
		load := start(t, q, verified.New(1, 0, depth))
		load.progress()
		load.stop()
		deaf.Abort()
		deaf.Close()
		rig.Check(t, q.Close())
	})
}

// The device goes away under both ends, and a new one takes its place.
func TestRDMALinkRemovedUnderLoad(t *testing.T) {
	onDevice(t, func(f fabric) {
		q := open(t, f.url, initiator.Options{PingInterval: 3 * time.Second})
		load := start(t, q, verified.New(1, 0, depth))
		for range 3 {
			load.progress()
			rig.Run(t, "rdma", "link", "delete", "lab_rdma")
			awaitIdle(t, f.server)
			rig.Run(t, "rdma", "link", "add", "lab_rdma", "type", string(f.device), "netdev", "lab0")
		}
		load.progress()
		load.stop()
		rig.Check(t, errors.Join(load.Check(f.disk), q.Close()))
	})
}
