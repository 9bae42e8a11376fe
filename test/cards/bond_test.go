package cards

import (
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

// devicesWithBuffers lists the devices on which a target's 64 MiB of buffers are registered.
func devicesWithBuffers(t *testing.T) string {
	var devices []string
	for _, match := range regexp.MustCompile(`dev (\S+) .*mrlen 67108864`).FindAllStringSubmatch(rig.Run(t, "rdma", "resource", "show", "mr"), -1) {
		devices = append(devices, match[1])
	}
	return strings.Join(devices, ", ")
}

func resolve(t *testing.T, addr netip.AddrPort) verbs.Endpoint {
	provider, err := ibv.New(ibv.Options{})
	rig.Check(t, err)
	endpoint, err := provider.Resolve(t.Context(), addr)
	rig.Check(t, err)
	t.Cleanup(func() { endpoint.Close() })
	return endpoint
}

func TestGuestBondFailsOver(t *testing.T) {
	guest.Only(t, guest.RXE)
	for name, options := range map[string]guest.BondOptions{
		"only the GIDs change":              {},
		"the hardware address changes too":  {MovesMAC: true},
		"only the hardware address changes": {MovesMAC: true, OneDevice: true},
	} {
		t.Run(name, func(t *testing.T) {
			bond := guest.NewBond(t, options)
			config := rig.Disks(rig.Memory(t, mib))
			config.Portals = []target.Portal{{Address: netip.AddrPortFrom(bond.Addr, 0).String(), Transports: []target.Transport{target.ISER}}}
			config.Targets[0].Access = []target.Rule{{}}
			server := rig.Serve(t, config)
			if got := devicesWithBuffers(t); got != bond.Device() {
				t.Fatalf("before any login, the buffers are registered on %q, want %s", got, bond.Device())
			}

			// No ping or timeout comes within the test's patience, so it is the provider that ends the session.
			disk := rig.Dial(t, server.URL("iser", 0), initiator.Options{PingInterval: 10 * rig.Patience, CommandTimeout: 10 * rig.Patience})
			load := rig.StartLoad(t, disk, 4, 4<<10, 64<<10)
			for range 2 {
				load.Advance(t, 8)
				before := disk.Stats().Reconnects
				bond.FailOver()
				rig.Eventually(t, "the initiator logs in again", func() bool { return disk.Stats().Reconnects > before })
				load.Advance(t, 8)
				if got := rig.Dial(t, server.URL("iser", 0), initiator.Options{}).Info().Device; got != bond.Device() {
					t.Errorf("a new session uses %s, want %s", got, bond.Device())
				}
			}
			load.Stop(t)
			rig.Check(t, disk.Close())

			// An endpoint that never connected has no traffic whose failure could end it.
			idle := resolve(t, server.Addrs()[0])
			bond.FailOver()
			select {
			case <-idle.(verbs.EndNotifier).Ended():
			case <-time.After(rig.Patience):
				t.Error("an idle endpoint did not hear of the failover")
			}
			rig.Eventually(t, "the buffers have moved with the address", func() bool { return devicesWithBuffers(t) == bond.Device() })
		})
	}
}
