package target

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/verbs"
)

// findDeviceTimeout bounds the search for a portal's device, which on InfiniBand asks the fabric.
const findDeviceTimeout = 5 * time.Second

// preregistration keeps the data buffers registered on whichever device has a portal's address, so that no login
// waits for 64 MiB to be pinned. It releases a device that loses the address or is removed.
type preregistration struct {
	server   *Server
	provider verbs.Provider
	addr     netip.AddrPort

	// The endpoint never connects. It keeps the device open, and says when the device is lost.
	endpoint verbs.Endpoint // Nil while there is no device.
	release  func() error

	stop    context.CancelFunc
	stopped chan struct{}
}

// preregister starts a preregistration, and fails if the address is on a device that cannot serve as a target.
// The caller then calls registerBuffers.
func (s *Server) preregister(provider verbs.Provider, addr netip.AddrPort) (*preregistration, error) {
	ctx, stop := context.WithCancel(s.ctx)
	p := &preregistration{server: s, provider: provider, addr: addr, stop: stop, stopped: make(chan struct{})}
	if err := p.retain(ctx); err != nil {
		stop()
		return nil, err
	}
	go p.followAddress(ctx)
	return p, nil
}

// registerBuffers pins the buffers on the devices that have been retained. If that fails, each login tries
// again.
func (s *Server) registerBuffers() {
	if err := s.acceptor.RegisterBuffers(); err != nil {
		s.log.Warn("cannot register the data buffers ahead of the first login", zap.Error(err))
	}
}

// retain keeps the device that has the address now open. Finding none is no error, since logins work without
// this, and followAddress looks again.
func (p *preregistration) retain(ctx context.Context) error {
	if !isLocal(p.addr.Addr()) {
		return nil // Resolve would find whichever device has a route to it.
	}
	ctx, cancel := context.WithTimeout(ctx, findDeviceTimeout)
	defer cancel()
	endpoint, err := p.provider.Resolve(ctx, p.addr)
	if err != nil {
		return nil
	}
	if p.release, err = p.server.acceptor.Retain(endpoint.Device()); err != nil {
		return errors.Join(err, endpoint.Close())
	}
	p.endpoint = endpoint
	return nil
}

func (p *preregistration) followAddress(ctx context.Context) {
	defer close(p.stopped)
	for {
		if p.endpoint != nil {
			p.keepUntilLost(ctx)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(acceptPause):
		}
		// A device that is refused here refuses each login too, which logs the cause.
		if p.retain(ctx) == nil && p.endpoint != nil {
			p.server.log.Info("the portal's address is on an RDMA device again", zap.Stringer("portal", p.addr), zap.String("device", p.endpoint.Device().Name()))
			p.server.registerBuffers()
		}
	}
}

func (p *preregistration) keepUntilLost(ctx context.Context) {
	var lost <-chan struct{}
	if notifier, ok := p.endpoint.(verbs.EndNotifier); ok {
		lost = notifier.Ended()
	}
	select {
	case <-lost:
		p.server.log.Warn("the portal's address has left its RDMA device", zap.Stringer("portal", p.addr), zap.String("device", p.endpoint.Device().Name()))
	case <-ctx.Done():
	}
	if err := errors.Join(p.release(), p.endpoint.Close()); err != nil {
		p.server.log.Error("cannot free the data buffers on an RDMA device", zap.Stringer("portal", p.addr), zap.Error(err))
	}
	p.endpoint = nil
}

// close returns once the device has been released.
func (p *preregistration) close() {
	p.stop()
	<-p.stopped
}
