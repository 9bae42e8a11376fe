package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goiser/goiser/verbs/ibv"
)

// route returns the target's addresses that the kernel can route to, and the source for the first.
func (d *doctor) route() (local netip.Addr, remotes []netip.AddrPort, err error) {
	ctx, cancel := context.WithTimeout(d.ctx, d.options.LoginTimeout)
	defer cancel()
	all, err := net.DefaultResolver.LookupHost(ctx, d.url.Host) // LookupNetIP would lose an address's zone.
	if err != nil {
		return local, nil, fmt.Errorf("%w; check the host's name, or use its address", err)
	}
	for _, text := range slices.Backward(all) {
		address, _ := netip.ParseAddr(text)
		remote := netip.AddrPortFrom(address.Unmap(), d.url.Port)
		// Connecting a datagram socket picks a route and sends nothing.
		if socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(remote)); err == nil {
			local, remotes = socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), slices.Insert(remotes, 0, remote)
			_ = socket.Close()
		}
	}
	if len(remotes) == 0 {
		return local, nil, fmt.Errorf("no route to %s; check `ip route`, and that the interface is up", d.url.Host)
	}
	return local, remotes, nil
}

func (d *doctor) checkIPRoute() (string, error) {
	local, remotes, err := d.route()
	if err != nil {
		return "", err
	}
	found := fmt.Sprintf("to %v from %v", remotes[0].Addr(), local)
	if link := interfaceWith(local); link != nil {
		found += fmt.Sprintf(" on %s, MTU %d", link.Name, link.MTU)
	}
	return found, nil
}

// checkRDMARoute finds the device that leads to the target or, without one, to our own address.
func (d *doctor) checkRDMARoute() (string, error) {
	d.port = d.ports[0]
	remote := netip.AddrPortFrom(d.port.address, 0)
	if d.text != "" {
		local, remotes, err := d.route()
		if err != nil {
			return "", err
		}
		remote = remotes[0]
		link := interfaceWith(local)
		i := slices.IndexFunc(d.ports, func(p rdmaPort) bool { return link != nil && p.link.Index == link.Index })
		if i < 0 {
			return "", fmt.Errorf("traffic to %v leaves from %v, which is on no active RDMA port; use the target's address on the network of %s",
				remote.Addr(), local, d.port.link.Name)
		}
		d.port = d.ports[i]
	}
	ctx, cancel := context.WithTimeout(d.ctx, d.options.LoginTimeout)
	defer cancel()
	endpoint, err := d.provider.Resolve(ctx, remote)
	if err != nil {
		return "", err
	}
	d.endpoint = endpoint
	about := ibv.Describe(endpoint.Device())
	return fmt.Sprintf("to %v through %s, with the driver %s and %s polling", remote.Addr(), endpoint.Device().Name(), cmp.Or(about.Driver, "unknown"), about.Polling), nil
}
