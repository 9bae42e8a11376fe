package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// chapFiles are the files of --chap-file and --target-chap-file. Either may be empty.
type chapFiles struct{ CHAP, TargetCHAP string }

// read returns what the files hold now.
func (f chapFiles) read() (chap, targetCHAP initiator.Credentials, err error) {
	chap, err = readCredentials("--chap-file", f.CHAP)
	targetCHAP, targetErr := readCredentials("--target-chap-file", f.TargetCHAP)
	return chap, targetCHAP, cmp.Or(err, targetErr)
}

// lasting returns those of the files that can be read again, by any process and from any folder.
func (f chapFiles) lasting() chapFiles {
	return chapFiles{lastingPath(f.CHAP), lastingPath(f.TargetCHAP)}
}

// renewer returns the function for [initiator.Options.RenewCHAP], or nil without a file.
func (f chapFiles) renewer() func() (chap, targetCHAP initiator.Credentials, err error) {
	if f == (chapFiles{}) {
		return nil
	}
	return f.read
}

// lastingPath returns nothing for a pipe or a descriptor such as /dev/stdin. It keeps links as they
// are, because replacing a link is one way to change a secret.
func lastingPath(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return ""
		}
		path = dir + "/" + path // Join would undo .. after a link.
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
