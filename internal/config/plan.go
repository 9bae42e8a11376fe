package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/verbs/ibv"
)

// Origin is where a configuration was written: a file, or a command line.
type Origin interface {
	// Explain adds to an [Error] the file and line, or the flag, that it is about. It returns other errors as they
	// are.
	Explain(error) error
}

// Plan is a configuration that has been checked. Making one opens no disk and writes nothing.
type Plan struct {
	Origin
	// Server is complete except for its logger and its disks' backends.
	Server target.Config
	// Stores lists the storage behind the disks. Storage that several disks share is listed once.
	Stores []Store
	// Pools are where the management API keeps its disks.
	Pools []Pool
	API   API
	// Metrics is the address for HTTP, or empty.
	Metrics string
	Pprof   bool
	// FilesAsFound is set for disks that are named on the command line. The server then never resizes a file,
	// treats a missing file as an error instead of waiting for it, and does not start if no disk opens.
	FilesAsFound bool
	Warnings     []error
}

// DefaultStateDir returns the state directory of a server that names none.
func DefaultStateDir() string { return filepath.Join(cli.StateDir(), "target") }

// planner turns a Config into a Plan. It records the first error, so that its methods need not return one.
type planner struct {
	Plan
	dir      string
	readlink Readlink
	stores   map[string]Store
	err      error
}

func (p *planner) fail(key Key, format string, args ...any) {
	p.err = cmp.Or(p.err, key.Errorf(format, args...))
}

func (p *planner) warn(key Key, format string, args ...any) {
	p.Warnings = append(p.Warnings, key.Errorf(format, args...))
}

// Plan checks the configuration and reads its secrets. Relative paths start at dir.
func (c *Config) Plan(dir string, origin Origin, readlink Readlink) (*Plan, error) {
	p := &planner{Plan: Plan{Origin: origin, Pprof: c.Pprof}, stores: make(map[string]Store), readlink: readlink}
	p.dir, p.err = filepath.Abs(dir)
	p.Server = target.Config{
		StateDir:  cmp.Or(p.path(Key{"state_dir"}, c.StateDir), DefaultStateDir()),
		CPUs:      c.CPUs,
		HugePages: c.HugePages,
		Polling:   ibv.Polling(strings.TrimSpace(c.Polling)),
	}
	p.Metrics = p.metrics(c.Metrics)
	p.Server.DiscoveryCHAP, p.Server.DiscoveryMutualCHAP = p.auth(Key{"discovery"}, c.Discovery)
	portals := c.Portals
	if len(portals) == 0 {
		portals = []Portal{{Listen: DefaultListen}}
	}
	for i, portal := range portals {
		p.Server.Portals = append(p.Server.Portals, p.portal(Key{"portal", i}, portal))
	}
	for i, t := range c.Targets {
		p.Server.Targets = append(p.Server.Targets, p.target(Key{"target", i}, t))
	}
	p.pools(c.Pools)
	p.chooseExportTarget(c.Targets)
	p.API = p.api(Key{"api"}, c.API)
	if err := cmp.Or(p.err, p.Server.Check()); err != nil {
		return nil, p.Blame(err)
	}
	for i, warning := range p.Warnings {
		p.Warnings[i] = origin.Explain(warning)
	}
	return &p.Plan, nil
}

// Blame adds to an error the place where the setting that caused it was written. It understands both an [Error]
// and a [target.ConfigError].
func (p *Plan) Blame(err error) error {
	refusal, ok := errors.AsType[*target.ConfigError](err)
	if !ok {
		return p.Explain(err)
	}
	keys := map[any]Key{
		"Portals": {"portal"}, "Address": {"listen"}, "Targets": {"target"}, "Disks": {"disk"}, "Access": {"allow"},
		"StateDir": {"state_dir"}, "HugePages": {"huge_pages"}, "BlockSize": {"block_size"}, "Backend": {"path"},
		"PhysicalBlockSize": {"physical_block_size"},
		"ReadOnly":          {"read_only"}, "AllowShrink": {"allow_shrink"}, "CHAP": {"user"}, "MutualCHAP": {"mutual_user"},
		"ReadOnlyLUNs": {"read_only_luns"}, "PreviousCHAP": {"previous_secret"}, "PreviousMutualCHAP": {"previous_mutual_secret"},
		"Limit":         {}, // Its keys are those of the disk or the rule.
		"DiscoveryCHAP": {"discovery", "user"}, "DiscoveryMutualCHAP": {"discovery", "mutual_user"},
	}
	var key Key
	for _, step := range refusal.Path {
		name, named := step.(string)
		switch {
		case name == "Name" && key.String() == "target.disk":
			key = key.with("path")
		case keys[step] != nil:
			key = key.with(keys[step]...)
		case named:
			key = key.with(foldKey(name))
		default:
			key = key.with(step)
		}
	}
	return p.Explain(&Error{Key: key, Err: refusal.Err})
}

func (p *planner) path(key Key, path string) string {
	path = strings.TrimSpace(path)
	switch {
	case strings.HasPrefix(path, "~/") || strings.HasPrefix(path, "$"):
		p.fail(key, "~ and $ are not expanded; give the whole path")
	case path != "" && !filepath.IsAbs(path):
		// filepath.Join would resolve ".." wrongly after a symbolic link.
		return p.dir + "/" + strings.TrimPrefix(path, "./")
	}
	return path
}

func (p *planner) metrics(address string) string {
	address = strings.TrimSpace(address)
	if address == "" {
		if p.Pprof {
			p.fail(Key{"pprof"}, "profiles are served on the metrics address; give one")
		}
		return ""
	}
	p.checkHostPort(Key{"metrics"}, address, "127.0.0.1:9287")
	return address
}

func (p *planner) checkHostPort(key Key, address, example string) {
	_, port, err := net.SplitHostPort(address)
	if _, badPort := strconv.ParseUint(port, 10, 16); err != nil || badPort != nil {
		p.fail(key, "%q is not HOST:PORT; write one like %s", address, example)
	}
}

func (p *planner) portal(key Key, portal Portal) target.Portal {
	planned := target.Portal{Address: strings.TrimSpace(portal.Listen), Advertise: strings.TrimSpace(portal.Advertise)}
	if planned.Address == "" {
		p.fail(key.with("listen"), "is missing; give an address like %s", DefaultListen)
	}
	if portal.Transports != nil && len(portal.Transports) == 0 {
		p.fail(key.with("transports"), "is empty; name one, or remove the key to have all")
	}
	for _, list := range portal.Transports {
		for name := range strings.SplitSeq(list, ",") {
			transport, err := iscsi.ParseTransport(name)
			if err != nil {
				p.fail(key.with("transports"), "%w", err)
			}
			planned.Transports = append(planned.Transports, transport)
		}
	}
	return planned
}

func (p *planner) target(key Key, t Target) target.Target {
	planned := target.Target{Name: strings.TrimSpace(t.Name), Redirect: strings.TrimSpace(t.Redirect)}
	planned.Exports = t.Exports != nil && *t.Exports
	if iscsi.CheckName(planned.Name) == nil && !iscsi.IsStandardName(planned.Name) {
		p.warn(key.with("name"), "%q is not a standard name, and some initiators refuse it; those look like iqn.2026-01.com.example:disk", t.Name)
	}
	for i, disk := range t.Disks {
		planned.Disks = append(planned.Disks, p.disk(key.with("disk", i), iscsi.FoldName(planned.Name), disk))
	}
	for i, rule := range t.Allow {
		planned.Access = append(planned.Access, p.rule(key.with("allow", i), rule))
	}
	return planned
}

func parseLUN(text string) (uint16, error) {
	lun, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return 0, fmt.Errorf("%q is not a LUN; use a number from 0 to 16383", text)
	}
	return uint16(lun), nil
}
