package migrate

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

// MoveSecrets writes each distinct secret to a new file in dir, and makes the configuration refer to the files. It
// never overwrites a file.
func MoveSecrets(c *config.Config, dir string) error {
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
