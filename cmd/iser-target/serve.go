package main

import (
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/goiser/goiser/cmd/iser-target/internal/daemon"
	"github.com/goiser/goiser/cmd/iser-target/internal/serveflags"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/logqueue"
)

func serveCommand() *cobra.Command {
	var file, logLevel string
	var stopTimeout time.Duration
	var options serveflags.Flags
	settings := options.FlagSet()
	cmd := &cobra.Command{
		Use:   "serve [flags] DISK... | serve [flags] --pool DIR | serve --config FILE",
		Short: "Serve disks until stopped",
		Long: `Serve disks until stopped, and print a URL for each transport and LUN once listening.

The disks are numbered from LUN 0. Each is a file, a block device, memory:SIZE, null:SIZE,
rbd:POOL/IMAGE or gotgt:STORE:PATH. Any address but a loopback one needs --allow or CHAP.

With --pool no DISK is needed: the commands disk, snapshot, host and export then manage the pool's disks
while the server runs. Only an export grants access to those.

CHAP credentials come from --chap-file and --mutual-chap-file, or from the environment:
` + serveflags.CHAPVariable + `_USER and _SECRET, ` + serveflags.MutualCHAPVariable + `_USER and _SECRET.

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
			load := func(readlink config.Readlink) (*config.Plan, error) { return options.Plan(disks, readlink) }
			if cmd.Flags().Changed("config") {
				if err := refuseBesideFile(settings, disks); err != nil {
					return err
				}
				load = func(readlink config.Readlink) (*config.Plan, error) { return config.Load(file, readlink) }
			}
			return daemon.Run(cmd.Context(), cmd.OutOrStdout(), load, stopTimeout, logqueue.Wrap(log))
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
