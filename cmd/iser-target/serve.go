package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/goiser/goiser/cmd/iser-target/internal/daemon"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/logqueue"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target/api"
)

func serveCommand() *cobra.Command {
	var file, logLevel string
	var stopTimeout time.Duration
	var options serveFlags
	settings := options.flagSet()
	cmd := &cobra.Command{
		Use:   "serve [flags] DISK... | serve [flags] --pool DIR | serve --config FILE",
		Short: "Serve disks until stopped",
		Long: `Serve disks until stopped, and print a URL for each transport and LUN once listening.

The disks are numbered from LUN 0. Each is a file, a block device, memory:SIZE, null:SIZE,
rbd:POOL/IMAGE or gotgt:STORE:PATH. Any address but a loopback one needs --allow or CHAP.

With --pool no DISK is needed: the commands disk, snapshot, host and export then manage the pool's disks
while the server runs. Only an export grants access to those.

CHAP credentials come from --chap-file and --mutual-chap-file, or from the environment:
` + chapVariable + `_USER and _SECRET, ` + mutualCHAPVariable + `_USER and _SECRET.

SIGHUP reads the configuration, the secrets and the disks' sizes again. SIGTERM and SIGINT ask the
initiators to log out, flush the disks and stop.`,
		Example: `  iser-target serve --size 1G disk.img
  iser-target serve --listen 192.0.2.1 --allow 192.0.2.0/24 /dev/disk/by-id/nvme-example
  iser-target serve --listen 192.0.2.1 --pool /srv/disks
  iser-target serve --config /etc/goiser/target.toml`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, disks []string) error {
			log, err := cli.NewLogger(logLevel)
			if err != nil {
				return err
			}
			load := func(readlink config.Readlink) (*config.Plan, error) { return options.plan(disks, readlink) }
			if cmd.Flags().Changed("config") {
				if err := refuseBesideFile(settings, disks); err != nil {
					return err
				}
				load = func(readlink config.Readlink) (*config.Plan, error) { return config.Load(file, readlink) }
			}
			return serve(cmd, load, stopTimeout, logqueue.Wrap(log))
		},
	}
	flags := cmd.Flags()
	flags.AddFlagSet(settings)
	flags.StringVar(&file, "config", "", "take all settings from this `file`")
	flags.StringVar(&logLevel, "log-level", "info", "least `level` to log: debug, info, warn or error")
	flags.DurationVar(&stopTimeout, "stop-timeout", 10*time.Second, "how long to wait for initiators to log out")
	return cmd
}

func refuseBesideFile(settings *pflag.FlagSet, disks []string) (err error) {
	if len(disks) > 0 {
		err = cli.Usagef("%q cannot be given beside --config; put the disk in the file", disks[0])
	}
	settings.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			err = cli.Usagef("--%s cannot be given beside --config; put the setting in the file", flag.Name)
		}
	})
	return err
}

func serve(cmd *cobra.Command, load manager.Loader, stopTimeout time.Duration, log *zap.Logger) error {
	signal.Ignore(syscall.SIGPIPE) // The disks outlast whoever reads the log.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)

	server, err := daemon.Start(cmd.Context(), load, log)
	if err != nil {
		return err
	}
	if urls := server.URLs(); len(urls) > 0 {
		fmt.Fprintln(cmd.OutOrStdout(), strings.Join(urls, "\n"))
	}
	notify(systemd.SdNotifyReady, log)
	for {
		select {
		case <-hangups:
			go func() { _, _ = server.Reload(cmd.Context(), api.ReloadOptions{}) }() // It logs the outcome.
		case <-cmd.Context().Done():
			log.Info("stopping")
			notify(systemd.SdNotifyStopping, log)
			ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
			defer cancel()
			return server.Stop(ctx)
		}
	}
}

func notify(state string, log *zap.Logger) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		log.Warn("cannot notify systemd", zap.Error(err))
	}
}
