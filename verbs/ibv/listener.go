//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const backlog = 128

type listener struct {
	provider *provider
	id       *cmID
	addr     netip.AddrPort
	closing  sync.Once

	// mu is held while a request is still on the listener's channel, so that nobody else takes its
	// events or closes that channel.
	mu      sync.Mutex
	removed bool
}

func (p *provider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	l, err := p.listen(addr)
	if err != nil {
		return nil, fmt.Errorf("listen for RDMA on %s: %w", addr, err)
	}
	return l, nil
}

func (p *provider) listen(addr netip.AddrPort) (*listener, error) {
	if addr.Addr().IsLoopback() {
		return nil, errors.New("the kernel takes a loopback address as every RDMA device; give the address of one")
	}
	local, err := toSockaddr(addr)
	if err != nil {
		return nil, err
	}
	id, err := newCMID(nil)
	if err != nil {
		return nil, err
	}
	var result C.int
	discovering(func() { result, err = C.rdma_bind_addr(id.native, local) })
	if result == 0 {
		result, err = C.rdma_listen(id.native, backlog)
	}
	if err = check(result, err); err != nil {
		id.close()
		if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) {
			return nil, fmt.Errorf("%w has that address (%w); %s", verbs.ErrNoDevice, err, deviceRemedy)
		}
		return nil, err
	}
	return &listener{provider: p, id: id, addr: fromSockaddr(C.rdma_get_local_addr(id.native))}, nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Accept() (verbs.Endpoint, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.removed {
		event, err := l.id.next()
		if err != nil {
			return nil, fmt.Errorf("accept on %s: %w", l.addr, err)
		}
		switch event.kind {
		case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
			l.removed = true
		case C.RDMA_CM_EVENT_CONNECT_REQUEST:
			e, err := l.adopt(event)
			if err != nil {
				return nil, fmt.Errorf("accept on %s: %w", l.addr, err)
			}
			return e, nil
		}
	}
	return nil, fmt.Errorf("accept on %s: %w: it was removed; listen again when it is back", l.addr, verbs.ErrNoDevice)
}

func (l *listener) adopt(request cmEvent) (*endpoint, error) {
	id, err := newCMID(request.id)
	if err != nil {
		refuse(request.id)
		return nil, err
	}
	e := newEndpoint(id)
	e.requested, e.peer = true, request.peer
	if err := e.attach(l.provider); err != nil {
		_ = e.Close()
		return nil, err
	}
	return e, nil
}

func (l *listener) Close() error {
	l.closing.Do(func() {
		l.id.events.close() // Makes Accept let go of mu.
		l.mu.Lock()
		defer l.mu.Unlock()
		l.removed = false // From now on Accept says that it is closed.
		l.id.close()
	})
	return nil
}
