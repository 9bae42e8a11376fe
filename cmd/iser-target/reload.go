package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/daemon"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/manager"
)

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Make a running server apply its configuration again",
		Long: `Make a running server read its configuration, its secrets and its disks' sizes again, and print
what changed. Either all of it is applied or nothing is. SIGHUP does the same, and logs the outcome.

A reload is refused if it would put another disk behind a LUN that a host is logged in to, because
that host would write what it has cached onto the other disk. Only --force allows it.`,
		Example: `  iser-target reload --config /etc/goiser/target.toml
  iser-target reload --dry-run --json`,
		Args: cli.Args(),
	}
	var options manager.ReloadOptions
	cmd.Flags().BoolVar(&options.Force, "force", false, "allow another disk behind a LUN that a host is logged in to")
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "print what would change, and change nothing")
	asJSON := cmd.Flags().Bool("json", false, "print the outcome as JSON")
	findServer := addServerFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var report manager.Report
		stateDir, err := findServer()
		if err == nil {
			report, err = daemon.AskReload(cmd.Context(), stateDir, options)
		}
		switch {
		case *asJSON:
			return cmp.Or(cli.WriteJSON(cmd.OutOrStdout(), newReloadOutcome(report, options, err)), err)
		case err == nil:
			printReload(cmd, report, options)
		}
		return err
	}
	return cmd
}

// reloadOutcome is what reload prints with --json. Its lists are never null.
type reloadOutcome struct {
	Applied  bool     `json:"applied"`
	DryRun   bool     `json:"dry_run"`
	Changes  []string `json:"changes"`
	Warnings []string `json:"warnings"`
	Error    string   `json:"error,omitempty"`
}

func newReloadOutcome(report manager.Report, options manager.ReloadOptions, err error) reloadOutcome {
	outcome := reloadOutcome{
		Applied: err == nil && !options.DryRun, DryRun: options.DryRun,
		Changes: append([]string{}, report.Changes...), Warnings: append([]string{}, report.Warnings...),
	}
	if err != nil {
		outcome.Error = err.Error()
	}
	return outcome
}

func printReload(cmd *cobra.Command, report manager.Report, options manager.ReloadOptions) {
	for _, warning := range report.Warnings {
		warn(cmd, warning)
	}
	if len(report.Changes) == 0 {
		report.Changes = []string{"no changes"}
	}
	for _, change := range report.Changes {
		fmt.Fprintln(cmd.OutOrStdout(), cli.Printable(change))
	}
	if options.DryRun {
		fmt.Fprintln(cmd.ErrOrStderr(), "This was a dry run, and nothing has changed.")
	}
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
