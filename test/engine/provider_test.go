package engine

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/verbs"
)

// payload is the size from which data is not copied: moving it is a card's work, not the engine's.
const payload = 4096

// memoryProvider is a provider whose queue pairs are joined in memory. It checks nothing, and looks like a
// RoCE card with memory windows. It is its own listener, device and domain.
type memoryProvider struct {
	addr     netip.AddrPort
	requests chan *end
	keys     atomic.Uint32
	// The time that the owners of the accepting and of the connecting ends have spent at work.
	target, initiator atomic.Int64
}

func (p *memoryProvider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	p.addr, p.requests = netip.AddrPortFrom(addr.Addr(), 1), make(chan *end)
	return p, nil
}

func (p *memoryProvider) Accept() (verbs.Endpoint, error) {
	if e := <-p.requests; e != nil {
		return e, nil
	}
	return nil, net.ErrClosed
}

func (p *memoryProvider) Addr() netip.AddrPort { return p.addr }
func (p *memoryProvider) Close() error         { close(p.requests); return nil }
func (p *memoryProvider) Name() string         { return "memory" }

func (p *memoryProvider) NewDomain() (verbs.Domain, error) { return resource(0), nil }

func (p *memoryProvider) Limits() verbs.Limits {
	const many = 1 << 20
	return verbs.Limits{
		MaxRequests: many, MaxCompletions: many, MaxSpans: 2, MaxTransfer: many, MaxWindows: many,
		MaxReadsOut: 16, MaxReadsIn: 16, NUMANode: -1,
	}
}

func (p *memoryProvider) Resolve(context.Context, netip.AddrPort) (verbs.Endpoint, error) {
	established := make(chan struct{})
	near := &end{provider: p, work: &p.initiator, established: established}
	near.peer = &end{provider: p, work: &p.target, established: established, peer: near}
	return near, nil
}

// resource is a domain, a region or a window.
type resource verbs.Key

func (resource) Register([]byte, verbs.Access) (verbs.Region, error) { return resource(1), nil }
func (r resource) LocalKey() verbs.Key                               { return verbs.Key(r) }
func (r resource) RemoteKey() verbs.Key                              { return verbs.Key(r) }
func (r resource) InitialKey() verbs.Key                             { return verbs.Key(r) }
func (resource) Close() error                                        { return nil }

// end is an endpoint and its queue pair.
type end struct {
	provider    *memoryProvider
	peer        *end
	offer       verbs.Offer
	established chan struct{}
	chains      [][]verbs.Request
	own, taken  []verbs.Completion

	// The time from one Poll to the next is work if the first found something or there was a Post.
	// The time in Post and Poll is the provider's.
	work   *atomic.Int64
	since  time.Time
	worked bool

	mu            sync.Mutex // Guards what the peer's Post uses.
	receives      fifo.Queue[verbs.Receive]
	arrived       []verbs.Completion
	eventFD       int
	armed, closed bool
}

func (e *end) Device() verbs.Device       { return e.provider }
func (e *end) LocalAddr() netip.AddrPort  { return e.provider.addr }
func (e *end) RemoteAddr() netip.AddrPort { return e.provider.addr }
func (e *end) Peer() verbs.Offer          { return e.peer.offer }
func (e *end) Clock() verbs.Clock         { return verbs.NoClock }

func (e *end) NewQueuePair(verbs.Domain, verbs.QueueConfig) (_ verbs.QueuePair, err error) {
	e.eventFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return e, err
}

func (e *end) Establish(_ context.Context, offer verbs.Offer) error {
	e.offer = offer
	if e.work == &e.provider.target {
		close(e.established)
	} else {
		e.provider.requests <- e.peer
	}
	<-e.established
	return nil
}

func (e *end) NewWindow() (verbs.Window, error) { return resource(e.provider.keys.Add(1) << 8), nil }

func (e *end) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	e.chains = append(e.chains, requests)
	return verbs.Chain(len(e.chains) - 1), nil
}

func (e *end) Post(receives []verbs.Receive, chains []verbs.Chain) error {
	began := time.Now()
	e.mu.Lock()
	for _, receive := range receives {
		e.receives.Push(receive)
	}
	e.mu.Unlock()
	e.peer.mu.Lock()
	for _, chain := range chains {
		for _, request := range e.chains[chain] {
			e.run(request)
		}
	}
	if len(e.peer.arrived) > 0 {
		e.peer.signal()
	}
	e.peer.mu.Unlock()
	e.since, e.worked = e.since.Add(time.Since(began)), true
	return nil
}

func (e *end) run(request verbs.Request) {
	switch r := request.(type) {
	case *verbs.Send:
		receive := e.peer.receives.Pop()
		n := copy(receive.To.Bytes, r.Head.Bytes)
		move(receive.To.Bytes[n:], r.Tail.Bytes)
		e.peer.arrived = append(e.peer.arrived, verbs.Completion{ID: receive.ID, Length: uint32(n + len(r.Tail.Bytes)), Invalidated: r.Invalidate})
	case *verbs.Write:
		move(at(r.To, len(r.From.Bytes)), r.From.Bytes)
	case *verbs.Read:
		move(r.To.Bytes, at(r.From, len(r.To.Bytes)))
	}
	if work := request.Common(); work.Signal {
		e.own = append(e.own, verbs.Completion{ID: work.ID})
	}
}

func move(to, from []byte) {
	if len(from) < payload {
		copy(to, from)
	}
}

// at returns the mapped memory at an address.
func at(remote verbs.Remote, size int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&remote.Address)), size)
}

func (e *end) Poll() (_ []verbs.Completion, err error) {
	if e.worked && !e.since.IsZero() {
		e.work.Add(int64(time.Since(e.since)))
	}
	e.mu.Lock()
	e.taken = append(append(e.taken[:0], e.own...), e.arrived...)
	e.own, e.arrived = e.own[:0], e.arrived[:0]
	if e.closed && len(e.taken) == 0 {
		err = verbs.ErrDisconnected
	}
	e.mu.Unlock()
	e.since, e.worked = time.Now(), len(e.taken) > 0
	return e.taken, err
}

func (e *end) Arm() (verbs.Wakeup, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var count [8]byte
	_, _ = unix.Read(e.eventFD, count[:]) // This fails if it has not been signalled.
	e.armed = true
	return verbs.Wakeup{FD: e.eventFD}, nil
}

func (e *end) signal() {
	if e.armed {
		e.armed = false
		_, _ = unix.Write(e.eventFD, binary.NativeEndian.AppendUint64(make([]byte, 0, 8), 1)) // It cannot be full.
	}
}

func (e *end) Close() (err error) {
	for _, side := range []*end{e, e.peer} {
		side.mu.Lock()
		side.closed = true
		side.signal()
		if side == e && e.eventFD != 0 {
			err, e.eventFD = unix.Close(e.eventFD), 0
		}
		side.mu.Unlock()
	}
	return err
}
