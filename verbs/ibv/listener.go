//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/verbs"
)

const (
	backlog = 128
	// rebindPause is the time between tries to listen on an address that no device has.
	rebindPause = 100 * time.Millisecond
)

type listener struct {
	provider *provider
	addr     netip.AddrPort

	open     context.Context // Done once the listener is closed.
	cancel   context.CancelFunc
	removals removalWatch

	// mu is held while a request is still on the listener's channel, so that nobody else takes its
	// events or closes that channel. It guards removed, and changes of binding.
	mu      sync.Mutex
	binding atomic.Pointer[binding] // Nil while the address is between devices.
	removed bool
}

// binding is a listening identifier, which stays on the device that had its address when it was made.
type binding struct {
	id *cmID
	// These two are nil for a wildcard address, which listens on every device.
	device   *device
	unfollow func()
}

func (p *provider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	b, err := p.bind(addr)
	if err != nil {
		return nil, fmt.Errorf("listen for RDMA on %s: %w", addr, err)
	}
	l := &listener{provider: p, addr: fromSockaddr(C.rdma_get_local_addr(b.id.native))}
	l.open, l.cancel = context.WithCancel(context.Background())
	l.use(b)
	return l, nil
}

func (l *listener) use(b *binding) {
	l.binding.Store(b)
	if b.device != nil {
		l.removals.add(l.open, l.addr.Addr())
	}
}

func (p *provider) bind(addr netip.AddrPort) (*binding, error) {
	if addr.Addr().IsLoopback() {
		return nil, errors.New("the kernel takes a loopback address as every RDMA device; give the address of one")
	}
	id, err := bindCMID(addr)
	if err != nil {
		return nil, err
	}
	b := &binding{id: id}
	if id.native.verbs != nil {
		if b.device, err = p.acquire(id.native); err != nil {
			b.close()
			return nil, err
		}
		b.unfollow = b.device.addresses.follow(id.native, b.interrupt)
	}
	if result, err := C.rdma_listen(id.native, backlog); result != 0 {
		b.close()
		return nil, reason(err)
	}
	return b, nil
}

// interrupt makes every wait for the binding's events return net.ErrClosed.
func (b *binding) interrupt() { b.id.events.close() }

func (b *binding) close() {
	b.id.close()
	if b.device != nil {
		b.unfollow()
		b.device.provider.release(b.device)
	}
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Accept() (verbs.Endpoint, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e, err := l.accept()
	if err != nil {
		return nil, fmt.Errorf("accept on %s: %w", l.addr, err)
	}
	return e, nil
}

func (l *listener) accept() (*endpoint, error) {
	for {
		b, err := l.bound()
		if err != nil {
			return nil, err
		}
		event, err := b.id.next()
		switch {
		case errors.Is(err, net.ErrClosed): // The address has moved, or the listener is closed.
			l.unbind()
		case err != nil:
			return nil, err
		case event.kind == C.RDMA_CM_EVENT_ADDR_CHANGE:
			l.unbind()
		case event.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL:
			l.unbind()
			l.removed = true
		case event.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST:
			return l.adopt(event)
		}
	}
}

// bound returns the listener's binding. After a move it waits for a device to have the address, and
// listens there.
func (l *listener) bound() (*binding, error) {
	for {
		// This is checked again after a new binding is stored, since Close cannot have interrupted that one.
		if l.open.Err() != nil {
			return nil, net.ErrClosed
		}
		if b := l.binding.Load(); b != nil {
			return b, nil
		}
		if l.removed {
			return nil, fmt.Errorf("%w: it was removed; listen again when it is back", verbs.ErrNoDevice)
		}
		b, err := l.provider.bind(l.addr)
		switch {
		case err == nil:
			l.use(b)
		case errors.Is(err, verbs.ErrNoDevice):
			time.Sleep(rebindPause)
		default:
			return nil, err
		}
	}
}

func (l *listener) unbind() {
	if b := l.binding.Swap(nil); b != nil {
		b.close()
	}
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
	l.cancel()
	if b := l.binding.Load(); b != nil {
		b.interrupt() // Makes Accept let go of mu.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unbind()
	l.removals.wait()
	return nil
}
