package initiator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/iser"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

const (
	// builtinConnectTimeout applies to iser+tcp://. It is short because a target that speaks only iSCSI never
	// answers an iWARP MPA request. On an RDMA device the whole login timeout applies, since tgt pins a
	// gibibyte before its first answer.
	builtinConnectTimeout = 5 * time.Second
	diagnosisTimeout      = time.Second
)

// dialer connects and logs in, as often as it is asked to.
type dialer struct {
	options *Options
	url     URL      // Without a target for discovery.
	keyring *keyring // Nil if the URL's credentials never change.
	isid    [6]byte
	depth   int
	buffers []byte // Nil if the session will move no data.
	// heard, if set, is called when the target has answered at all.
	heard func()
	// diagnose allows one more connection, on plain TCP, to find out why an iSER connection was refused.
	diagnose bool
}

// connect returns a session that has yet to log in.
func (d *dialer) connect(ctx context.Context, at URL) (*session, error) {
	s := newSession(d.options)
	var err error
	if at.Transport == TCP {
		s.mover, err = d.connectTCP(ctx, at)
	} else {
		err = d.connectRDMA(ctx, at, s)
	}
	if errors.Is(err, syscall.ECONNREFUSED) && at.Transport != ISER {
		return nil, fmt.Errorf("%w at %s; check the port, and that the target is running", ErrRefused, at.Address())
	} else if err != nil {
		return nil, err
	}
	s.mover.Attach(s)
	s.capacity = s.mover.Capacity()
	return s, nil
}

func (d *dialer) connectTCP(ctx context.Context, at URL) (iscsi.InitiatorMover, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", at.Address())
	if err != nil {
		return nil, fmt.Errorf("%w; check the address and the network", err)
	}
	polled, err := socket.Adopt(conn.(*net.TCPConn))
	if err != nil {
		return nil, err
	}
	return iscsi.NewTCPInitiator(polled, d.depth), nil
}

func (d *dialer) connectRDMA(ctx context.Context, at URL, s *session) error {
	provider, err := d.provider()
	if err != nil {
		return err
	}
	addresses, err := addressesOf(ctx, at.Host)
	if err != nil {
		return err
	}
	var first error
	for _, address := range addresses {
		err := d.establish(ctx, provider, netip.AddrPortFrom(address.Unmap(), at.Port), s)
		if err == nil {
			return nil
		} else if first == nil {
			first = err
		}
	}
	switch {
	case !errors.Is(first, verbs.ErrRefused):
		return first
	case d.diagnose && takesTCP(ctx, at):
		return &explained{ErrTCPOnly.Error() + "; enable iSER on the target, or use iscsi://", []error{ErrTCPOnly, first}}
	}
	return &explained{first.Error(), []error{ErrRefused, first}}
}

func addressesOf(ctx context.Context, host string) ([]netip.Addr, error) {
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address}, nil // A look-up would lose its zone.
	}
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("%w; check the host name", err)
	}
	return addresses, nil
}

func (d *dialer) provider() (verbs.Provider, error) {
	switch {
	case d.options.Provider != nil:
		return d.options.Provider, nil
	case d.url.Transport == ISERTCP:
		return iwarp.New(iwarp.Options{}), nil
	}
	return ibv.New(ibv.Options{Polling: d.options.Polling})
}

func (d *dialer) establish(ctx context.Context, provider verbs.Provider, address netip.AddrPort, s *session) error {
	if d.url.Transport == ISERTCP {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, builtinConnectTimeout)
		defer cancel()
	}
	endpoint, err := provider.Resolve(ctx, address)
	if err == nil {
		s.device, s.polling = endpoint.Device().Name(), ibv.Describe(endpoint.Device()).Polling
		s.mover, s.terms, err = iser.Dial(ctx, endpoint, iser.DialOptions{
			Commands: d.depth, Strategy: d.options.Registration, Buffers: d.buffers, Timestamps: d.options.Timestamps,
		})
	}
	if err != nil && ctx.Err() != nil && !errors.Is(err, verbs.ErrRefused) {
		return &explained{fmt.Sprintf("no answer to the RDMA connection request to %v; check the address and the fabric", address),
			[]error{ErrTimeout, verbs.ErrRefused, err}}
	}
	return err
}

// takesTCP reports whether the portal accepts a TCP connection. It has a timeout of its own, since the failed
// attempt may have used up the login's.
func takesTCP(ctx context.Context, at URL) bool {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		ctx = context.WithoutCancel(ctx)
	}
	conn, err := (&net.Dialer{Timeout: diagnosisTimeout}).DialContext(ctx, "tcp", at.Address())
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
