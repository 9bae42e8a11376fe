package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

// caution is a finding that does not stop the walk.
type caution string

func (c caution) Error() string { return string(c) }

// step is one thing that must be so. Its check says what it found, or what is wrong and the fix.
type step struct {
	name  string
	check func() (string, error)
}

// doctor is one walk from the kernel's modules to a remote disk.
type doctor struct {
	host
	ctx     context.Context
	options initiator.Options
	text    string // The URL as given, or empty.
	url     initiator.URL

	provider verbs.Provider
	port     rdmaPort
	endpoint verbs.Endpoint   // It never connects, and keeps the device open.
	strategy regpool.Strategy // That of the plan.

	// A single attempt answers for several steps: its error says how far it got.
	loginErr error
	disk     *initiator.Disk
	targets  int
}

func doctorCommand() *cobra.Command {
	var conn connection
	var test selfTest
	cmd := &cobra.Command{
		Use:   "doctor [URL]",
		Short: "Find what keeps this machine from using RDMA, or from reaching a disk",
		Long: `Find what keeps this machine from using RDMA, or from reaching a disk.

It walks the kernel modules, device, port state, GID, route, MTU, locked memory, listener, login and
one real read, as far as the URL's transport needs them, and stops at the first that fails. Without a
URL it checks this machine alone. It prints the sizing plan for the device, and writes nothing.

With --self-test it instead runs a target and an initiator against each other on one device, for about
a minute. That needs no disk and no second machine, and nobody else can connect to the target. It
checks mixed I/O, a dead key and a disconnect under each registration strategy and way of polling, or
only under those that --registration and --polling name, and measures the speed. The flags for logging
in do not apply.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			switch flags := cmd.Flags(); {
			case flags.Changed(selfTestFlag) && len(args) > 0:
				return cli.Usagef("--self-test uses no remote disk; leave the URL out")
			case flags.Changed(selfTestFlag):
				return test.run(cmd, &conn)
			case flags.Changed("json") || flags.Changed("time"):
				return cli.Usagef("--json and --time are for the self-test; add --self-test ADDRESS, or leave them out")
			}
			d := doctor{host: host{root: os.DirFS("/")}, ctx: cmd.Context()}
			if len(args) == 1 {
				d.text = args[0]
				if d.url, err = parseURL(d.text); err != nil {
					return err
				}
			}
			if d.options, err = conn.options(); err != nil {
				return err
			}
			err = walk(cmd.OutOrStdout(), d.steps())
			if d.disk != nil {
				_ = d.disk.Close()
			}
			if d.endpoint != nil {
				_ = d.endpoint.Close()
			}
			return err
		},
	}
	conn.addFlags(cmd, oneShotPatience)
	test.addFlags(cmd)
	return cmd
}

func walk(w io.Writer, steps []step) error {
	for _, s := range steps {
		found, err := s.check()
		verdict := "ok"
		if c, ok := errors.AsType[caution](err); ok {
			verdict, found = "note", string(c)
		} else if err != nil {
			fmt.Fprintf(w, "FAIL  %s\n", s.name)
			return fmt.Errorf("%s: %w", s.name, err)
		}
		fmt.Fprintf(w, "%-6s%-15s%s\n", verdict, s.name, cli.Printable(found))
	}
	return nil
}

func (d *doctor) steps() []step {
	steps := []step{{"route", d.checkIPRoute}}
	if d.text == "" || d.url.Transport == initiator.ISER {
		steps = []step{
			{"modules", d.checkModules},
			{"device", d.checkDevices},
			{"port state", d.checkPorts},
			{"GID", d.checkGIDs},
			{"library", d.checkLibrary},
			{"route", d.checkRDMARoute},
			{"MTU", func() (string, error) { return d.checkMTU(d.port) }},
			{"locked memory", d.checkLockedMemory},
			{"plan", d.checkPlan},
			{"registration", d.checkRegistration},
		}
	}
	if d.text == "" {
		return steps
	}
	steps = append(steps, step{"listener", d.checkListener}, step{"login", d.checkLogin})
	if d.url.LUN == initiator.NoLUN {
		return steps
	}
	if d.url.Transport == initiator.ISERTCP {
		steps = append(steps, step{"plan", d.sessionPlan})
	}
	return append(steps, step{"read", d.checkRead})
}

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

func (d *doctor) checkLibrary() (found string, err error) {
	d.provider, err = ibv.New(ibv.Options{Polling: d.options.Polling})
	return "libibverbs can open a device", err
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

func (d *doctor) checkLockedMemory() (string, error) {
	const usual = 8 << 20
	if d.login(); errors.Is(d.loginErr, verbs.ErrLockedMemory) {
		return "", d.loginErr
	}
	switch limit := cli.Size(arena.LockLimit()); {
	case limit == arena.Unlimited:
		return "unlimited", nil
	case limit < usual:
		return "", caution(fmt.Sprintf("%v is less than the 8 MiB that the defaults are made for; raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit", limit))
	default:
		return limit.String(), nil
	}
}

func (d *doctor) checkPlan() (string, error) {
	plan, err := regpool.PlanFor(d.endpoint.Device(), regpool.Needs{
		Role: regpool.Initiator, Commands: d.options.Depth, Strategy: d.options.Registration, LockedMemory: arena.LockLimit(),
	})
	if err != nil {
		return "", err
	}
	d.strategy = plan.Strategy
	if d.disk != nil {
		return d.sessionPlan()
	}
	return describePlan(initiator.Info{Device: d.endpoint.Device().Name(), Registration: plan.Strategy, Depth: plan.Commands, MaxTransfer: plan.Chunk, Plan: initiator.Plan{
		RequestsPerCommand: plan.RequestsPerCommand, SendQueue: plan.Sends, ReceiveQueue: plan.Receives, ShortOfMemory: plan.ShortOfMemory,
	}})
}

func (d *doctor) sessionPlan() (string, error) { return describePlan(d.disk.Info()) }

func describePlan(info initiator.Info) (string, error) {
	found := fmt.Sprintf("%s: %d commands of %d work requests; send queue %d, receive queue %d; %s registration, up to %s under one key",
		info.Device, info.Depth, info.Plan.RequestsPerCommand, info.Plan.SendQueue, info.Plan.ReceiveQueue, info.Registration, cli.Size(info.MaxTransfer).Rounded())
	if info.Plan.ShortOfMemory {
		return "", caution(found + "; cut down to fit locked memory")
	}
	return found, nil
}

// checkRegistration says what the plan's strategy costs, and what it lets the target reach.
func (d *doctor) checkRegistration() (string, error) {
	const (
		perCommandCost = "each I/O pins its pages and makes two system calls"
		staticRisk     = "lets the target read and write all of the session's buffers at any time"
	)
	switch d.strategy {
	case regpool.Window:
		return "a type 2 memory window opens each command's buffer, with no system call", nil
	case regpool.Type1Window:
		return "a type 1 memory window opens each command's buffer, with no system call", nil
	case regpool.Static:
		return "", caution("static registration " + staticRisk)
	}
	why := "as asked"
	if d.options.Registration != regpool.PerCommand {
		why = "the device has no memory windows"
	}
	return "", caution(fmt.Sprintf("per-command (%s), so %s; `--registration static` avoids that, but %s", why, perCommandCost, staticRisk))
}

// login tries, once, what the URL asks for: a session to a disk, or discovery.
func (d *doctor) login() {
	switch {
	case d.text == "" || d.disk != nil || d.targets > 0 || d.loginErr != nil:
	case d.url.LUN != initiator.NoLUN:
		d.disk, d.loginErr = initiator.Dial(d.ctx, d.text, d.options)
	default:
		var targets []initiator.Target
		targets, d.loginErr = discover(d.ctx, d.url, d.text, d.options)
		d.targets = len(targets)
	}
}

func (d *doctor) checkListener() (string, error) {
	d.login()
	for _, absent := range []error{initiator.ErrRefused, initiator.ErrTCPOnly, initiator.ErrTimeout, verbs.ErrRefused, verbs.ErrNoDevice, context.Canceled} {
		if errors.Is(d.loginErr, absent) {
			return "", d.loginErr
		}
	}
	if failure, ok := errors.AsType[*net.OpError](d.loginErr); ok && failure.Op == "dial" {
		return "", d.loginErr
	}
	return fmt.Sprintf("%s takes connections", d.url.Address()), nil
}

func (d *doctor) checkLogin() (string, error) {
	if d.disk == nil {
		return fmt.Sprintf("as %s, for discovery; targets on offer: %d", d.options.InitiatorName, d.targets), d.loginErr
	}
	info := d.disk.Info()
	return fmt.Sprintf("as %s; LUN %d is a %s of %s", info.InitiatorName, info.LUN,
		strings.TrimSpace(info.Vendor+" "+info.Product), cli.Size(info.Size).Rounded()), nil
}

// checkRead reads enough to fill many packets, which a login does not.
func (d *doctor) checkRead() (string, error) {
	data := make([]byte, min(64<<10, d.disk.Size()))
	ctx, cancel := context.WithTimeout(d.ctx, d.options.LoginTimeout)
	defer cancel()
	start := time.Now()
	_, err := d.disk.ReadAtContext(ctx, data, 0)
	if errors.Is(err, initiator.ErrTimeout) || errors.Is(err, context.DeadlineExceeded) {
		return "", errors.New("the login worked but no data came; check the target's storage, and that every hop has the same MTU")
	}
	return fmt.Sprintf("%v in %v", cli.Size(len(data)), time.Since(start).Round(time.Microsecond)), err
}
