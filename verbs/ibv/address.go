//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// An address that is on no device is looked for again after a pause, which doubles between these.
const (
	firstRecheck = 100 * time.Millisecond
	lastRecheck  = 2 * time.Second
)

// rdmaPort is one port of one device.
type rdmaPort struct {
	device string
	number int
}

// portOf returns the port that an identifier is bound to.
func portOf(id *C.struct_rdma_cm_id) rdmaPort {
	return rdmaPort{C.GoString(&id.verbs.device.name[0]), int(id.port_num)}
}

// locate returns the port that has a local address now, and false if it finds none.
func locate(addr netip.Addr) (rdmaPort, bool) {
	id, err := bindCMID(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return rdmaPort{}, false
	}
	defer id.close()
	if id.native.verbs == nil {
		return rdmaPort{}, false
	}
	return portOf(id.native), true
}

// addressWatch tells one device's listeners and endpoints when their address has moved to another port.
//
// RDMA_CM_EVENT_ADDR_CHANGE is not enough for that. The kernel sends it only if a failover changes the
// bond's hardware address, which by default it does not, and sends it before the new port has the
// address. What always comes is a change to the GID table of the device that loses the address.
type addressWatch struct {
	changed chan struct{}
	stopped chan struct{}

	mu        sync.Mutex
	followers map[*follower]struct{}
}

type follower struct {
	addr  netip.Addr
	port  rdmaPort
	moved func()
}

func newAddressWatch() *addressWatch {
	return &addressWatch{changed: make(chan struct{}, 1), stopped: make(chan struct{}), followers: make(map[*follower]struct{})}
}

// follow has moved called whenever addr is found on a port other than the one given. A last call
// may come just after unfollow.
func (w *addressWatch) follow(addr netip.Addr, port rdmaPort, moved func()) (unfollow func()) {
	f := &follower{addr, port, moved}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.followers[f] = struct{}{}
	w.check() // The address may have moved since the caller was bound to its port.
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.followers, f)
	}
}

// check has every address looked for again. It never blocks.
func (w *addressWatch) check() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *addressWatch) stop() { close(w.stopped) }

// run answers check until stop.
func (w *addressWatch) run() {
	var recheck <-chan time.Time
	var pause time.Duration
	for {
		select {
		case <-w.stopped:
			return
		case <-w.changed:
			pause = firstRecheck
		case <-recheck:
			pause = min(2*pause, lastRecheck)
		}
		recheck = nil
		if !w.locateAll() {
			recheck = time.After(pause)
		}
	}
}

// locateAll tells the followers whose address has moved. It reports whether it found every address.
func (w *addressWatch) locateAll() (foundAll bool) {
	w.mu.Lock()
	followers := slices.Collect(maps.Keys(w.followers))
	w.mu.Unlock()
	byAddress := make(map[netip.Addr][]*follower)
	for _, f := range followers {
		byAddress[f.addr] = append(byAddress[f.addr], f)
	}
	foundAll = true
	for addr, followers := range byAddress {
		port, found := locate(addr)
		foundAll = foundAll && found
		for _, f := range followers {
			if found && port != f.port {
				f.moved()
			}
		}
	}
	return foundAll
}
