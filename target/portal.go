package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

var errLoopbackRDMA = errors.New("the kernel takes a loopback address as every RDMA device; use the device's own address, or iser+tcp")

// portal is a Portal, and what listens for it.
type portal struct {
	Portal
	addr       netip.AddrPort // Not valid until its host name has been resolved.
	transports []Transport    // The transports that it serves now.
	tcp, rdma  *listener      // Either may be nil.
	builtin    *iwarp.Provider
	// fault is why a transport that it must serve does not work. That needs Config.AllowDegraded.
	fault error
	// predecessor is the portal that had its Address before a reload, while that reload is prepared.
	predecessor *portal
}

// portalSet is the portals of a catalog.
type portalSet struct {
	configured []*portal
	portals    []*portal // Those that serve any transport.
	byAddr     map[netip.AddrPort]*portal
}

func newPortalSet(configured []*portal) portalSet {
	set := portalSet{configured: configured, byAddr: map[netip.AddrPort]*portal{}}
	for _, p := range configured {
		p.predecessor = nil // Otherwise each catalog would keep all earlier portals in memory.
		if len(p.transports) > 0 {
			set.portals, set.byAddr[p.addr] = append(set.portals, p), cmp.Or(set.byAddr[p.addr], p)
		}
	}
	return set
}

func (p Portal) wants(t Transport) bool {
	return len(p.Transports) == 0 || slices.Contains(p.Transports, t)
}

func (p Portal) wantsTCP() bool { return p.wants(TCP) || p.wants(ISERTCP) }

func (p *portal) offers(t Transport) bool { return slices.Contains(p.transports, t) }

func (p Portal) wantedTransports() []Transport {
	return slices.DeleteFunc([]Transport{TCP, ISER, ISERTCP}, func(t Transport) bool { return !p.wants(t) })
}

// mayDegrade reports whether the server may go on without this portal if it has a fault.
func (p *portal) mayDegrade(next, old *catalog) bool {
	return next.config.AllowDegraded && (old.isInitial() || p.predecessor != nil && p.predecessor.fault != nil)
}

// planPortals returns the portals of next, with the listeners of old where the address is the same.
// It opens none.
func planPortals(next, old *catalog) (portals []*portal, err error) {
	configs := next.config.Portals
	if len(configs) == 0 {
		configs = []Portal{{Address: "127.0.0.1"}}
	}
	spare := map[string][]*portal{} // An address with port 0 may be there more than once.
	for _, was := range old.configured {
		spare[was.Address] = append(spare[was.Address], was)
	}
	for i, config := range configs {
		p := &portal{Portal: config, builtin: iwarp.New(config.Builtin)}
		if earlier := spare[config.Address]; len(earlier) > 0 {
			p.inherit(earlier[0])
			spare[config.Address] = earlier[1:]
		} else if p.fault = p.resolve(context.Background()); p.fault != nil && !p.mayDegrade(next, old) {
			return nil, inField(p.fault, "Portals", i, "Address")
		}
		portals = append(portals, p)
	}
	return portals, nil
}

// inherit takes over the address of a portal, and those of its listeners that are still wanted.
func (p *portal) inherit(was *portal) {
	p.predecessor, p.addr = was, was.addr
	if !p.addr.IsValid() {
		p.fault = was.fault
	}
	if p.wantsTCP() {
		p.tcp = was.tcp
	}
	if p.wants(ISER) && same(was.Provider, p.Provider) {
		p.rdma = was.rdma
	}
}

// openPortals gives next its portals. If it fails, old listens as before.
func (s *Server) openPortals(next, old *catalog) error {
	portals, err := planPortals(next, old)
	if err != nil {
		return err
	}
	defer s.registerBuffers() // Last, so that it knows of every device.
	// Close the old listeners first where a new one needs the port.
	ports, kept := map[uint16]bool{}, map[*listener]bool{}
	for _, p := range portals {
		ports[p.addr.Port()], kept[p.tcp], kept[p.rdma] = true, true, true
	}
	for _, l := range old.listeners() {
		if !kept[l] && ports[l.addr.Port()] {
			l.close()
		}
	}
	err = s.listenOnAll(portals, func(p *portal) bool { return p.mayDegrade(next, old) })
	next.portalSet = newPortalSet(portals)
	if err == nil && len(next.portals) == 0 {
		err = inField(portals[0].fault, "Portals", 0)
	}
	if err != nil {
		closeListeners(next, old)
		if failure := s.reopen(old); failure != nil {
			return errors.Join(err, failure)
		}
	}
	return err
}

// listenOnAll stops at the first fault of a portal that must not have one.
func (s *Server) listenOnAll(portals []*portal, mayDegrade func(*portal) bool) error {
	ipv4 := ipv4Ports(portals)
	for i, p := range portals {
		if p.addr.IsValid() {
			s.listen(p, ipv4)
		}
		if p.fault != nil && !mayDegrade(p) {
			return inField(p.fault, "Portals", i)
		}
	}
	return nil
}

func ipv4Ports(portals []*portal) map[uint16]bool {
	ports := map[uint16]bool{}
	for _, p := range portals {
		if p.addr.Addr().Is4() {
			ports[p.addr.Port()] = true
		}
	}
	return ports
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

// resolve prefers an IPv4 address of a host name.
func (p *portal) resolve(ctx context.Context) error {
	host, port, _ := splitAddress(p.Address, iscsi.DefaultPort)
	ip, err := netip.ParseAddr(cmp.Or(host, "::"))
	if err != nil {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return fmt.Errorf("cannot listen on %q: %w; use an address of this machine", p.Address, err)
		}
		ip = found[max(0, slices.IndexFunc(found, func(a netip.Addr) bool { return a.Unmap().Is4() }))]
	}
	p.addr = netip.AddrPortFrom(ip.Unmap(), port)
	return nil
}

// listen opens the listeners that a portal lacks, and records what works and what does not.
func (s *Server) listen(p *portal, ipv4Ports map[uint16]bool) {
	p.fault = s.openListeners(p, ipv4Ports)
	p.transports = slices.DeleteFunc(p.wantedTransports(), func(t Transport) bool {
		return t == ISER && p.rdma == nil || t != ISER && p.tcp == nil
	})
}

func (s *Server) openListeners(p *portal, ipv4Ports map[uint16]bool) error {
	if p.wantsTCP() && p.tcp == nil {
		// The IPv6 wildcard takes IPv4 too, unless that has its own portal.
		l := &listener{addr: p.addr, ipv6Only: ipv4Ports[p.addr.Port()]}
		if err := s.open(l); err != nil {
			return err
		}
		p.tcp, p.addr = l, l.addr
	}
	if p.wants(ISER) && p.rdma == nil {
		if err := s.listenRDMA(p); err != nil && !s.continuesWithoutRDMA(p, err) {
			return err
		}
	}
	return nil
}

func (s *Server) listenRDMA(p *portal) (err error) {
	l := &listener{addr: p.addr, provider: p.Provider}
	var note string
	if l.provider == nil {
		if p.addr.Addr().IsLoopback() {
			return errLoopbackRDMA
		}
		if s.devices == nil {
			if s.devices, err = ibv.New(ibv.Options{Polling: s.polling}); err != nil {
				return err
			}
		}
		if note, err = s.acceptor.CheckLockedMemory(); err != nil {
			return err
		}
		l.provider = s.devices
	}
	if err := s.open(l); err != nil {
		return err
	}
	if note != "" {
		s.log.Warn(note)
	}
	p.rdma, p.addr = l, l.addr
	return nil
}

// continuesWithoutRDMA reports whether a portal goes on with TCP alone, and if so logs why.
func (s *Server) continuesWithoutRDMA(p *portal, cause error) bool {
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

func (c *catalog) findPortal(match func(*portal) bool) *portal {
	if i := slices.IndexFunc(c.portals, match); i >= 0 {
		return c.portals[i]
	}
	return nil
}

func (c *catalog) portalAt(addr netip.AddrPort) *portal { return c.byAddr[addr] }

// isInitial reports whether this is the empty catalog that Start replaces.
func (c *catalog) isInitial() bool { return c.configured == nil }

// serving returns the portal that offers a transport at a local address, or nil.
func (c *catalog) serving(transport Transport, local netip.AddrPort) *portal {
	return c.findPortal(func(p *portal) bool {
		host := p.addr.Addr().WithZone("")
		return p.offers(transport) && p.addr.Port() == local.Port() &&
			(host == local.Addr().WithZone("") || host.IsUnspecified() && (host.Is6() || local.Addr().Is4()))
	})
}

func (c *catalog) listeners() (all []*listener) {
	for _, p := range c.configured {
		all = append(all, p.tcp, p.rdma)
	}
	return slices.DeleteFunc(all, func(l *listener) bool { return l == nil })
}

// closeListeners closes the listeners of one catalog that another lacks.
func closeListeners(of, except *catalog) {
	kept := map[*listener]bool{}
	for _, l := range except.listeners() {
		kept[l] = true
	}
	for _, l := range of.listeners() {
		if !kept[l] {
			l.close()
		}
	}
}
