// Package iwarp is a verbs provider that speaks standard iWARP over TCP, in pure Go: MPA (RFC 5044
// and 6581), DDP (RFC 5041) and RDMAP (RFC 5040). It needs no device, module or privilege.
//
// A connection has no goroutine. It moves only inside Post, Poll and Arm, so its owner must keep
// polling while the peer reads or writes its memory. Payloads go between registered memory and the
// socket without a copy, except small ones and, with CRC, incoming ones.
//
// The provider is stricter than hardware, so that mistakes which a device forgives fail in tests:
//
//   - Every key is checked for its domain or queue pair, its rights and its bounds. A region's
//     local and remote keys differ, and neither does the other's job.
//   - Binding a bound window, invalidating anything but a bound window, and a Send that finds no
//     receive or a short one all break the connection.
//   - A request holds its place in the send queue until a signalled completion has been polled.
//   - If a key is invalidated while its memory is being sent or filled, the connection ends, and the memory is
//     not touched again.
//
// With [Quirks] and lower limits it also behaves as a given family of cards does.
package iwarp

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

// Options configures a Provider. The zero value is ready for use.
type Options struct {
	// CRC asks for a CRC32C on every frame. It is also used when the peer asks.
	CRC bool
	// Limits, if set, lowers the device's limits, and may set NoRemoteInvalidation. Attempts to raise
	// them are ignored.
	Limits func(*verbs.Limits)
	// Quirks are for tests.
	Quirks Quirks
}

// Provider implements [verbs.Provider] with one device, named "builtin".
type Provider struct {
	device device
	crc    bool
}

// New returns a provider with a device of its own.
func New(options Options) *Provider {
	limits := verbs.Limits{
		MaxRequests:    1 << 15,
		MaxCompletions: 1 << 16,
		MaxSpans:       2,
		MaxTransfer:    1 << 30,
		MaxWindows:     1 << 20,
		MaxReadsOut:    128,
		MaxReadsIn:     128,
		RemoteSink:     !options.Quirks.LocalSink,
		Pageable:       true,
		NUMANode:       -1,
	}
	if options.Quirks.Type1Windows {
		limits.MaxType1Windows = limits.MaxWindows
	}
	if options.Limits != nil {
		asked := limits
		options.Limits(&asked)
		lower := func(limit *int, to int) { *limit = max(min(*limit, to), 0) }
		lower(&limits.MaxRequests, asked.MaxRequests)
		lower(&limits.MaxCompletions, asked.MaxCompletions)
		lower(&limits.MaxSpans, asked.MaxSpans)
		lower(&limits.MaxTransfer, asked.MaxTransfer)
		lower(&limits.MaxWindows, asked.MaxWindows)
		lower(&limits.MaxType1Windows, asked.MaxType1Windows)
		lower(&limits.MaxReadsOut, asked.MaxReadsOut)
		lower(&limits.MaxReadsIn, asked.MaxReadsIn)
		limits.NoRemoteInvalidation = asked.NoRemoteInvalidation
	}
	return &Provider{device: device{limits: limits, quirks: options.Quirks}, crc: options.CRC}
}

// Resolve implements [verbs.Provider]. The peer is not contacted before Establish, and until then
// the endpoint has no local address.
func (p *Provider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("resolve %v: %w", addr, err)
	}
	if !addr.IsValid() {
		return nil, fmt.Errorf("resolve %v: give an IP address and a port", addr)
	}
	return &endpoint{provider: p, remote: addr}, nil
}

// Adopt reads the MPA request from a connection that the caller has accepted and not read from,
// and returns what [verbs.Listener.Accept] would. It takes over conn, and closes it on failure.
func (p *Provider) Adopt(ctx context.Context, conn *net.TCPConn) (verbs.Endpoint, error) {
	e := &endpoint{provider: p, conn: conn, local: socket.AddrPort(conn.LocalAddr()), remote: socket.AddrPort(conn.RemoteAddr())}
	if err := e.readRequest(ctx); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("read the MPA request of %v: %w", e.remote, err)
	}
	return e, nil
}
