package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/doctor"
)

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
		RunE: func(cmd *cobra.Command, args []string) error {
			switch flags := cmd.Flags(); {
			case flags.Changed(selfTestFlag) && len(args) > 0:
				return cli.Usagef("--self-test uses no remote disk; leave the URL out")
			case flags.Changed(selfTestFlag):
				return test.run(cmd, &conn)
			case flags.Changed("json") || flags.Changed("time"):
				return cli.Usagef("--json and --time are for the self-test; add --self-test ADDRESS, or leave them out")
			}
			var url string
			if len(args) == 1 {
				url = args[0]
				if _, err := parseURL(url); err != nil {
					return err
				}
			}
			options, err := conn.options()
			if err != nil {
				return err
			}
			return doctor.Run(cmd.Context(), url, options, func(f doctor.Finding) { printFinding(cmd.OutOrStdout(), f) })
		},
	}
	conn.addFlags(cmd, oneShotFailAfter)
	test.addFlags(cmd)
	return cmd
}

func printFinding(w io.Writer, f doctor.Finding) {
	const columns = "%-6s%-15s%s\n"
	switch f.Verdict {
	case doctor.Passed:
		fmt.Fprintf(w, columns, "ok", f.Step, cli.Printable(f.Detail))
	case doctor.Warned:
		fmt.Fprintf(w, columns, "note", f.Step, cli.Printable(f.Detail))
	case doctor.Failed:
		fmt.Fprintf(w, "FAIL  %s\n", f.Step)
	}
}
