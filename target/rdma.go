package target

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/goiser/goiser/verbs"
)

var errDeviceGone = errors.New("its RDMA device was removed; the portal listens again when a device has its address")

// rdmaSource listens on an address. If its device is removed, it listens again once a device has the address.
type rdmaSource struct {
	provider        verbs.Provider
	addr            netip.AddrPort
	preregistration *preregistration // Nil for a wildcard address.

	mu       sync.Mutex
	listener verbs.Listener // Nil while there is no device.
	closed   bool
}

// openRDMASource listens, and refuses a device that lacks something a target needs.
func (s *Server) openRDMASource(provider verbs.Provider, addr netip.AddrPort) (*rdmaSource, error) {
	listener, err := provider.Listen(addr)
	if err != nil {
		return nil, err
	}
	r := &rdmaSource{provider: provider, addr: listener.Addr(), listener: listener}
	if !addr.Addr().IsUnspecified() {
		if r.preregistration, err = s.preregister(provider, r.addr); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
	}
	return r, nil
}

func (r *rdmaSource) accept() (incoming, error) {
	listener, err := r.listen()
	for errors.Is(err, verbs.ErrNoDevice) {
		time.Sleep(acceptPause)
		listener, err = r.listen()
	}
	if err != nil {
		return nil, err
	}
	endpoint, err := listener.Accept()
	if errors.Is(err, verbs.ErrNoDevice) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.listener = nil
		return nil, cmp.Or(listener.Close(), errDeviceGone)
	}
	return rdmaIncoming{endpoint}, err
}

func (r *rdmaSource) listen() (_ verbs.Listener, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, net.ErrClosed
	}
	if r.listener == nil {
		r.listener, err = r.provider.Listen(r.addr)
	}
	return r.listener, err
}

func (r *rdmaSource) Close() error {
	if r.preregistration != nil {
		r.preregistration.close()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.listener == nil {
		return nil
	}
	return r.listener.Close()
}

type rdmaIncoming struct{ verbs.Endpoint }

func (a rdmaIncoming) handshake(ctx context.Context, c *connection) (err error) {
	c.transport, c.local = ISER, a.LocalAddr()
	c.mover, c.terms, err = c.server.acceptor.Accept(ctx, a.Endpoint)
	return err
}
