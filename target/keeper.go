package target

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/verbs"
)

// findDeviceTimeout bounds the search for a portal's device, which on InfiniBand asks the fabric.
const findDeviceTimeout = 5 * time.Second

// bufferKeeper keeps the data buffers registered on whichever device has a portal's address, so that
// no login waits for 64 MiB to be pinned. It lets go of a device that loses the address or is removed.
type bufferKeeper struct {
	server   *Server
	provider verbs.Provider
	addr     netip.AddrPort

	// The endpoint never connects. It keeps the device open, and says when the device is lost.
	endpoint verbs.Endpoint // Nil while there is no device.
	release  func() error

	stop    context.CancelFunc
	stopped chan struct{}
}

// keepBuffers starts a keeper, and fails if the address is on a device that cannot serve as a target.
// The caller follows it with registerBuffers.
func (s *Server) keepBuffers(provider verbs.Provider, addr netip.AddrPort) (*bufferKeeper, error) {
	ctx, stop := context.WithCancel(s.ctx)
	k := &bufferKeeper{server: s, provider: provider, addr: addr, stop: stop, stopped: make(chan struct{})}
	if err := k.retain(ctx); err != nil {
		stop()
		return nil, err
	}
	go k.follow(ctx)
	return k, nil
}

// registerBuffers pins the buffers on the keepers' devices. If that fails, each login tries again.
func (s *Server) registerBuffers() {
	if err := s.acceptor.RegisterBuffers(); err != nil {
		s.log.Warn("cannot register the data buffers ahead of the first login", zap.Error(err))
	}
}

// retain takes hold of the device that has the address now. Finding none is no error, since logins
// work without a keeper, and follow looks again.
func (k *bufferKeeper) retain(ctx context.Context) error {
	if !isLocal(k.addr.Addr()) {
		return nil // Resolve would find whichever device has a route to it.
	}
	ctx, cancel := context.WithTimeout(ctx, findDeviceTimeout)
	defer cancel()
	endpoint, err := k.provider.Resolve(ctx, k.addr)
	if err != nil {
		return nil
	}
	if k.release, err = k.server.acceptor.Retain(endpoint.Device()); err != nil {
		return errors.Join(err, endpoint.Close())
	}
	k.endpoint = endpoint
	return nil
}

func isLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(interfaceAddresses(), addr.WithZone(""))
}

func (k *bufferKeeper) follow(ctx context.Context) {
	defer close(k.stopped)
	for {
		if k.endpoint != nil {
			k.keepUntilLost(ctx)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(acceptPause):
		}
		// A device that is refused here refuses each login too, which logs the cause.
		if k.retain(ctx) == nil && k.endpoint != nil {
			k.server.log.Info("the portal's address is on an RDMA device again", zap.Stringer("portal", k.addr), zap.String("device", k.endpoint.Device().Name()))
			k.server.registerBuffers()
		}
	}
}

func (k *bufferKeeper) keepUntilLost(ctx context.Context) {
	var lost <-chan struct{}
	if notifier, ok := k.endpoint.(verbs.EndNotifier); ok {
		lost = notifier.Ended()
	}
	select {
	case <-lost:
		k.server.log.Warn("the portal's address has left its RDMA device", zap.Stringer("portal", k.addr), zap.String("device", k.endpoint.Device().Name()))
	case <-ctx.Done():
	}
	if err := errors.Join(k.release(), k.endpoint.Close()); err != nil {
		k.server.log.Error("cannot free the data buffers on an RDMA device", zap.Stringer("portal", k.addr), zap.Error(err))
	}
	k.endpoint = nil
}

// close returns once the keeper has let go of its device.
func (k *bufferKeeper) close() {
	k.stop()
	<-k.stopped
}
