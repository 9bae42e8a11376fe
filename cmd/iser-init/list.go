package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/internal/cli"
)

func listCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "Show the attached disks and their paths",
		Args:  cli.Args(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			statuses, err := attachments().List(cmd.Context())
			if len(statuses) == 0 && os.Geteuid() != 0 {
				fmt.Fprintln(cmd.ErrOrStderr(), "only root sees the disks that root has attached")
			}
			if asJSON {
				return errors.Join(err, cli.WriteJSON(cmd.OutOrStdout(), statuses))
			}
			return errors.Join(err, listTable(cmd.OutOrStdout(), statuses))
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func listTable(out io.Writer, statuses []attach.Status) error {
	var notes strings.Builder
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "DEVICE\tNAME\tFRONTEND\tSIZE\tSTATE\tPATH\tRECONNECTS\tURL")
	for _, s := range statuses {
		size := "-"
		if s.Size > 0 {
			size = cli.Size(s.Size).Rounded()
		}
		start := fmt.Sprintf("%s\t%s\t%s\t%s\t%s", s.Device, cli.Printable(s.Name), s.Frontend, size, s.State)
		for _, p := range s.PathsByURL() {
			fmt.Fprintf(w, "%s\t%s\t%d\t%s\n", start, p.State, p.Reconnects, cli.Printable(p.URL))
			start = "\t\t\t\t"
			if p.Error != "" {
				fmt.Fprintf(&notes, "%s: %s\n", s.Device, cli.Printable(p.Error))
			}
		}
		if s.Advice != "" {
			fmt.Fprintf(&notes, "%s: %s\n", s.Device, cli.Printable(s.Advice))
		}
	}
	fmt.Fprint(w, notes.String())
	return w.Flush()
}
