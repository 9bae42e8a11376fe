package target

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

// acceptPause is the wait after a failed accept, and between checks while maxLogins connections are logging in.
const acceptPause = 100 * time.Millisecond

// listener is a TCP or an RDMA listener. The server's changing lock guards its last two fields.
type listener struct {
	addr     netip.AddrPort
	provider verbs.Provider // Nil for TCP.
	ipv6Only bool

	source    source // Nil while closed.
	accepting bool
}

// source accepts connections, before their transport's handshake.
type source interface {
	accept() (incoming, error)
	io.Closer
}

// incoming is a new connection. Its handshake gives c a datamover, or closes the connection and fails.
type incoming interface {
	handshake(ctx context.Context, c *connection) error
	RemoteAddr() netip.AddrPort
	io.Closer
}

func (s *Server) open(l *listener) error {
	var bound netip.AddrPort
	if l.provider != nil {
		rdma, err := s.openRDMASource(l.provider, l.addr)
		if err != nil {
			return err
		}
		l.source, bound = rdma, rdma.addr
	} else {
		network := "tcp"
		if l.addr.Addr().Is4() {
			network = "tcp4"
		} else if l.ipv6Only {
			network = "tcp6"
		}
		tcp, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(l.addr))
		if err != nil {
			return fmt.Errorf("%w; %s", err, listenRemedy(err))
		}
		l.source, bound = tcpSource{tcp}, socket.AddrPort(tcp.Addr())
	}
	if l.addr.Port() == 0 {
		l.addr = netip.AddrPortFrom(l.addr.Addr(), bound.Port())
	}
	return nil
}

func listenRemedy(err error) string {
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return "stop the program that has the port (ss -ltnp shows it), or choose another"
	case errors.Is(err, unix.EACCES):
		return "choose a port from 1024 up"
	}
	return "use an address of this machine (ip address lists them)"
}

func (l *listener) close() {
	if l.source != nil {
		_ = l.source.Close() // Nothing is lost with a listener.
		l.source, l.accepting = nil, false
	}
}

func (s *Server) startAccepting(l *listener) {
	if l.accepting || l.source == nil {
		return
	}
	l.accepting = true
	from := l.source
	s.running.Go(func() {
		for {
			switch a, err := from.accept(); {
			case errors.Is(err, net.ErrClosed):
				return
			case errors.Is(err, errDeviceGone):
				s.log.Error("not serving iser", zap.Stringer("portal", l.addr), zap.Error(err))
			case err != nil:
				s.peerLog.Error("cannot accept connections", zap.Stringer("portal", l.addr), zap.Error(err))
				time.Sleep(acceptPause)
			case s.awaitLoginPlace():
				s.running.Add(1)
				go s.serve(a)
			default:
				_ = a.Close()
			}
		}
	})
}

type tcpSource struct{ *net.TCPListener }

func (t tcpSource) accept() (incoming, error) {
	conn, err := t.AcceptTCP()
	return tcpIncoming{conn}, err
}

type tcpIncoming struct{ *net.TCPConn }

func (a tcpIncoming) RemoteAddr() netip.AddrPort { return socket.AddrPort(a.TCPConn.RemoteAddr()) }

func (a tcpIncoming) handshake(ctx context.Context, c *connection) (err error) {
	c.local = socket.AddrPort(a.LocalAddr())
	if c.transport, err = a.detectTransport(ctx); err != nil {
		_ = a.Close()
		return err
	}
	p := c.server.catalog.Load().serving(c.transport, c.local)
	if p == nil {
		_ = a.Close()
		return fmt.Errorf("this portal does not serve %s", c.transport)
	}
	if c.transport == ISERTCP {
		endpoint, err := p.builtin.Adopt(ctx, a.TCPConn)
		if err == nil {
			c.mover, c.terms, err = c.server.acceptor.Accept(ctx, endpoint)
		}
		return err
	}
	conn, err := socket.Adopt(a.TCPConn)
	if err == nil {
		c.mover = iscsi.NewTCPTarget(conn, commandWindow, c.server.buffers)
	}
	return err
}

// detectTransport tells the transports apart by the first byte, which it leaves unread. iWARP opens with
// "MPA ID Req Frame", and no iSCSI opcode looks like that.
func (a tcpIncoming) detectTransport(ctx context.Context) (Transport, error) {
	raw, err := a.SyscallConn()
	if err != nil {
		return "", err
	}
	defer context.AfterFunc(ctx, func() { _ = a.SetReadDeadline(time.Now()) })()
	var first [1]byte
	var n int
	err = raw.Read(func(fd uintptr) bool {
		// The kernel would take a quarter of an hour to give up on a peer that takes no data.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(peerTimeout.Milliseconds()))
		var failure error
		n, _, failure = unix.Recvfrom(int(fd), first[:], unix.MSG_PEEK)
		return !errors.Is(failure, unix.EAGAIN)
	})
	switch {
	case err != nil:
		return "", err
	case n < 1:
		return "", io.EOF
	case first[0] == 'M':
		return ISERTCP, nil
	}
	return TCP, nil
}
