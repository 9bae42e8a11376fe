package main

import (
	"bufio"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/goiser/goiser/cmd/iser-target/internal/activity"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// checkTimeout is how long check waits for a running server to report its status.
const checkTimeout = 5 * time.Second

func checkCommand() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Check a configuration file",
		Long: `Check a configuration file, and list the disks and the pools that it has.

It warns of each disk, pool and portal that a server would have to go on without, and the exit status
is still 0. It takes no lock, writes nothing and listens nowhere, so it is safe beside a running server.
Run it as the server's user.`,
		Example: "  iser-target check /etc/goiser/target.toml",
		Args: func(cmd *cobra.Command, args []string) error {
			if file != "" {
				args = append(args, file)
			}
			return cli.Args("FILE")(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			return check(cmd, append(args, file)[0])
		},
	}
	cmd.Flags().StringVar(&file, "config", "", "another way to name the `file`")
	return cmd
}

func check(cmd *cobra.Command, file string) error {
	m := manager.New(func(readlink config.Readlink) (*config.Plan, error) { return config.Load(file, readlink) }, zap.NewNop())
	plan, err := m.Load(cmd.Context())
	if err != nil {
		return err
	}
	// A disk or an address that a running server has in use would otherwise be reported as busy. If no server
	// answers, check assumes that none is running.
	var running *target.Status
	if status, err := activity.AskStatus(cmd.Context(), api.Local(plan.Server.StateDir), checkTimeout); err == nil {
		running = &status.Status
	}
	for _, warning := range m.Inspect(cmd.Context(), plan, running) {
		warn(cmd, warning.Error())
	}
	out := bufio.NewWriter(cmd.OutOrStdout())
	for _, t := range plan.Server.Targets {
		for _, disk := range t.Disks {
			fmt.Fprintf(out, "%s LUN %d: %s\n", cli.Printable(t.Name), disk.LUN, cli.Printable(disk.Name))
		}
	}
	for _, pool := range plan.Pools {
		path := pool.Path
		if pool.Kind == config.RBD {
			path = "rbd:" + path
		}
		fmt.Fprintf(out, "pool %s: %s\n", pool.Name, cli.Printable(path))
	}
	fmt.Fprintln(out, "the configuration is valid")
	return out.Flush()
}

func warn(cmd *cobra.Command, warning string) {
	fmt.Fprintln(cmd.ErrOrStderr(), "warning:", cli.Printable(warning))
}
