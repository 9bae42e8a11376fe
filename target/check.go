package target

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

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

// inField puts the fields of path before the position that an error already has. It returns nil for nil.
func inField(err error, path ...any) error {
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
			return inField(err, "Portals", i)
		}
		if host, _, _ := splitAddress(p.Address, 0); !isLoopback(host) {
			exposed = cmp.Or(p.Address, "every address")
		}
	}
	if err := iscsi.CheckCredentials(c.DiscoveryCHAP, c.DiscoveryMutualCHAP); err != nil {
		return inField(fmt.Errorf("discovery: %w", err), "DiscoveryCHAP")
	}
	for i, cpu := range c.CPUs {
		if set := cpuSet(cpu); set.Count() == 0 {
			return inField(fmt.Errorf("there is no CPU %d; use a number that lscpu lists", cpu), "CPUs", i)
		}
	}
	if _, err := ibv.ParsePolling(string(c.Polling)); err != nil {
		return inField(err, "Polling")
	}
	names, disks := map[string]bool{}, diskChecker{}
	for i, t := range c.Targets {
		if err := cmp.Or(t.checkName(names), t.checkDisks(disks), t.checkAccess(exposed)); err != nil {
			return inField(err, "Targets", i)
		}
		if t.Exports && slices.IndexFunc(c.Targets, func(other Target) bool { return other.Exports }) < i {
			return inField(errors.New("two targets are marked for exports; mark only one"), "Targets", i, "Exports")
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
		return inField(err, "Address")
	}
	if port != 0 && taken[joinAddress(host, port)] {
		return inField(fmt.Errorf("the address %q is listed twice; remove one", p.Address), "Address")
	}
	taken[joinAddress(host, port)] = true
	for i, transport := range p.Transports {
		if transport != TCP && transport != ISER && transport != ISERTCP {
			return inField(fmt.Errorf("unknown transport %q; use %s, %s or %s", transport, TCP, ISER, ISERTCP), "Transports", i)
		}
	}
	if !p.wantsTCP() && p.Provider == nil && isLoopback(host) {
		return inField(fmt.Errorf("iser cannot listen on %q: %w", p.Address, errLoopbackRDMA), "Transports")
	}
	return inField(checkDestination(p.Advertise), "Advertise")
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

func (t Target) checkName(taken map[string]bool) error {
	if err := iscsi.CheckName(t.Name); err != nil {
		return inField(err, "Name")
	}
	if taken[iscsi.FoldName(t.Name)] {
		return inField(fmt.Errorf("there are two targets named %s; rename one", t.Name), "Name")
	}
	taken[iscsi.FoldName(t.Name)] = true
	return inField(checkDestination(t.Redirect), "Redirect")
}

func (t Target) checkDisks(seen diskChecker) error {
	taken := map[uint16]bool{}
	for i, d := range t.Disks {
		d = d.withDefaults(t.Name)
		var err error
		switch {
		case d.LUN > scsi.MaxLUN:
			err = inField(fmt.Errorf("LUN %d is too high; use 0 to %d", d.LUN, scsi.MaxLUN), "LUN")
		case taken[d.LUN]:
			err = inField(fmt.Errorf("%s has two disks as LUN %d; renumber one", t.Name, d.LUN), "LUN")
		default:
			err = cmp.Or(d.checkBlockSizes(), d.checkIdentity(), d.Limit.Check(), seen.add(d))
		}
		if err != nil {
			return inField(err, "Disks", i)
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
	return cmp.Or(inField(lun.CheckBlockSize(logical), "BlockSize"), inField(lun.CheckPhysicalBlockSize(d.PhysicalBlockSize, logical), "PhysicalBlockSize"))
}

func (d Disk) checkIdentity() (err error) {
	if d.Serial != "" {
		err = inField(lun.CheckSerial(d.Serial), "Serial")
	}
	if len(d.NAA) > 0 && err == nil {
		err = inField(lun.CheckNAA(d.NAA), "NAA")
	}
	return err
}

// sameAs reports whether two entries describe one logical unit in the same way. An entry without a block size
// counts as having blockSize. Limits are ignored, since initiators cannot see them.
func (d Disk) sameAs(other Disk, blockSize int) bool {
	return d.Name == other.Name && same(d.Backend, other.Backend) &&
		cmp.Or(d.BlockSize, blockSize) == cmp.Or(other.BlockSize, blockSize) && d.PhysicalBlockSize == other.PhysicalBlockSize &&
		d.ReadOnly == other.ReadOnly && d.Serial == other.Serial && bytes.Equal(d.NAA, other.NAA)
}

// diskChecker finds different disks that have the same name, serial number or NAA.
type diskChecker map[[2]string]Disk

func (seen diskChecker) add(d Disk) error {
	for _, key := range [][2]string{{"Name", d.Name}, {"Serial", d.Serial}, {"NAA", fmt.Sprintf("%x", d.NAA)}} {
		other, found := seen[key]
		switch {
		case key[1] == "" || !found:
			seen[key] = d
		case other.Name != d.Name:
			return inField(fmt.Errorf("the disks %q and %q share the identity %q; give each its own", other.Name, d.Name, key[1]), key[0])
		case !other.sameAs(d, lun.DefaultBlockSize) || other.Limit != d.Limit:
			return inField(fmt.Errorf("the disk %q is listed twice with different settings; make them agree", d.Name), key[0])
		}
	}
	return nil
}

func (t Target) onlyExports() bool { return t.Exports && len(t.Disks) == 0 && len(t.Access) == 0 }
