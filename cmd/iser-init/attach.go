package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
)

// attachFailAfter is the default of --fail-after for a device. It matches open-iscsi's replacement_timeout.
const attachFailAfter = 2 * time.Minute

// backgroundFlag is how attach starts this program again, as the process that serves the device.
const backgroundFlag = "background-server"

func attachments() attach.Store { return attach.NewStore(cli.StateDir()) }

type attachFlags struct {
	conn                           connection
	request                        attach.Request
	fenceAfter                     cli.Timeout
	foreground, background, asJSON bool
}

func attachCommand() *cobra.Command {
	f := attachFlags{fenceAfter: cli.Timeout(time.Minute)}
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
	flags.StringVar((*string)(&f.request.Frontend), "frontend", "", "the kernel's `driver`, ublk or loop (default: ublk if it works)")
	flags.StringVar(&f.request.Name, "name", "", "call the link "+attach.LinkPrefix+"`NAME` (default: the disk's NAA)")
	flags.BoolVar(&f.request.ReadOnly, "read-only", false, "refuse writes")
	flags.IntVar(&f.request.Queues, "queues", 0, "ublk's threads, each with its own sessions (default: one for two processors, up to 4)")
	flags.IntVar(&f.conn.depth, "depth", 0, "most requests in flight on a queue (default: 128 among all queues)")
	flags.Var(&f.fenceAfter, "fence-after", "where the target cannot end a lost path's writes, take them to have expired after this long, or never")
	flags.StringVar(&f.request.Metrics, "metrics", "", "serve Prometheus metrics at /metrics on this `host:port`")
	flags.BoolVar(&f.foreground, "foreground", false, "serve the device from this process, and tell systemd when it works")
	flags.BoolVar(&f.asJSON, "json", false, "print what list --json says of the device")
	flags.BoolVar(&f.background, backgroundFlag, false, "")
	_ = flags.MarkHidden(backgroundFlag)
	f.conn.addFlags(cmd, attachFailAfter)
	return cmd
}

func (f *attachFlags) run(cmd *cobra.Command, urls []string) error {
	ctx := cmd.Context()
	if !cmd.Flags().Changed("log-level") {
		f.conn.logLevel = "info"
	}
	if f.background {
		return f.serveStarted(ctx)
	}
	if err := f.check(urls); err != nil {
		return err
	}
	if f.foreground {
		if err := attach.RestartAsFlusher(); err != nil {
			return err
		}
	}
	options, err := f.conn.options()
	if err != nil {
		return err
	}
	options.FenceAfter = time.Duration(f.fenceAfter)
	f.request.URLs, f.request.Initiator = urls, options
	if f.foreground {
		return attachments().Serve(ctx, f.request, func(result attach.Result) {
			_ = f.report(cmd, result) // The device works even if this cannot be printed.
			if result.Outcome != attach.AlreadyAttached {
				_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
			}
		})
	}
	files := f.conn.chap.Rereadable()
	result, err := attachments().Start(ctx, f.request, "attach", "--"+backgroundFlag, "--log-level="+f.conn.logLevel,
		"--chap-file="+files.CHAP, "--target-chap-file="+files.TargetCHAP)
	if err != nil {
		return err
	}
	return f.report(cmd, result)
}

func (f *attachFlags) serveStarted(ctx context.Context) error {
	logger, err := cli.NewLogger(f.conn.logLevel)
	if err != nil {
		return err
	}
	return attach.ServeStarted(ctx, func(options *initiator.Options) {
		options.Logger, options.RenewCHAP = logger, f.conn.chap.Renewer()
	})
}

func (f *attachFlags) report(cmd *cobra.Command, result attach.Result) error {
	how := fmt.Sprintf("is %s with %s", result.Outcome, result.Frontend)
	if why := blockdev.Ublk.Check(); why != nil && f.request.Frontend == "" && result.Frontend == blockdev.Loop {
		how += "; " + why.Error()
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%s %s\n", result.Link, how)
	if f.asJSON {
		return cli.WriteJSON(cmd.OutOrStdout(), result.Status)
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout(), result.Device)
	return err
}

// check refuses what cannot work, before anything is made.
func (f *attachFlags) check(urls []string) error {
	r := &f.request
	for _, text := range urls {
		if err := checkDiskURL(text); err != nil {
			return err
		}
	}
	r.Frontend = blockdev.Frontend(strings.ToLower(string(r.Frontend)))
	switch {
	case r.Frontend != "" && r.Frontend != blockdev.Ublk && r.Frontend != blockdev.Loop:
		return cli.Usagef("--frontend is %q; use ublk or loop", string(r.Frontend))
	case r.Name != "" && !attach.ValidName(r.Name):
		return cli.Usagef("--name takes up to %d letters, digits, dots, dashes and underscores, and starts with a letter or digit", attach.MaxName)
	case r.Queues < 0 || r.Queues > blockdev.MaxQueues:
		return cli.Usagef("--queues is %d; use 1 to %d", r.Queues, blockdev.MaxQueues)
	case r.Queues > 1 && r.Frontend == blockdev.Loop:
		return cli.Usagef("a loop device has one queue; drop --queues, or use --frontend ublk")
	}
	if _, _, err := net.SplitHostPort(cmp.Or(r.Metrics, ":")); err != nil {
		return cli.Usagef("--metrics is %q; use host:port, like 127.0.0.1:9261", r.Metrics)
	}
	return r.Frontend.Check()
}
