package guest

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"
)

// Bond is an active-backup bond of two links in the guest, with Soft-RoCE. It lasts as long as the
// guest, since a process that has used an RDMA device keeps it from being deleted.
type Bond struct {
	Addr netip.Addr

	t       testing.TB
	name    string
	options BondOptions
	active  string // The active link is the bond's name with this after it: a or b.
}

// BondOptions describe a bond. The zero value is the kernel's default, with a device on each link.
type BondOptions struct {
	// MovesMAC gives the bond the hardware address of its active link. Only then does the kernel
	// announce a failover with RDMA_CM_EVENT_ADDR_CHANGE.
	MovesMAC bool
	// OneDevice puts a single device on the bond itself, as a card that does the bonding has.
	OneDevice bool
}

var bonds atomic.Uint32

// NewBond returns a bond whose address is on a device.
func NewBond(t testing.TB, options BondOptions) *Bond {
	t.Helper()
	n := bonds.Add(1)
	b := &Bond{Addr: netip.AddrFrom4([4]byte{203, 0, 113, byte(n)}), t: t, name: fmt.Sprint("pair", n), options: options}
	mac, devices := "none", b.name+"a "+b.name+"b"
	if options.MovesMAC {
		mac = "active"
	}
	if options.OneDevice {
		devices = b.name
	}
	Peers(t, `modprobe bonding max_bonds=0; ip link add "$1" type bond mode active-backup fail_over_mac "$2"
		for link in "$1"{a,b}; do ip link add "$link" type dummy; ip link set "$link" master "$1"; done
		for link in $3; do rdma link add "${link}_rdma" type rxe netdev "$link"; done
		ip address add "$4/32" dev "$1"; ip link set "$1" up`, b.name, mac, devices, b.Addr.String())
	b.activate("a")
	return b
}

// Device returns the name of the RDMA device that has the address.
func (b *Bond) Device() string {
	if b.options.OneDevice {
		return b.name + "_rdma"
	}
	return b.name + b.active + "_rdma"
}

// FailOver makes the other link the active one.
func (b *Bond) FailOver() { b.activate(map[string]string{"a": "b", "b": "a"}[b.active]) }

// activate returns once the link's device has a GID for the address.
func (b *Bond) activate(link string) {
	b.t.Helper()
	b.active = link
	ip := b.Addr.As4()
	Peers(b.t, `ip link set "$1" type bond active_slave "$1$2"
		for _ in $(seq 300); do grep -qs "ffff:$4" /sys/class/infiniband/"$3"/ports/1/gids/? && exit; sleep 0.1; done; false`,
		b.name, link, b.Device(), fmt.Sprintf("%x:%x", ip[:2], ip[2:]))
}
