package doctor

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path"
	"slices"
	"strings"
)

// host is this machine's RDMA set-up, as the kernel shows it. Each check builds on the one before.
type host struct {
	root  fs.FS
	ports []rdmaPort
}

type rdmaPort struct {
	device, number string
	state          string
	link           *net.Interface
	address        netip.Addr
}

func (p rdmaPort) String() string { return p.device + "/" + p.number }

func (p rdmaPort) dir() string { return path.Join("sys/class/infiniband", p.device, "ports", p.number) }

func (h *host) read(elements ...string) string {
	text, _ := fs.ReadFile(h.root, path.Join(elements...))
	return strings.TrimSpace(string(text))
}

func (h *host) checkModules() (string, error) {
	for _, need := range [][2]string{{"ib_uverbs", "sys/class/infiniband_verbs"}, {"rdma_ucm", "sys/class/misc/rdma_cm"}} {
		if _, err := fs.Stat(h.root, need[1]); err != nil {
			return "", fmt.Errorf("%s is not loaded; run `modprobe rdma_ucm`, or use iser+tcp://, which needs no module", need[0])
		}
	}
	if _, err := fs.Stat(h.root, "dev/infiniband/rdma_cm"); err != nil {
		return "", errors.New("/dev/infiniband/rdma_cm is missing; in a container, pass /dev/infiniband in")
	}
	return "ib_uverbs and rdma_ucm are loaded", nil
}

func (h *host) checkDevices() (string, error) {
	dirs, _ := fs.Glob(h.root, "sys/class/infiniband/*/ports/*")
	var names []string
	for _, dir := range dirs {
		p := rdmaPort{device: path.Base(path.Dir(path.Dir(dir))), number: path.Base(dir)}
		_, p.state, _ = strings.Cut(h.read(dir, "state"), ": ")
		h.ports, names = append(h.ports, p), append(names, p.device)
	}
	if len(names) == 0 {
		return "", errors.New("no RDMA device; load the card's driver, or run `rdma link add rxe0 type rxe netdev IFACE`")
	}
	return strings.Join(slices.Compact(names), ", "), nil
}

func (h *host) checkPorts() (string, error) {
	var states []string
	remedy := "check the cable, and run `ip link set IFACE up`"
	for _, p := range h.ports {
		states = append(states, fmt.Sprintf("%v is %s", p, p.state))
		if p.state == "INIT" {
			remedy = "start a subnet manager, such as opensm, on the fabric"
		}
	}
	found := strings.Join(states, ", ")
	h.ports = slices.DeleteFunc(h.ports, func(p rdmaPort) bool { return p.state != "ACTIVE" })
	if len(h.ports) == 0 {
		return "", fmt.Errorf("%s; %s", found, remedy)
	}
	return found, nil
}

// checkGIDs keeps the ports that the connection manager can use: those with a GID that belongs to
// a network interface with an IP address.
func (h *host) checkGIDs() (string, error) {
	links, err := net.Interfaces()
	if err != nil {
		return "", err
	}
	var usable []rdmaPort
	var found []string
	for _, p := range h.ports {
		for _, link := range links {
			if address := addressOf(&link); address.IsValid() && h.serves(p, &link) {
				p.link, p.address = &link, address
				usable, found = append(usable, p), append(found, fmt.Sprintf("%v has %v on %s", p, address, link.Name))
			}
		}
	}
	if len(usable) == 0 {
		return "", fmt.Errorf("no GID of %v belongs to an interface with an IP address; run `ip address add ADDRESS/BITS dev IFACE`, on InfiniBand after `modprobe ib_ipoib`", h.ports[0])
	}
	h.ports = usable
	return strings.Join(found, ", "), nil
}

// serves reports whether one of the port's GIDs belongs to the network interface.
func (h *host) serves(p rdmaPort, link *net.Interface) bool {
	// An IPoIB hardware address ends in its port's GID.
	if gid, err := netip.ParseAddr(h.read(p.dir(), "gids/0")); err == nil && bytes.HasSuffix(link.HardwareAddr, gid.AsSlice()) {
		return true
	}
	entries, _ := fs.Glob(h.root, path.Join(p.dir(), "gid_attrs/ndevs/*"))
	return slices.ContainsFunc(entries, func(entry string) bool { return h.read(entry) == link.Name })
}

func addresses(link *net.Interface) []netip.Addr {
	var all []netip.Addr
	networks, _ := link.Addrs()
	for _, network := range networks {
		if prefix, err := netip.ParsePrefix(network.String()); err == nil {
			all = append(all, prefix.Addr())
		}
	}
	return all
}

func addressOf(link *net.Interface) netip.Addr {
	for _, address := range addresses(link) {
		if address.IsGlobalUnicast() {
			return address
		}
	}
	return netip.Addr{}
}

// interfaceWith returns the network interface that has an address, or nil.
func interfaceWith(address netip.Addr) *net.Interface {
	links, _ := net.Interfaces()
	for _, link := range links {
		if slices.Contains(addresses(&link), address.WithZone("").Unmap()) {
			return &link
		}
	}
	return nil
}

// isRoCE tells RoCE from iWARP, which shares its link layer, and from InfiniBand.
func (h *host) isRoCE(p rdmaPort) bool {
	return h.read(p.dir(), "link_layer") == "Ethernet" && !strings.Contains(h.read("sys/class/infiniband", p.device, "node_type"), "RNIC")
}

// checkMTU works out RoCE's packet size, the largest power of two that fits in a frame.
func (h *host) checkMTU(p rdmaPort) (string, error) {
	const headers, smallest, largest = 96, 256, 4096
	found := fmt.Sprintf("%d on %s", p.link.MTU, p.link.Name)
	if !h.isRoCE(p) {
		return found, nil
	}
	payload := largest
	for payload+headers > p.link.MTU && payload >= smallest {
		payload /= 2
	}
	remedy := fmt.Sprintf("run `ip link set %s mtu 9000`, and match it on the switches and the target", p.link.Name)
	if payload < smallest {
		return "", fmt.Errorf("%s is too small for RoCE; %s", found, remedy)
	}
	found += fmt.Sprintf(", so RoCE packets carry %d bytes", payload)
	if payload < largest {
		return "", warning(fmt.Sprintf("%s; for %d, %s", found, largest, remedy))
	}
	return found, nil
}
