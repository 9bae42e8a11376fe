// Package verbs is the interface to an RDMA provider: reliable connected queue pairs, registered
// memory, typed work requests and completions.
//
// Package verbs/ibv implements it on RDMA devices and verbs/iwarp in pure Go.
//
// A connection is made in three steps, so that receives are in place before the peer can send:
// get an [Endpoint] from [Provider.Resolve] or [Listener.Accept], create its [QueuePair] and post
// receives, then call [Endpoint.Establish]. It is undone in this order: the queue pair, the
// regions, the domain, the endpoint.
package verbs

import (
	"context"
	"errors"
	"net/netip"
)

// Errors that callers tell apart. Providers wrap them with the failing step and its remedy.
var (
	// ErrNoDevice means that no RDMA device serves the address.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrRefused means that the peer does not accept RDMA connections at the address.
	ErrRefused = errors.New("RDMA connection refused")
	// ErrLockedMemory means that the limit on locked memory is too low for a registration or queue.
	ErrLockedMemory = errors.New("too little locked memory")
	// ErrDisconnected means that the peer closed the connection.
	ErrDisconnected = errors.New("the peer disconnected")
	// ErrQueueFull means that a post would overflow the send or the receive queue.
	ErrQueueFull = errors.New("work queue is full")
)

// Provider makes connections. It is safe for concurrent use.
type Provider interface {
	// Listen accepts connections on addr. Port 0 picks a free one.
	Listen(addr netip.AddrPort) (Listener, error)
	// Resolve finds the device and the route to addr.
	Resolve(ctx context.Context, addr netip.AddrPort) (Endpoint, error)
}

// Listener yields connection requests.
type Listener interface {
	// Accept waits for the next request. After Close it returns net.ErrClosed.
	Accept() (Endpoint, error)
	Addr() netip.AddrPort
	// Close may be called from any goroutine. Endpoints already accepted live on.
	Close() error
}

// Endpoint is one end of one connection.
type Endpoint interface {
	Device() Device
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	// NewQueuePair creates the endpoint's only queue pair, in a domain of its device.
	NewQueuePair(domain Domain, config QueueConfig) (QueuePair, error)
	// Establish connects a resolved endpoint, or accepts a requested one. The accepting side may
	// not send until it has received.
	Establish(ctx context.Context, offer Offer) error
	// Peer returns what the other side offered: from Accept on, or else after Establish. Its
	// private data may be longer than was sent, padded with zeros.
	Peer() Offer
	// Close rejects a request that was never established.
	Close() error
}

// EndNotifier is implemented by an [Endpoint] that can lose its device.
type EndNotifier interface {
	// Ended returns a channel that is closed once the endpoint is good only for Close: its device was
	// removed, its address has left that device, or its connection is over.
	Ended() <-chan struct{}
}

// Offer is what one side states about itself when a connection is made.
type Offer struct {
	PrivateData []byte
	// ReadsOut is how many RDMA Reads this side may have outstanding (ORD). A queue pair uses the
	// lower of this and the peer's ReadsIn.
	ReadsOut int
	// ReadsIn is how many of the other side's RDMA Reads this side serves at once (IRD).
	ReadsIn int
}

// Device is an RDMA adapter. Endpoints of one provider that are open on the same adapter at the
// same time return equal values. It is safe for concurrent use.
type Device interface {
	Name() string
	Limits() Limits
	NewDomain() (Domain, error)
}

// Limits is what a device can do.
type Limits struct {
	// MaxRequests is the longest send or receive queue (max_qp_wr).
	MaxRequests int
	// MaxCompletions is the longest completion queue (max_cqe). It must hold both work queues.
	MaxCompletions int
	// MaxSpans is the longest gather list of a Send (max_sge).
	MaxSpans int
	// MaxTransfer is the most bytes that one window may open and one message may carry.
	MaxTransfer int
	// MaxWindows is the number of type 2 memory windows; zero if the device has none.
	MaxWindows int
	// MaxType1Windows is the number of type 1 memory windows; zero if the device has none.
	MaxType1Windows int
	// NoRemoteInvalidation is set if a device has type 2 windows, yet a [Send] must not invalidate a
	// key in either direction. A device without type 2 windows need not set it.
	NoRemoteInvalidation bool
	// MaxReadsOut and MaxReadsIn bound the fields of an [Offer].
	MaxReadsOut, MaxReadsIn int
	// RemoteSink is set on iWARP, where the sink of an RDMA Read needs [RemoteWrite].
	RemoteSink bool
	// PinsMemory is set if registrations count against the limit on locked memory.
	PinsMemory bool
	// Pageable is set if registering memory does not make it resident, so unused buffers cost nothing.
	Pageable bool
	// NUMANode is the node that the device is attached to, or -1.
	NUMANode int
}
