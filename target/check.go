package target

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/lun"
	"github.com/goiser/goiser/verbs/ibv"
)

// ConfigError is a fault in one part of a [Config].
type ConfigError struct {
	// Path leads to the part by field names and indexes, as in "Targets", 0, "Disks", 1, "LUN".
	Path []any
	Err  error
}

// Error implements error. The message names the part itself, so it leaves Path out.
func (e *ConfigError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *ConfigError) Unwrap() error { return e.Err }

// at places an error, which may be nil or already have the rest of its path.
func at(err error, path ...any) error {
	if err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*ConfigError](err); ok {
		return &ConfigError{Path: append(path, inner.Path...), Err: inner.Err}
	}
	return &ConfigError{Path: path, Err: err}
}

// Check returns a *[ConfigError] for the first fault that can be seen without opening anything.
func (c Config) Check() error {
	exposed, addresses := "", map[string]bool{}
	for i, p := range c.Portals {
		if err := p.check(addresses); err != nil {
			return at(err, "Portals", i)
		}
		if host, _, _ := splitAddress(p.Address, 0); !isLoopback(host) {
			exposed = cmp.Or(p.Address, "every address")
		}
	}
	if err := iscsi.CheckCredentials(c.DiscoveryCHAP, c.DiscoveryMutualCHAP); err != nil {
		return at(fmt.Errorf("discovery: %w", err), "DiscoveryCHAP")
	}
	for i, cpu := range c.CPUs {
		if set := cpuSet(cpu); set.Count() == 0 {
			return at(fmt.Errorf("there is no CPU %d; use a number that lscpu lists", cpu), "CPUs", i)
		}
	}
	if _, err := ibv.ParsePolling(string(c.Polling)); err != nil {
		return at(err, "Polling")
	}
	names, disks := map[string]bool{}, diskChecker{}
	for i, t := range c.Targets {
		if err := cmp.Or(t.checkName(names), t.checkDisks(disks), t.checkAccess(exposed)); err != nil {
			return at(err, "Targets", i)
		}
		if t.Exports && slices.IndexFunc(c.Targets, func(other Target) bool { return other.Exports }) < i {
			return at(errors.New("two targets are marked for exports; mark only one"), "Targets", i, "Exports")
		}
	}
	return nil
}

func cpuSet(cpu int) (set unix.CPUSet) {
	if cpu >= 0 {
		set.Set(cpu)
	}
	return set
}

func (p Portal) check(taken map[string]bool) error {
	host, port, err := splitAddress(p.Address, iscsi.DefaultPort)
	if err != nil {
		return at(err, "Address")
	}
	if port != 0 && taken[joinAddress(host, port)] {
		return at(fmt.Errorf("the address %q is listed twice; remove one", p.Address), "Address")
	}
	taken[joinAddress(host, port)] = true
	for i, transport := range p.Transports {
		if transport != TCP && transport != ISER && transport != ISERTCP {
			return at(fmt.Errorf("unknown transport %q; use %s, %s or %s", transport, TCP, ISER, ISERTCP), "Transports", i)
		}
	}
	if !p.wantsTCP() && p.Provider == nil && isLoopback(host) {
		return at(fmt.Errorf("iser cannot listen on %q: %w", p.Address, errLoopbackRDMA), "Transports")
	}
	return at(checkDestination(p.Advertise), "Advertise")
}

// checkDestination checks an optional address that initiators will be told to use.
func checkDestination(address string) error {
	if address == "" {
		return nil
	}
	host, port, err := splitAddress(address, iscsi.DefaultPort)
	if ip, _ := netip.ParseAddr(host); err == nil && (host == "" || ip.IsUnspecified() || port == 0) {
		return fmt.Errorf("no initiator can connect to %q; give the host and port that they reach", address)
	}
	return err
}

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

func (t Target) checkName(taken map[string]bool) error {
	if err := iscsi.CheckName(t.Name); err != nil {
		return at(err, "Name")
	}
	if taken[iscsi.FoldName(t.Name)] {
		return at(fmt.Errorf("there are two targets named %s; rename one", t.Name), "Name")
	}
	taken[iscsi.FoldName(t.Name)] = true
	return at(checkDestination(t.Redirect), "Redirect")
}

func (t Target) checkDisks(seen diskChecker) error {
	taken := map[uint16]bool{}
	for i, d := range t.Disks {
		d = d.withDefaults(t.Name)
		var err error
		switch {
		case d.LUN > scsi.MaxLUN:
			err = at(fmt.Errorf("LUN %d is too high; use 0 to %d", d.LUN, scsi.MaxLUN), "LUN")
		case taken[d.LUN]:
			err = at(fmt.Errorf("%s has two disks as LUN %d; renumber one", t.Name, d.LUN), "LUN")
		default:
			err = cmp.Or(d.checkBlockSizes(), d.checkIdentity(), d.Limit.Check(), seen.add(d))
		}
		if err != nil {
			return at(err, "Disks", i)
		}
		taken[d.LUN] = true
	}
	return nil
}

func (d Disk) withDefaults(target string) Disk {
	if d.Name == "" {
		d.Name = fmt.Sprintf("%s/%d", iscsi.FoldName(target), d.LUN)
	}
	return d
}

func (d Disk) checkBlockSizes() error {
	logical := cmp.Or(d.BlockSize, lun.DefaultBlockSize)
	return cmp.Or(at(lun.CheckBlockSize(logical), "BlockSize"), at(lun.CheckPhysicalBlockSize(d.PhysicalBlockSize, logical), "PhysicalBlockSize"))
}

func (d Disk) checkIdentity() (err error) {
	if d.Serial != "" {
		err = at(lun.CheckSerial(d.Serial), "Serial")
	}
	if len(d.NAA) > 0 && err == nil {
		err = at(lun.CheckNAA(d.NAA), "NAA")
	}
	return err
}

// sameAs reports whether two entries describe one logical unit in the same way. An entry without a
// block size has the given one. Limits do not count, since initiators cannot see them.
func (d Disk) sameAs(other Disk, blockSize int) bool {
	return d.Name == other.Name && same(d.Backend, other.Backend) &&
		cmp.Or(d.BlockSize, blockSize) == cmp.Or(other.BlockSize, blockSize) && d.PhysicalBlockSize == other.PhysicalBlockSize &&
		d.ReadOnly == other.ReadOnly && d.Serial == other.Serial && bytes.Equal(d.NAA, other.NAA)
}

// diskChecker finds disks that share what must be one disk's alone.
type diskChecker map[[2]string]Disk

func (seen diskChecker) add(d Disk) error {
	for _, key := range [][2]string{{"Name", d.Name}, {"Serial", d.Serial}, {"NAA", fmt.Sprintf("%x", d.NAA)}} {
		other, found := seen[key]
		switch {
		case key[1] == "" || !found:
			seen[key] = d
		case other.Name != d.Name:
			return at(fmt.Errorf("the disks %q and %q share the identity %q; give each its own", other.Name, d.Name, key[1]), key[0])
		case !other.sameAs(d, lun.DefaultBlockSize) || other.Limit != d.Limit:
			return at(fmt.Errorf("the disk %q is listed twice with different settings; make them agree", d.Name), key[0])
		}
	}
	return nil
}

func (t Target) onlyExports() bool { return t.Exports && len(t.Disks) == 0 && len(t.Access) == 0 }

func (t Target) checkAccess(exposed string) error {
	if len(t.Access) == 0 && exposed != "" && !t.onlyExports() {
		return at(fmt.Errorf("%s would be open to anyone who can reach %s; say who is allowed, or require CHAP", t.Name, exposed), "Access")
	}
	luns := map[uint16]bool{}
	for _, d := range t.Disks {
		luns[d.LUN] = true
	}
	for i, rule := range t.Access {
		if err := rule.check(t, luns); err != nil {
			return at(err, "Access", i)
		}
	}
	return nil
}

func (r Rule) check(t Target, luns map[uint16]bool) error {
	if err := iscsi.CheckName(r.Initiator); r.Initiator != "" && err != nil {
		return at(err, "Initiator")
	}
	if r.Network != (netip.Prefix{}) && !r.Network.IsValid() {
		return at(errors.New("a rule's network is not valid; use one like 192.0.2.0/24"), "Network")
	}
	for _, seen := range slices.Sorted(maps.Keys(r.LUNs)) {
		if seen > scsi.MaxLUN {
			return at(fmt.Errorf("LUN %d is too high; use 0 to %d", seen, scsi.MaxLUN), "LUNs")
		}
		if !luns[r.LUNs[seen]] {
			return at(fmt.Errorf("a rule maps LUN %d, which %s does not have; add the disk or change the map", r.LUNs[seen], t.Name), "LUNs")
		}
	}
	return cmp.Or(r.checkReadOnly(t), r.checkCredentials(), r.Limit.Check())
}
