package main

import (
	"bytes"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/migrate"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

func importCommand() *cobra.Command {
	var targets []string
	var secretsDir string
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Convert the configuration of LIO, tgt or gotgt",
		Long: `Read LIO's saveconfig.json, tgt's targets.conf or gotgt's config.json, and print a configuration
that serves the same disks: with the same names, LUNs and identities, and to no more initiators.

What could not be carried over is listed on standard error, and in comments at the top. The output
holds the CHAP secrets, unless --secrets-dir is given.`,
		Example: "  iser-target import --secrets-dir /etc/goiser/secrets /etc/target/saveconfig.json > /etc/goiser/target.toml",
		Args:    cli.Args("FILE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			text, err := config.ReadText(args[0])
			if err != nil {
				return err
			}
			result, err := migrate.Import(args[0], text, targets)
			if err != nil {
				return err
			}
			var out bytes.Buffer
			for _, note := range result.Notes {
				fmt.Fprintln(cmd.ErrOrStderr(), "note:", cli.Printable(note))
				fmt.Fprintln(&out, "#", cli.Printable(note))
			}
			if len(result.Config.Targets) == 0 {
				return fmt.Errorf("%s has no target that can be carried over; the notes say why", args[0])
			}
			if secretsDir != "" {
				if err := migrate.MoveSecrets(&result.Config, secretsDir); err != nil {
					return fmt.Errorf("cannot write the secrets: %w", err)
				}
			}
			out.WriteByte('\n')
			if err := result.Config.Write(&out); err != nil {
				return err
			}
			_, err = out.WriteTo(cmd.OutOrStdout())
			return err
		},
	}
	cmd.Flags().StringArrayVar(&targets, "target", nil, "take only the target with this `name`; may be repeated")
	cmd.Flags().StringVar(&secretsDir, "secrets-dir", "", "put the CHAP secrets in new files in this `folder`")
	return cmd
}
