package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/clientflags"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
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
	var options api.ReloadOptions
	cmd.Flags().BoolVar(&options.Force, "force", false, "allow another disk behind a LUN that a host is logged in to")
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "print what would change, and change nothing")
	asJSON := cmd.Flags().Bool("json", false, "print the outcome as JSON")
	findServer := clientflags.AddLocal(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var report api.ReloadReport
		stateDir, err := findServer()
		if err == nil {
			report, err = api.Local(stateDir).Reload(cmd.Context(), options)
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

func newReloadOutcome(report api.ReloadReport, options api.ReloadOptions, err error) reloadOutcome {
	outcome := reloadOutcome{
		Applied: err == nil && !options.DryRun, DryRun: options.DryRun,
		Changes: append([]string{}, report.Changes...), Warnings: append([]string{}, report.Warnings...),
	}
	if err != nil {
		outcome.Error = err.Error()
	}
	return outcome
}

func printReload(cmd *cobra.Command, report api.ReloadReport, options api.ReloadOptions) {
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
