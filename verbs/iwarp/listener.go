package iwarp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

// requestTimeout is how long a client has to send its MPA request.
const requestTimeout = 15 * time.Second

// listener reads each client's request on a goroutine of its own, so a silent one delays nobody.
type listener struct {
	tcp      *net.TCPListener
	requests chan verbs.Endpoint
	failures chan error
	closed   <-chan struct{}
	cancel   context.CancelFunc
	running  sync.WaitGroup
}

// Listen implements [verbs.Provider].
func (p *Provider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	if !addr.IsValid() {
		return nil, fmt.Errorf("listen on %v: give an IP address and a port", addr)
	}
	network := "tcp"
	if addr.Addr().Is4() {
		network = "tcp4" // Otherwise 0.0.0.0 would accept IPv6 too.
	}
	tcp, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return nil, fmt.Errorf("listen for iWARP: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	l := &listener{tcp: tcp, requests: make(chan verbs.Endpoint), failures: make(chan error), closed: ctx.Done(), cancel: cancel}
	l.running.Go(func() { l.serve(ctx, p) })
	return l, nil
}

func (l *listener) serve(ctx context.Context, p *Provider) {
	for {
		conn, err := l.tcp.AcceptTCP()
		if err == nil {
			l.running.Go(func() { l.greet(ctx, p, conn) })
			continue
		}
		select {
		case l.failures <- err:
		case <-l.closed:
			return
		}
	}
}

func (l *listener) greet(ctx context.Context, p *Provider, conn *net.TCPConn) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := p.Adopt(ctx, conn)
	if err != nil {
		return // One client's mistake is no failure of the listener.
	}
	select {
	case l.requests <- request:
	case <-l.closed:
		_ = request.Close()
	}
}

func (l *listener) Accept() (verbs.Endpoint, error) {
	select {
	case request := <-l.requests:
		return request, nil
	case err := <-l.failures:
		return nil, fmt.Errorf("accept an iWARP connection: %w", err)
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Addr() netip.AddrPort { return socket.AddrPort(l.tcp.Addr()) }

func (l *listener) Close() error {
	l.cancel()
	err := l.tcp.Close()
	l.running.Wait()
	return err
}
