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

			// No ping or timeout comes within the test's timeout, so it is the provider that ends the session.
			disk := rig.Dial(t, server.URL("iser", 0), initiator.Options{PingInterval: 10 * rig.Timeout, CommandTimeout: 10 * rig.Timeout})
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
			case <-time.After(rig.Timeout):
				t.Error("an idle endpoint did not hear of the failover")
			}
			rig.Eventually(t, "the buffers have moved with the address", func() bool { return devicesWithBuffers(t) == bond.Device() })
		})
	}
}

// A bond that uses both of its links has its address on both devices, and a new connection gets the
// first of them. That is no reason to end one on the second.
func TestGuestAddressOnTwoDevicesStaysOnBoth(t *testing.T) {
	guest.Only(t, guest.RXE)
	addr := netip.MustParseAddrPort("198.51.100.200:3260")
	guest.Peers(t, `modprobe bonding max_bonds=0; ip link add both type bond mode balance-xor
		for link in one two; do ip link add $link type dummy; rdma link add ${link}_rdma type rxe netdev $link; done
		ip link set two master both; ip address add "$1/32" dev both; ip link set both up`, addr.Addr().String())
	deviceNow := func() string {
		provider, err := ibv.New(ibv.Options{})
		rig.Check(t, err)
		endpoint, err := provider.Resolve(t.Context(), addr)
		if err != nil {
			return ""
		}
		defer endpoint.Close()
		return endpoint.Device().Name()
	}
	rig.Eventually(t, "the second device has the address", func() bool { return deviceNow() == "two_rdma" })
	ended := resolve(t, addr).(verbs.EndNotifier).Ended()
	guest.Peers(t, `ip link set one master both`)
	rig.Eventually(t, "the first device has it too", func() bool { return deviceNow() == "one_rdma" })

	// Each further address changes the GID tables.
	guest.Peers(t, `for n in 201 202 203; do ip address add 198.51.100.$n/32 dev both; sleep 0.2; done`)
	select {
	case <-ended:
		t.Fatal("the endpoint ended although its device still has the address")
	default:
	}
	guest.Peers(t, `ip link set two nomaster`)
	select {
	case <-ended:
	case <-time.After(rig.Timeout):
		t.Error("the endpoint did not end when its device lost the address")
	}
}
