package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/daemon"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Make a running server apply its configuration again",
		Long: `Make a running server read its configuration, its secrets and its disks' sizes again, and print
what changed. Either all of it is applied or nothing is. SIGHUP does the same, and logs the outcome.`,
		Example: "  iser-target reload --config /etc/goiser/target.toml",
		Args:    cli.Args(),
	}
	findServer := addServerFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		stateDir, err := findServer()
		if err != nil {
			return err
		}
		report, err := daemon.AskReload(cmd.Context(), stateDir)
		if err != nil {
			return err
		}
		for _, warning := range report.Warnings {
			warn(cmd, warning)
		}
		if len(report.Changes) == 0 {
			report.Changes = []string{"no changes"}
		}
		for _, change := range report.Changes {
			fmt.Fprintln(cmd.OutOrStdout(), cli.Printable(change))
		}
		return nil
	}
	return cmd
}

// addServerFlags adds the flags that pick a running server. The result gives its state directory.
func addServerFlags(cmd *cobra.Command) func() (string, error) {
	stateDir := cmd.Flags().String("state-dir", "", "the server's state `folder`")
	file := cmd.Flags().String("config", "", "find the server by the state_dir in this `file`")
	return func() (string, error) {
		switch {
		case *file == "":
			return cmp.Or(*stateDir, config.DefaultStateDir()), nil
		case *stateDir != "":
			return "", cli.Usagef("--config and --state-dir each pick a server; give one")
		}
		return config.StateDir(*file)
	}
}
