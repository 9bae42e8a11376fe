// Package serveflags turns the flags of iser-target serve into a checked configuration. Parse the
// command line with [Flags.FlagSet], and then call [Flags.Plan] at the start and at each reload.
package serveflags

import (
	"errors"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/pflag"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/iscsi"
)

const defaultIQN = "iqn.2026-01.io.github.goiser:disks"

// Credentials may come from environment variables with these names and the suffixes _USER and _SECRET.
const (
	CHAPVariable       = "ISER_TARGET_CHAP"
	MutualCHAPVariable = "ISER_TARGET_MUTUAL_CHAP"
)

// Flags are the settings of a server with one target and no file.
type Flags struct {
	server                   config.Config
	portal                   config.Portal // This holds the settings that all portals share.
	disk                     config.Disk   // This holds the settings that all disks share.
	iqn, size                string
	listen, advertise, allow []string
	serials, naas, pools     []string
	chapFile, mutualCHAPFile string
}

// FlagSet returns the flags. Parsing them fills f.
func (f *Flags) FlagSet() *pflag.FlagSet {
	set := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	set.StringArrayVar(&f.listen, "listen", []string{config.DefaultListen}, "listen on this `host:port`; may be repeated")
	set.StringArrayVar(&f.advertise, "advertise", nil, "the `host:port` that discovery gives out; one for each --listen")
	set.StringArrayVar(&f.portal.Transports, "transport", nil, "a `list` of iscsi, iser and iser+tcp (default: all that work)")
	set.StringVar(&f.iqn, "iqn", defaultIQN, "the target's `name`")
	set.StringArrayVar(&f.allow, "allow", nil, "admit `who`: any, a network or an initiator's name; may be repeated")
	set.StringVar(&f.chapFile, "chap-file", "", "require CHAP, with the user and the secret on two lines of this `file`")
	set.StringVar(&f.mutualCHAPFile, "mutual-chap-file", "", "answer mutual CHAP with the user and the secret in this `file`")
	set.StringArrayVar(&f.pools, "pool", nil, "keep the API's disks in this `[NAME=]folder`, or in rbd:POOL; may be repeated")
	set.StringVar(&f.size, "size", "", "create missing files with this `size`; others keep theirs")
	set.BoolVar(&f.disk.ReadOnly, "read-only", false, "refuse writes")
	set.BoolVar(&f.disk.Direct, "direct", false, "bypass the page cache")
	set.BoolVar(&f.disk.AllowShrink, "allow-shrink", false, "at a reload, accept a disk that has become smaller")
	set.StringVar(&f.disk.BlockSize, "block-size", "", "the logical block `size` (default: 512, or a new device's sector size)")
	set.StringVar(&f.disk.PhysicalBlockSize, "physical-block-size", "", "the physical block `size` (default: 4096, or the device's if larger)")
	set.StringVar(&f.disk.Format, "format", "", "with the `name` raw, serve a new file even if it looks like qcow2, VHDX or VMDK")
	set.StringArrayVar(&f.serials, "serial", nil, "the serial `number`; one for each disk (default: made once and stored)")
	set.StringArrayVar(&f.naas, "naa", nil, "the world wide name, in `hex`; one for each disk (default: made once and stored)")
	set.StringVar(&f.server.StateDir, "state-dir", "", "keep identities, reservations and the control socket in this `folder`")
	set.StringVar(&f.server.Metrics, "metrics", "", "serve /metrics and /healthz on this `host:port`")
	set.BoolVar(&f.server.Pprof, "pprof", false, "serve /debug/pprof/ beside the metrics")
	set.IntSliceVar(&f.server.CPUs, "cpus", nil, "serve sessions on this `list` of CPUs")
	set.BoolVar(&f.server.HugePages, "huge-pages", false, "put data buffers in huge pages")
	set.StringVar(&f.server.Polling, "polling", "", "the `way` to read an RDMA device's completions: auto, extended or legacy (default auto)")
	return set
}

// Plan builds the configuration that the flags and the disks describe, and checks it as it would a file's.
func (f *Flags) Plan(disks []string, readlink config.Readlink) (*config.Plan, error) {
	c := f.server
	t := config.Target{Name: f.iqn}
	var portalErr, diskErr, ruleErr error
	c.Portals, portalErr = f.portals()
	t.Disks, diskErr = f.disks(disks)
	t.Allow, ruleErr = f.rules()
	if err := errors.Join(portalErr, diskErr, ruleErr); err != nil {
		return nil, err
	}
	c.Targets, c.Pools = []config.Target{t}, f.poolEntries()
	plan, err := c.Plan(".", commandLine{}, readlink)
	if err != nil {
		return nil, cli.Usagef("%w", err)
	}
	if len(plan.Stores) < len(disks) {
		return nil, cli.Usagef("two of the disks are the same; name each once")
	}
	if len(disks) == 0 && len(t.Allow) > 0 {
		plan.Warnings = append(plan.Warnings, errors.New("--allow and CHAP given here do not apply to a pool's disks; "+
			"give networks and CHAP to 'iser-target host add'"))
	}
	plan.FilesAsFound = true
	return plan, nil
}

// oneEach checks that a flag was given either n times or not at all. It returns the n values, or n empty strings.
func oneEach(flag string, values []string, n int, of string) ([]string, error) {
	if len(values) != 0 && len(values) != n {
		return nil, cli.Usagef("--%s is given %d times, not %d; give one for each %s, in order", flag, len(values), n, of)
	}
	return append(values, make([]string, n-len(values))...), nil
}

func (f *Flags) portals() ([]config.Portal, error) {
	advertised, err := oneEach("advertise", f.advertise, len(f.listen), "--listen")
	var portals []config.Portal
	for i, address := range advertised {
		portal := f.portal
		portal.Listen, portal.Advertise = f.listen[i], address
		portals = append(portals, portal)
	}
	return portals, err
}

func (f *Flags) disks(paths []string) ([]config.Disk, error) {
	switch {
	case len(paths) > 0:
	case len(f.pools) == 0:
		return nil, cli.Usagef("nothing to serve; name a disk, as in 'iser-target serve --size 1G disk.img', or give --pool or --config")
	case f.size != "" || f.disk != config.Disk{Direct: f.disk.Direct}:
		return nil, cli.Usagef("of the flags for disks, only --direct applies to a pool; " +
			"give sizes to 'iser-target disk create', and --read-only to 'iser-target export add'")
	}
	if _, err := cli.ParseSize(f.size); err != nil && f.size != "" {
		return nil, cli.Usagef("--size: %q: %w", f.size, err)
	}
	serials, serialErr := oneEach("serial", f.serials, len(paths), "disk")
	naas, naaErr := oneEach("naa", f.naas, len(paths), "disk")
	if err := errors.Join(serialErr, naaErr); err != nil {
		return nil, err
	}
	var disks []config.Disk
	for lun, path := range paths {
		disk := f.disk
		disk.LUN, disk.Path, disk.Serial, disk.NAA = &lun, path, serials[lun], naas[lun]
		if kind, _ := config.SplitPath(path); kind == config.File {
			disk.Size, disk.Create = f.size, f.size != ""
		} else {
			disk.Direct = false
		}
		disks = append(disks, disk)
	}
	return disks, nil
}

func (f *Flags) poolEntries() []config.PoolEntry {
	var entries []config.PoolEntry
	for _, text := range f.pools {
		entry := config.PoolEntry{Path: text}
		// An equals sign after a slash or a colon is part of the path.
		if name, path, found := strings.Cut(text, "="); found && !strings.ContainsAny(name, "/:") {
			entry.Name, entry.Path = name, path
		}
		kind, _ := config.SplitPath(entry.Path)
		entry.Direct = f.disk.Direct && kind == config.File
		entries = append(entries, entry)
	}
	return entries
}

var namePrefix = regexp.MustCompile(`(?i)^(any$|iqn\.|eui\.|naa\.)`)

func (f *Flags) rules() ([]config.Rule, error) {
	initiator, initiatorErr := credentials(f.chapFile, CHAPVariable)
	mutual, mutualErr := credentials(f.mutualCHAPFile, MutualCHAPVariable)
	if err := errors.Join(initiatorErr, mutualErr); err != nil {
		return nil, err
	}
	auth := config.Auth{User: initiator.User, Secret: initiator.Secret, MutualUser: mutual.User, MutualSecret: mutual.Secret}
	if len(f.allow) == 0 && auth != (config.Auth{}) {
		return []config.Rule{{Initiator: config.Anyone, Auth: auth}}, nil
	}
	var rules []config.Rule
	for _, list := range f.allow {
		for who := range strings.SplitSeq(list, ",") {
			who = strings.TrimSpace(who)
			if namePrefix.MatchString(who) {
				rules = append(rules, config.Rule{Initiator: who, Auth: auth})
			} else if _, err := config.ParseNetwork(who); err == nil {
				rules = append(rules, config.Rule{Network: who, Auth: auth})
			} else {
				return nil, cli.Usagef("--allow: %q is not understood; give any, a network like 192.0.2.0/24, or a name like iqn.2026-01.com.example:host", who)
			}
		}
	}
	return rules, nil
}

func credentials(file, variable string) (iscsi.Credentials, error) {
	if file != "" {
		return cli.ReadCredentials(file)
	}
	c := iscsi.Credentials{User: os.Getenv(variable + "_USER"), Secret: os.Getenv(variable + "_SECRET")}
	if (c.User == "") != (c.Secret == "") {
		return c, cli.Usagef("only one of %s_USER and %[1]s_SECRET is set; set both, or neither", variable)
	}
	return c, nil
}
