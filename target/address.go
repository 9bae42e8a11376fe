package target

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
)

// splitAddress reads host:port, or a host alone.
func splitAddress(address string, defaultPort uint16) (host string, port uint16, err error) {
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		host, digits = strings.TrimSuffix(strings.TrimPrefix(address, "["), "]"), strconv.Itoa(int(defaultPort))
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	_, notIP := netip.ParseAddr(host)
	if err != nil || notIP != nil && host != "" && (strings.ContainsAny(host, ":/,[]=") || iscsi.CheckName(host) != nil) {
		return "", 0, fmt.Errorf("%q is not an address; use HOST:PORT, as in 192.0.2.1:3260 or [2001:db8::1]:3260", address)
	}
	return host, uint16(number), nil
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

func joinAddress(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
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

// covers reports whether a wildcard portal listens on a local address.
func (p *portal) covers(local netip.Addr) bool {
	return local.Is4() == p.addr.Addr().Is4() || local.Is4() && p.tcp != nil && !p.tcp.ipv6Only
}

func isLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(interfaceAddresses(), addr.WithZone(""))
}
