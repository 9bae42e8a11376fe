package target

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs/ibv"
)

// ProbePortals returns a *[ConfigError] for each portal that could not listen on this machine now. It
// listens nowhere, and keeps no other program from doing so. A port that one of the running portals
// has counts as free, since a reload would take it over.
func (c Config) ProbePortals(ctx context.Context, running []PortalStatus) (faults []error) {
	held := map[uint16]bool{}
	for _, p := range running {
		held[p.Local.Port()] = true
	}
	wildcards := map[netip.AddrPort]bool{}
	portals := make([]*portal, len(c.Portals))
	for i, config := range c.Portals {
		p := &portal{Portal: config}
		portals[i], p.fault = p, p.resolve(ctx)
		if p.addr.Addr().IsUnspecified() && p.addr.Port() != 0 && p.wantsTCP() {
			wildcards[p.addr] = true
		}
	}
	for i, p := range portals {
		if p.fault == nil {
			p.fault = p.probe(held, wildcards)
		}
		if p.fault != nil {
			faults = append(faults, inField(p.fault, "Portals", i))
		}
	}
	return faults
}

func (p *portal) probe(held map[uint16]bool, wildcards map[netip.AddrPort]bool) error {
	wildcard := netip.AddrPortFrom(netip.IPv6Unspecified(), p.addr.Port())
	if p.addr.Addr().Is4() {
		wildcard = netip.AddrPortFrom(netip.IPv4Unspecified(), p.addr.Port())
	}
	if p.wantsTCP() && p.addr != wildcard && wildcards[wildcard] {
		return fmt.Errorf("%v and %v cannot both listen; remove one", p.addr, wildcard)
	}
	err := tryBind(p.addr)
	portIsOurs := held[p.addr.Port()] || !p.wantsTCP()
	if err != nil && (!errors.Is(err, unix.EADDRINUSE) || !portIsOurs) {
		return fmt.Errorf("cannot listen on %v: %w; %s", p.addr, err, listenRemedy(err))
	}
	if slices.Contains(p.Transports, ISER) && p.Provider == nil && !p.addr.Addr().IsLoopback() {
		if _, err := ibv.New(ibv.Options{}); err != nil {
			return fmt.Errorf("cannot serve iser on %v: %w", p.addr, err)
		}
	}
	return nil
}

// tryBind binds a socket and closes it again. With SO_REUSEADDR on both sides, a socket that does not
// listen is in no server's way.
func tryBind(addr netip.AddrPort) error {
	family := unix.AF_INET
	var name unix.Sockaddr
	if addr.Addr().Is4() {
		name = &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	} else {
		ipv6 := &unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16()}
		if link, err := net.InterfaceByName(addr.Addr().Zone()); err == nil {
			ipv6.ZoneId = uint32(link.Index)
		}
		family, name = unix.AF_INET6, ipv6
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) && addr.Addr() == netip.IPv6Unspecified() { // The server then takes IPv4 alone.
		return tryBind(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()))
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return err
	}
	return unix.Bind(fd, name)
}
