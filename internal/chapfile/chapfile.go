// Package chapfile reads the initiator's CHAP credentials from files, at first and again before each login,
// so that a secret can change while a disk is open. Errors name the flags of iser-init.
package chapfile

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// Files are the files of --chap-file and --target-chap-file. Either may be empty.
type Files struct{ CHAP, TargetCHAP string }

// Read returns what the files hold now.
func (f Files) Read() (chap, targetCHAP initiator.Credentials, err error) {
	chap, err = readCredentials("--chap-file", f.CHAP)
	targetCHAP, targetErr := readCredentials("--target-chap-file", f.TargetCHAP)
	return chap, targetCHAP, cmp.Or(err, targetErr)
}

// Rereadable returns those of the files that can be read again, by any process and from any folder.
func (f Files) Rereadable() Files {
	return Files{rereadablePath(f.CHAP), rereadablePath(f.TargetCHAP)}
}

// Renewer returns the function for [initiator.Options.RenewCHAP], or nil without a file.
func (f Files) Renewer() func() (chap, targetCHAP initiator.Credentials, err error) {
	if f == (Files{}) {
		return nil
	}
	return f.Read
}

// rereadablePath returns the absolute path of a regular file, and an empty string for a pipe or a descriptor
// such as /dev/stdin. It does not resolve links, because replacing a link is one way to change a secret.
func rereadablePath(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return ""
		}
		path = dir + "/" + path // filepath.Join would clean away a ".." that follows a link.
	}
	if path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/") {
		return ""
	}
	return path
}

func readCredentials(flag, path string) (initiator.Credentials, error) {
	if path == "" {
		return initiator.Credentials{}, nil
	}
	credentials, err := cli.ReadCredentials(path)
	if err != nil {
		return credentials, fmt.Errorf("%s: %w", flag, err)
	}
	return credentials, nil
}
