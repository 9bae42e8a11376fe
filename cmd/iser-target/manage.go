package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/clientflags"
	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

// group returns a command that only holds others.
func group(use, short, long string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Long: long}
	cmd.AddCommand(commands...)
	return cmd
}

// withAPI gives cmd the flags that pick a server, and a RunE that calls ask and prints the answer, with show or as
// JSON.
func withAPI[T any](cmd *cobra.Command, ask func(context.Context, *api.Client, []string) (T, error), show func(io.Writer, T)) *cobra.Command {
	connect := clientflags.Add(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print the answer as JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, arg := range args {
			if arg == "" {
				return cli.Usagef("an argument is empty; give a name")
			}
		}
		client, err := connect()
		if err != nil {
			return err
		}
		defer client.Close()
		answer, err := ask(cmd.Context(), client, args)
		if refusal, ok := errors.AsType[*api.Error](err); ok && *asJSON {
			return cmp.Or(cli.WriteJSON(cmd.OutOrStdout(), refusal), err)
		}
		if err != nil {
			return err
		}
		for _, warning := range warningsOf(answer) {
			warn(cmd, warning)
		}
		if *asJSON {
			return cli.WriteJSON(cmd.OutOrStdout(), answer)
		}
		return display.Aligned(cmd.OutOrStdout(), func(w io.Writer) { show(w, answer) })
	}
	return cmd
}

func warningsOf(answer any) (warnings []string) {
	switch answer := answer.(type) {
	case api.Disk:
		return answer.Warnings
	case api.Host:
		return answer.Warnings
	case api.TakenSnapshots:
		return answer.Warnings
	case []api.Pool:
		for _, pool := range answer {
			if pool.Warning != "" {
				warnings = append(warnings, "pool "+pool.Name+": "+pool.Warning)
			}
		}
	case removal:
		if !answer.Existed {
			return []string{"there was no " + answer.what + ", so nothing was removed"}
		}
	}
	return warnings
}

// removal is the outcome of deleting something. Deleting what is absent succeeds, so that a script can
// be repeated. It gets a warning, since the name may be misspelt.
type removal struct {
	what    string
	Existed bool `json:"existed"`
}

// newRemoval tells whether the object existed from lookup, the error of fetching it just before the deletion.
func newRemoval(what string, lookup error) removal {
	refusal, ok := errors.AsType[*api.Error](lookup)
	return removal{what: what, Existed: !ok || refusal.Code != api.NotFound}
}

func showRemoval(w io.Writer, r removal) {
	if r.Existed {
		fmt.Fprintln(w, "removed the", cli.Printable(r.what))
	}
}

// limitFlags are --iops and --bandwidth.
type limitFlags struct {
	cmd       *cobra.Command
	iops      int64
	bandwidth cli.Size
}

func addLimitFlags(cmd *cobra.Command) *limitFlags {
	f := &limitFlags{cmd: cmd}
	cmd.Flags().Int64Var(&f.iops, "iops", 0, "allow this `number` of commands a second; 0 for no limit")
	cmd.Flags().Var(&f.bandwidth, "bandwidth", "allow this `size` of data a second; 0 for no limit")
	return f
}

// over returns the limit, with each part that has a flag replaced.
func (f *limitFlags) over(limit api.Limit) api.Limit {
	if f.cmd.Flags().Changed("iops") {
		limit.IOPS = f.iops
	}
	if f.cmd.Flags().Changed("bandwidth") {
		limit.Bandwidth = int64(f.bandwidth)
	}
	return limit
}

// change returns the change that the flags ask for. It is an error if neither flag was given.
func (f *limitFlags) change() (change api.LimitChange, err error) {
	if f.cmd.Flags().Changed("iops") {
		change.IOPS = &f.iops
	}
	if f.cmd.Flags().Changed("bandwidth") {
		change.Bandwidth = new(int64(f.bandwidth))
	}
	if change == (api.LimitChange{}) {
		err = cli.Usagef("no limit is given; give --iops, --bandwidth or both, with 0 to remove one")
	}
	return change, err
}
