package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

func checkCommand() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Check a configuration file",
		Long: `Check a configuration file, and list the disks that it serves.

It reads the secrets and looks for the disks, but opens no disk and no port, so it is safe beside a
running server. A missing disk is a warning.`,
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
	plan, err := config.Load(file, os.Readlink)
	if err != nil {
		return err
	}
	for _, store := range plan.Stores {
		if store.Kind != config.File {
			continue
		}
		switch info, err := os.Stat(store.Path); {
		case errors.Is(err, fs.ErrNotExist):
			if !store.Create {
				plan.Warnings = append(plan.Warnings, store.Missing())
			}
		case err != nil:
			return plan.Explain(store.Errorf("path", "%w; correct the path, or run this as the server's user", err))
		case !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeDevice:
			return plan.Explain(store.Errorf("path", "%q cannot be served; name a file or a block device", store.Path))
		}
	}
	for _, warning := range plan.Warnings {
		warn(cmd, warning.Error())
	}
	out := cmd.OutOrStdout()
	for _, t := range plan.Server.Targets {
		for _, disk := range t.Disks {
			fmt.Fprintf(out, "%s LUN %d: %s\n", cli.Printable(t.Name), disk.LUN, cli.Printable(disk.Name))
		}
	}
	_, err = fmt.Fprintln(out, "the configuration is valid")
	return err
}

func warn(cmd *cobra.Command, warning string) {
	fmt.Fprintln(cmd.ErrOrStderr(), "warning:", cli.Printable(warning))
}
