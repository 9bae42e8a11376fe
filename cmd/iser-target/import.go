package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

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
				if err := moveSecrets(&result.Config, secretsDir); err != nil {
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

// moveSecrets gives each distinct secret a file. It overwrites none.
func moveSecrets(c *config.Config, dir string) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	paths := map[string]string{"": ""}
	for _, auth := range c.Auths() {
		for _, secret := range []string{auth.Secret, auth.MutualSecret} {
			if _, written := paths[secret]; !written {
				paths[secret] = filepath.Join(dir, fmt.Sprintf("chap-%d", len(paths)))
				if err := writeSecret(paths[secret], secret); err != nil {
					return err
				}
			}
		}
		auth.SecretFile, auth.MutualSecretFile = paths[auth.Secret], paths[auth.MutualSecret]
		auth.Secret, auth.MutualSecret = "", ""
	}
	return nil
}

func writeSecret(path, secret string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("%w; give --secrets-dir a new folder", err)
	}
	_, err = fmt.Fprintln(file, secret)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if read, err := cli.ReadSecret(path); err != nil || read != secret {
		return fmt.Errorf("the secret for %s has spaces at an end, or a line break, so it must stay in the configuration; leave out --secrets-dir", path)
	}
	return nil
}
