package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/doctor"
)

func discoverCommand() *cobra.Command {
	var conn connection
	var wantJSON bool
	cmd := &cobra.Command{
		Use:     "discover URL",
		Short:   "List the targets that a portal offers",
		Long:    "List the targets that a portal offers to this initiator, as lines of HOST:PORT,GROUP NAME.",
		Example: "  iser-init discover iser+tcp://host",
		Args:    cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			url, err := parseURL(args[0])
			if err != nil {
				return err
			}
			options, err := conn.options()
			if err != nil {
				return err
			}
			targets, err := doctor.Discover(cmd.Context(), url, args[0], options)
			if err != nil {
				return err
			}
			if wantJSON {
				return cli.WriteJSON(cmd.OutOrStdout(), targets)
			}
			var out strings.Builder
			for _, target := range targets {
				for _, portal := range target.Portals {
					fmt.Fprintln(&out, cli.Printable(fmt.Sprintf("%s,%d %s", portal.Address, portal.GroupTag, target.Name)))
				}
			}
			_, err = io.WriteString(cmd.OutOrStdout(), out.String())
			return err
		},
	}
	cmd.Flags().BoolVar(&wantJSON, "json", false, "print JSON")
	conn.addLoginFlags(cmd)
	return cmd
}
