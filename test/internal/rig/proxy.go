package rig

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

// Direction is one of the two ways through a [Proxy].
type Direction int

// The directions.
const (
	ToTarget Direction = iota
	ToInitiator
)

// Proxy forwards TCP connections, and has the faults of a network on request.
type Proxy struct {
	// Address is where to connect instead of the target.
	Address string

	mu         sync.Mutex
	changed    sync.Cond
	links      []*link
	accepted   int
	blackHoled bool
	faults     [2]*fault
	arrived    [2]int
}

type link struct {
	ends      [2]net.Conn // By the direction that leads there.
	ended     [2]bool
	held, cut bool
}

// fault is injected into one direction after a given number of further bytes.
type fault struct {
	after int
	flip  bool
}

// NewProxy starts a proxy in front of a host:port. It listens on 127.0.0.1, unless the target is on
// the guest's device: soft iWARP can then connect through it.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	host := "127.0.0.1"
	if to, err := netip.ParseAddrPort(target); err == nil && guest.Here() && !to.Addr().IsLoopback() {
		host = to.Addr().String()
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	Check(t, err)
	p := &Proxy{Address: listener.Addr().String()}
	p.changed.L = &p.mu
	var accepting, forwarding sync.WaitGroup
	accepting.Go(func() {
		for {
			initiator, err := listener.Accept()
			if err != nil {
				return
			}
			upstream, err := net.Dial("tcp", target)
			if err != nil {
				initiator.Close()
				continue
			}
			l := &link{ends: [2]net.Conn{ToTarget: upstream, ToInitiator: initiator}}
			p.change(func() { l.held, p.links, p.accepted = p.blackHoled, append(p.links, l), p.accepted+1 })
			for _, d := range []Direction{ToTarget, ToInitiator} {
				chunks := make(chan []byte, 4096)
				forwarding.Go(func() { p.take(l, d, chunks) })
				forwarding.Go(func() { p.deliver(l, d, chunks) })
			}
		}
	})
	t.Cleanup(func() {
		listener.Close()
		accepting.Wait()
		p.Cut()
		forwarding.Wait()
	})
	return p
}

// Hold stops forwarding on the present connections, without telling either end. It keeps what they send, even if
// they then close. New connections work.
func (p *Proxy) Hold() { p.each(func(l *link) { l.held = true }) }

// BlackHole is Hold for new connections too.
func (p *Proxy) BlackHole() {
	p.change(func() { p.blackHoled = true })
	p.Hold()
}

// Readmit ends BlackHole for new connections only.
func (p *Proxy) Readmit() { p.change(func() { p.blackHoled = false }) }

// Release ends Hold and BlackHole, and delivers what was kept.
func (p *Proxy) Release() {
	p.change(func() { p.blackHoled = false })
	p.each(func(l *link) { l.held = false })
}

// Cut closes the present connections, and drops what was kept.
func (p *Proxy) Cut() { p.each((*link).close) }

// CutAfter closes the connection that would carry more than n further bytes in a direction.
func (p *Proxy) CutAfter(d Direction, n int) { p.change(func() { p.faults[d] = &fault{after: n} }) }

// FlipAfter corrupts the one byte that follows n further bytes in a direction.
func (p *Proxy) FlipAfter(d Direction, n int) {
	p.change(func() { p.faults[d] = &fault{after: n, flip: true} })
}

// Connections returns how many connections there have been.
func (p *Proxy) Connections() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Bytes returns how many bytes have entered the proxy in a direction, delivered or not.
func (p *Proxy) Bytes(d Direction) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.arrived[d]
}

func (p *Proxy) change(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
	p.changed.Broadcast()
}

func (p *Proxy) each(f func(*link)) {
	p.change(func() {
		for _, l := range p.links {
			f(l)
		}
	})
}

func (l *link) close() {
	l.cut = true
	l.ends[ToTarget].Close()
	l.ends[ToInitiator].Close()
}

func (p *Proxy) take(l *link, d Direction, chunks chan<- []byte) {
	defer close(chunks)
	buffer := make([]byte, 64<<10)
	for {
		n, err := l.ends[1-d].Read(buffer)
		if err != nil {
			return
		}
		p.change(func() { p.arrived[d] += n })
		chunks <- append([]byte(nil), buffer[:n]...)
	}
}

func (p *Proxy) deliver(l *link, d Direction, chunks <-chan []byte) {
	for chunk := range chunks {
		passing := p.pass(l, d, chunk)
		_, _ = l.ends[d].Write(passing) // A closed end also ends the other direction, which tells the sender.
		if len(passing) < len(chunk) {
			p.change(l.close)
		}
	}
	p.pass(l, d, nil)
	_ = l.ends[d].(*net.TCPConn).CloseWrite()
	p.change(func() {
		l.ended[d] = true
		if l.ended[1-d] {
			l.close()
			p.links = slices.DeleteFunc(p.links, func(other *link) bool { return other == l })
		}
	})
}

// pass waits while the link is held, and returns the chunk with any faults applied.
func (p *Proxy) pass(l *link, d Direction, chunk []byte) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l.held && !l.cut {
		p.changed.Wait()
	}
	switch f := p.faults[d]; {
	case f == nil || l.cut:
	case f.after >= len(chunk):
		f.after -= len(chunk)
	case f.flip:
		chunk[f.after] ^= 0x10
		p.faults[d] = nil
	default:
		chunk, p.faults[d] = chunk[:f.after], nil
	}
	return chunk
}
