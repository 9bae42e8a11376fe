//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"unsafe"
)

// addressWatch tells one device's listeners and endpoints when their port has lost their address, as
// it does when a bond fails over.
//
// RDMA_CM_EVENT_ADDR_CHANGE is not enough for that. The kernel sends it only if a failover changes the
// bond's hardware address, which by default it does not, and may send it before the address has moved.
// On RoCE, what always comes is a change to the GID table of the device that loses the address.
type addressWatch struct {
	device  *device
	changed chan struct{}
	stopped chan struct{}

	mu        sync.Mutex
	followers map[*follower]struct{}
}

// portAddress is an IP address on one of a device's ports.
type portAddress struct {
	addr netip.Addr
	port C.uint8_t
}

type follower struct {
	portAddress
	lost func()
}

func newAddressWatch(d *device) *addressWatch {
	return &addressWatch{device: d, changed: make(chan struct{}, 1), stopped: make(chan struct{}), followers: make(map[*follower]struct{})}
}

// follow calls lost whenever it finds that the identifier's local address has left its port. One last call may
// come just after unfollow.
func (w *addressWatch) follow(id *C.struct_rdma_cm_id, lost func()) (unfollow func()) {
	f := &follower{portAddress{fromSockaddr(C.rdma_get_local_addr(id)).Addr(), id.port_num}, lost}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.followers[f] = struct{}{}
	w.check() // The address may have left since the identifier was bound.
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.followers, f)
	}
}

// check asks run to look up every address again. It never blocks.
func (w *addressWatch) check() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *addressWatch) stop() { close(w.stopped) }

// run does the look-ups that check asks for, until stop is called.
func (w *addressWatch) run() {
	for {
		select {
		case <-w.stopped:
			return
		case <-w.changed:
			w.reportLostAddresses()
		}
	}
}

func (w *addressWatch) reportLostAddresses() {
	w.mu.Lock()
	followers := slices.Collect(maps.Keys(w.followers))
	w.mu.Unlock()
	isLost := make(map[portAddress]bool)
	for _, f := range followers {
		if _, known := isLost[f.portAddress]; !known {
			// Require both signs, because a false alarm would end every connection as soon as it is made.
			isLost[f.portAddress] = w.device.lacksGID(f.portAddress) && !w.device.bindsTo(f.portAddress)
		}
		if isLost[f.portAddress] {
			f.lost()
		}
	}
}

// lacksGID reports whether a RoCE port surely has no GID for an address. On InfiniBand and iWARP, GIDs
// are not made from IP addresses.
func (d *device) lacksGID(at portAddress) bool {
	var attr C.struct_ibv_port_attr
	if d.iWARP || C.shim_query_port(d.context, at.port, &attr) != 0 || attr.link_layer != C.IBV_LINK_LAYER_ETHERNET {
		return false
	}
	for index := range attr.gid_tbl_len {
		var gid [16]byte
		if C.ibv_query_gid(d.context, at.port, index, (*C.union_ibv_gid)(unsafe.Pointer(&gid))) != 0 || gid == at.addr.As16() {
			return false
		}
	}
	return true
}

// bindsTo reports whether the connection manager would put a new identifier with the address on the
// same port. If several ports have the address, it picks the first, so false alone proves nothing.
func (d *device) bindsTo(at portAddress) bool {
	id, err := bindCMID(netip.AddrPortFrom(at.addr, 0))
	if err != nil {
		return false
	}
	defer id.close()
	bound := id.native
	return bound.verbs != nil && bound.verbs.device == d.context.device && bound.port_num == at.port
}
