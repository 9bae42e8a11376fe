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
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const (
	resolveMilliseconds = 5000
	// softAckTimeout, as 4.096 µs × 2ⁿ, is 4 s. Soft-RoCE on a busy machine misses the usual timer,
	// and a retransmission runs a Bind again, which fails. Hardware keeps its quicker recovery.
	softAckTimeout = 20

	deviceRemedy = "use an interface that `rdma link` lists, or run `rdma link add NAME type rxe netdev IFACE`"
)

type endpoint struct {
	id            *cmID
	device        *device
	local, remote netip.AddrPort
	peer          verbs.Offer
	queue         *queuePair
	fault         fault

	requested   bool        // It came from a listener.
	established atomic.Bool // Establish has succeeded.

	steps    chan cmEvent  // The answers to resolving and connecting.
	finished chan struct{} // Closed when the connection manager has no more to say.
	ended    chan struct{} // Closed by end: after finished, or when the local address has moved.
	end      func()
	unfollow func() // Stops the watch on the local address. It is set with device.
	watching sync.WaitGroup
	closing  sync.Once
}

func newEndpoint(id *cmID) *endpoint {
	e := &endpoint{id: id, steps: make(chan cmEvent, 1), finished: make(chan struct{}), ended: make(chan struct{})}
	e.end = sync.OnceFunc(func() { close(e.ended) })
	e.watching.Go(e.watch)
	return e
}

func (p *provider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	id, err := newCMID(nil)
	if err == nil {
		e := newEndpoint(id)
		if err = e.resolve(ctx, p, addr); err == nil {
			return e, nil
		}
		_ = e.Close()
	}
	return nil, fmt.Errorf("find an RDMA route to %s: %w", addr, err)
}

func (e *endpoint) resolve(ctx context.Context, p *provider, addr netip.AddrPort) error {
	if ip := addr.Addr().Unmap(); ip.IsLoopback() || ip.IsUnspecified() {
		// The kernel would pick any device, and then fail obscurely.
		return fmt.Errorf("%w has that address; %s", verbs.ErrNoDevice, deviceRemedy)
	}
	remote, err := toSockaddr(addr)
	if err != nil {
		return err
	}
	result, err := C.rdma_resolve_addr(e.id.native, nil, remote, resolveMilliseconds)
	if err := e.resolved(ctx, check(result, err), C.RDMA_CM_EVENT_ADDR_RESOLVED); err != nil {
		return err
	}
	if err := e.attach(p); err != nil {
		return err
	}
	result, err = C.rdma_resolve_route(e.id.native, resolveMilliseconds)
	return e.resolved(ctx, check(result, err), C.RDMA_CM_EVENT_ROUTE_RESOLVED)
}

// resolved waits for the end of a step of resolution, whose start gave err.
func (e *endpoint) resolved(ctx context.Context, err error, want C.enum_rdma_cm_event_type) error {
	if err == nil {
		var event cmEvent
		if event, err = e.await(ctx); err != nil || event.kind == want {
			return err
		}
		err = event.cause()
	}
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("%w leads there (%w); %s", verbs.ErrNoDevice, err, deviceRemedy)
	}
	return fmt.Errorf("%w: the host cannot be reached (%w); check the address and the fabric", verbs.ErrRefused, err)
}

// attach opens the device that the identifier has been bound to.
func (e *endpoint) attach(p *provider) (err error) {
	id := e.id.native
	e.local, e.remote = fromSockaddr(C.rdma_get_local_addr(id)), fromSockaddr(C.rdma_get_peer_addr(id))
	if e.device, err = p.acquire(id); err != nil {
		return err
	}
	e.fault.device.Store(e.device)
	e.unfollow = e.device.addresses.follow(id, e.addressMoved)
	if e.device.rxe {
		timeout := C.uint8_t(softAckTimeout)
		// Old kernels lack the option, and keep their default.
		C.rdma_set_option(id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&timeout), 1) //nolint:gocritic // Flags code that cgo generates.
	}
	return nil
}

// watch takes the connection manager's events until the endpoint is closed.
func (e *endpoint) watch() {
	finish := sync.OnceFunc(func() {
		close(e.finished)
		e.end()
	})
	for {
		event, err := e.id.next()
		if err != nil {
			e.fault.raise(err)
			finish()
			return
		}
		switch event.kind {
		case C.RDMA_CM_EVENT_TIMEWAIT_EXIT:
			continue
		case C.RDMA_CM_EVENT_ADDR_CHANGE:
			e.addressMoved()
			continue
		case C.RDMA_CM_EVENT_DISCONNECTED:
			e.fault.raiseLast(verbs.ErrDisconnected)
			e.id.disconnect()
			finish()
			continue
		case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
			e.fault.raise(fmt.Errorf("%w: the RDMA device was removed", verbs.ErrDisconnected))
			finish()
			continue
		}
		select {
		case e.steps <- event:
		default: // Nobody asked.
		}
		switch event.kind {
		case C.RDMA_CM_EVENT_REJECTED, C.RDMA_CM_EVENT_UNREACHABLE, C.RDMA_CM_EVENT_CONNECT_ERROR:
			e.fault.raise(fmt.Errorf("%w during the handshake: %w", verbs.ErrDisconnected, event.cause()))
			finish()
		}
	}
}

// addressMoved ends a connection whose packets no longer leave or arrive by its device.
func (e *endpoint) addressMoved() {
	e.fault.raise(fmt.Errorf("%w: the local address has left its RDMA port, as when a bond fails over", verbs.ErrDisconnected))
	e.end()
}

// await returns the answer to the step that was last started.
func (e *endpoint) await(ctx context.Context) (cmEvent, error) {
	if err := ctx.Err(); err != nil {
		return cmEvent{}, err
	}
	select {
	case event := <-e.steps:
		return event, nil
	case <-ctx.Done():
		return cmEvent{}, ctx.Err()
	case <-e.ended:
		if len(e.steps) > 0 {
			return <-e.steps, nil
		}
		return cmEvent{}, e.fault.cause()
	}
}

func (e *endpoint) Device() verbs.Device       { return e.device }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }
func (e *endpoint) Peer() verbs.Offer          { return e.peer }
func (e *endpoint) Ended() <-chan struct{}     { return e.ended }

func (e *endpoint) Close() error {
	e.closing.Do(func() {
		e.fault.raise(net.ErrClosed)
		if e.requested && !e.established.Load() {
			C.rdma_reject(e.id.native, nil, 0) // Fails if the peer has given up.
		}
		e.id.close()
		e.watching.Wait()
		if e.device != nil {
			e.unfollow()
			e.device.provider.release(e.device)
		}
	})
	return nil
}
