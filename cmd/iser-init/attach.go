package main

import (
	"cmp"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
)

// attachPatience is what open-iscsi's users expect of an outage.
const attachPatience = 2 * time.Minute

// attachOrder is all that was asked of an attachment. It holds secrets, and is never stored.
type attachOrder struct {
	Name     string
	URLs     []string
	Frontend blockdev.Frontend
	ReadOnly bool
	Queues   int
	Metrics  string
	LogLevel string
	Options  initiator.Options
	// CHAPFiles are read again before each login.
	CHAPFiles chapFiles
}

type attachFlags struct {
	conn                           connection
	order                          attachOrder
	fenceAfter                     patience
	foreground, background, asJSON bool
}

func attachCommand() *cobra.Command {
	f := attachFlags{fenceAfter: patience(time.Minute)}
	cmd := &cobra.Command{
		Use:   "attach URL...",
		Short: "Make a remote disk a block device",
		Long: `Make a remote disk a block device, print its path, and go on serving it in the background.

Several URLs are paths to one disk. If the disk is attached already, its device is printed. If its
server has died, a ublk device is resumed, even under a mounted filesystem.`,
		Example: "  iser-init attach iser://10.0.0.1/iqn.2026-01.example:data/0 iscsi://10.0.1.1/iqn.2026-01.example:data/0",
		Args: func(cmd *cobra.Command, args []string) error {
			return cli.Args("URL")(cmd, args[:min(len(args), 1)])
		},
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar((*string)(&f.order.Frontend), "frontend", "", "the kernel's `driver`, ublk or loop (default: ublk if it works)")
	flags.StringVar(&f.order.Name, "name", "", "call the link "+linkPrefix+"`NAME` (default: the disk's NAA)")
	flags.BoolVar(&f.order.ReadOnly, "read-only", false, "refuse writes")
	flags.IntVar(&f.order.Queues, "queues", 0, "ublk's threads, each with its own sessions (default: one for two processors, up to 4)")
	flags.IntVar(&f.conn.depth, "depth", 0, "most requests in flight on a queue (default: 128 among all queues)")
	flags.Var(&f.fenceAfter, "fence-after", "where the target cannot end a lost path's writes, take them to have expired after this long, or never")
	flags.StringVar(&f.order.Metrics, "metrics", "", "serve Prometheus metrics at /metrics on this `host:port`")
	flags.BoolVar(&f.foreground, "foreground", false, "serve the device from this process, and tell systemd when it works")
	flags.BoolVar(&f.asJSON, "json", false, "print what list --json says of the device")
	flags.BoolVar(&f.background, backgroundFlag, false, "")
	_ = flags.MarkHidden(backgroundFlag)
	f.conn.addFlags(cmd, attachPatience)
	return cmd
}

func (f *attachFlags) run(cmd *cobra.Command, urls []string) error {
	ctx, order := cmd.Context(), &f.order
	if f.background {
		return serveInBackground(ctx)
	}
	if err := order.check(urls); err != nil {
		return err
	}
	if f.foreground {
		if err := restartAsFlusher(); err != nil {
			return err
		}
	}
	var err error
	if order.Options, err = f.conn.options(); err != nil {
		return err
	}
	order.CHAPFiles = f.conn.chap.lasting()
	order.Options.Paths, order.Options.FenceAfter = urls[1:], time.Duration(f.fenceAfter)
	if order.LogLevel = "info"; cmd.Flags().Changed("log-level") {
		order.LogLevel = f.conn.logLevel
	}

	a, status, err := order.claim(ctx)
	if err != nil {
		return err
	}
	report := func(status attachStatus, how string) error {
		if why := blockdev.Ublk.Check(); why != nil && order.Frontend == "" && status.Frontend == blockdev.Loop {
			how += "; " + why.Error()
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "%s %s\n", status.Link, how)
		if f.asJSON {
			return cli.WriteJSON(cmd.OutOrStdout(), status)
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), status.Device)
		return err
	}
	switch {
	case a == nil:
		return report(status, "is already attached with "+string(status.Frontend))
	case f.foreground:
		return serveAttachment(ctx, a, *order, func(r attachReply) {
			_ = report(r.Status, r.Message) // The device works, whoever listens.
			_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
		})
	}
	reply, err := startInBackground(ctx, a, *order)
	if err != nil {
		return err
	}
	return report(reply.Status, reply.Message)
}

// check refuses what cannot work, before anything is made.
func (o *attachOrder) check(urls []string) error {
	o.URLs = urls
	for _, text := range urls {
		if err := checkDiskURL(text); err != nil {
			return err
		}
	}
	o.Frontend = blockdev.Frontend(strings.ToLower(string(o.Frontend)))
	switch {
	case o.Frontend != "" && o.Frontend != blockdev.Ublk && o.Frontend != blockdev.Loop:
		return cli.Usagef("--frontend is %q; use ublk or loop", string(o.Frontend))
	case o.Name != "" && attachName(o.Name) != o.Name:
		return cli.Usagef("--name takes up to %d letters, digits, dots, dashes and underscores, and starts with a letter or digit", maxAttachName)
	case o.Queues < 0 || o.Queues > blockdev.MaxQueues:
		return cli.Usagef("--queues is %d; use 1 to %d", o.Queues, blockdev.MaxQueues)
	case o.Queues > 1 && o.Frontend == blockdev.Loop:
		return cli.Usagef("a loop device has one queue; drop --queues, or use --frontend ublk")
	}
	if _, _, err := net.SplitHostPort(cmp.Or(o.Metrics, ":")); err != nil {
		return cli.Usagef("--metrics is %q; use host:port, like 127.0.0.1:9261", o.Metrics)
	}
	return o.Frontend.Check()
}
