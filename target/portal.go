package target

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

var errLoopbackRDMA = errors.New("the kernel takes a loopback address as every RDMA device; use the device's own address, or iser+tcp")

// portal is a Portal that listens.
type portal struct {
	Portal
	addr       netip.AddrPort
	transports []Transport // Those that work.
	tcp, rdma  *listener   // Either may be nil.
	builtin    *iwarp.Provider
}

func (p Portal) wants(t Transport) bool {
	return len(p.Transports) == 0 || slices.Contains(p.Transports, t)
}

func (p Portal) wantsTCP() bool { return p.wants(TCP) || p.wants(ISERTCP) }

func (p *portal) offers(t Transport) bool { return slices.Contains(p.transports, t) }

// openPortals gives next its portals, with the listeners of old where the address is the same. If it
// fails, old listens as before.
func (s *Server) openPortals(next, old *catalog) error {
	configs := next.config.Portals
	if len(configs) == 0 {
		configs = []Portal{{Address: "127.0.0.1"}}
	}
	spare := slices.Clone(old.portals)
	for i, config := range configs {
		p := &portal{Portal: config, builtin: iwarp.New(config.Builtin)}
		if j := slices.IndexFunc(spare, func(was *portal) bool { return was.Address == config.Address }); j >= 0 {
			p.addr, p.tcp = spare[j].addr, spare[j].tcp
			if same(spare[j].Provider, p.Provider) {
				p.rdma = spare[j].rdma
			}
			spare = slices.Delete(spare, j, j+1)
		} else if err := p.resolve(); err != nil {
			return at(err, "Portals", i, "Address")
		}
		if !p.wantsTCP() {
			p.tcp = nil
		}
		if !p.wants(ISER) {
			p.rdma = nil
		}
		next.portals = append(next.portals, p)
	}

	defer s.registerBuffers() // Last, so that it knows of every device.
	// A listener that is going may hold the port of one that is coming.
	for _, l := range old.listeners() {
		samePort := func(p *portal) bool { return p.addr.Port() == l.addr.Port() }
		if next.portalOf(l) == nil && slices.ContainsFunc(next.portals, samePort) {
			l.close()
		}
	}
	for i, p := range next.portals {
		if err := s.listen(p, next.portals); err != nil {
			closeListeners(next, old)
			return at(errors.Join(err, s.reopen(old)), "Portals", i)
		}
	}
	return nil
}

func (s *Server) reopen(c *catalog) (err error) {
	for _, l := range c.listeners() {
		if l.source == nil {
			err = errors.Join(err, s.open(l))
			s.startAccepting(l)
		}
	}
	return err
}

func (p *portal) resolve() error {
	host, port, _ := splitAddress(p.Address, iscsi.DefaultPort)
	addr, err := net.ResolveTCPAddr("tcp", joinAddress(host, port))
	if err != nil {
		return fmt.Errorf("cannot listen on %q: %w; use an address of this machine", p.Address, err)
	}
	ip := addr.AddrPort().Addr().Unmap()
	if !ip.IsValid() {
		ip = netip.IPv6Unspecified()
	}
	p.addr = netip.AddrPortFrom(ip, port)
	return nil
}

// listen opens the listeners that a portal lacks.
func (s *Server) listen(p *portal, all []*portal) error {
	if p.wantsTCP() && p.tcp == nil {
		// The IPv6 wildcard takes IPv4 too, unless that has its own portal.
		shared := slices.ContainsFunc(all, func(other *portal) bool { return other.addr.Port() == p.addr.Port() && other.addr.Addr().Is4() })
		l := &listener{addr: p.addr, ipv6Only: shared}
		if err := s.open(l); err != nil {
			return err
		}
		p.tcp, p.addr = l, l.addr
	}
	if p.wants(ISER) && p.rdma == nil {
		if err := s.listenRDMA(p); err != nil && !s.doesWithoutRDMA(p, err) {
			return err
		}
	}
	for _, t := range []Transport{TCP, ISER, ISERTCP} {
		if p.wants(t) && (t != ISER || p.rdma != nil) {
			p.transports = append(p.transports, t)
		}
	}
	return nil
}

func (s *Server) listenRDMA(p *portal) (err error) {
	l := &listener{addr: p.addr, provider: p.Provider}
	if l.provider == nil {
		if p.addr.Addr().IsLoopback() {
			return errLoopbackRDMA
		}
		if s.devices == nil {
			if s.devices, err = ibv.New(ibv.Options{Polling: s.polling}); err != nil {
				return err
			}
		}
		note, err := s.acceptor.CheckLockedMemory()
		if err != nil {
			return err
		}
		if l.provider = s.devices; note != "" {
			s.log.Warn(note)
		}
	}
	if err := s.open(l); err != nil {
		return err
	}
	p.rdma, p.addr = l, l.addr
	return nil
}

// doesWithoutRDMA reports whether a portal goes on with TCP alone, and if so logs why.
func (s *Server) doesWithoutRDMA(p *portal, cause error) bool {
	asked, loopback := len(p.Transports) > 0, errors.Is(cause, errLoopbackRDMA)
	switch {
	case p.tcp == nil:
		return false
	case errors.Is(cause, unix.EADDRINUSE):
		s.log.Warn("not serving iser: an iWARP device needs the port, and TCP keeps it; to give it to the device, serve only the transport iser there",
			zap.Stringer("portal", p.addr))
	case asked && !loopback:
		return false
	case asked || !loopback:
		s.log.Info("not serving iser", zap.Stringer("portal", p.addr), zap.NamedError("reason", cause))
	}
	return true
}

// advertised returns the address to give an initiator. host stands in for a wildcard.
func (p *portal) advertised(host netip.Addr) string {
	if p.Advertise != "" {
		name, port, _ := splitAddress(p.Advertise, p.addr.Port())
		return joinAddress(name, port)
	}
	if !p.addr.Addr().IsUnspecified() {
		host = p.addr.Addr()
	}
	return netip.AddrPortFrom(host, p.addr.Port()).String()
}

// typicalHost returns an address of this machine that a wildcard portal listens on.
func (p *portal) typicalHost() netip.Addr {
	for _, addr := range interfaceAddresses() {
		if addr.IsGlobalUnicast() && p.covers(addr) {
			return addr
		}
	}
	if ipv4 := netip.AddrFrom4([4]byte{127, 0, 0, 1}); p.covers(ipv4) {
		return ipv4
	}
	return netip.IPv6Loopback()
}

// interfaceAddresses returns this machine's addresses, or none if they cannot be listed.
func interfaceAddresses() (addrs []netip.Addr) {
	networks, _ := net.InterfaceAddrs()
	for _, network := range networks {
		if prefix, err := netip.ParsePrefix(network.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs
}

// covers reports whether a wildcard portal listens on a local address.
func (p *portal) covers(local netip.Addr) bool {
	return local.Is4() == p.addr.Addr().Is4() || local.Is4() && p.tcp != nil && !p.tcp.ipv6Only
}

func joinAddress(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

func (c *catalog) findPortal(match func(*portal) bool) *portal {
	if i := slices.IndexFunc(c.portals, match); i >= 0 {
		return c.portals[i]
	}
	return nil
}

func (c *catalog) portalAt(addr netip.AddrPort) *portal {
	return c.findPortal(func(p *portal) bool { return p.addr == addr })
}

func (c *catalog) portalOf(l *listener) *portal {
	return c.findPortal(func(p *portal) bool { return p.tcp == l || p.rdma == l })
}

// serving returns the portal that offers a transport at a local address, or nil.
func (c *catalog) serving(transport Transport, local netip.AddrPort) *portal {
	return c.findPortal(func(p *portal) bool {
		host := p.addr.Addr().WithZone("")
		return p.offers(transport) && p.addr.Port() == local.Port() &&
			(host == local.Addr().WithZone("") || host.IsUnspecified() && (host.Is6() || local.Addr().Is4()))
	})
}

func (c *catalog) listeners() (all []*listener) {
	for _, p := range c.portals {
		all = append(all, p.tcp, p.rdma)
	}
	return slices.DeleteFunc(all, func(l *listener) bool { return l == nil })
}

// closeListeners closes the listeners of one catalog that another lacks.
func closeListeners(of, except *catalog) {
	for _, l := range of.listeners() {
		if except.portalOf(l) == nil {
			l.close()
		}
	}
}
