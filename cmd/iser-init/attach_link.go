package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const linkPrefix = "/dev/disk/by-id/goiser-"

func (a *attachment) link() string { return linkPrefix + a.name }

func (a *attachment) makeLink(device string) error {
	err := os.MkdirAll(filepath.Dir(a.link()), 0o755)
	if err == nil {
		err = renameio.Symlink("../../"+filepath.Base(device), a.link())
	}
	if err != nil {
		return fmt.Errorf("make the link %s: %w", a.link(), err)
	}
	return nil
}

// removeLink spares a link that an attachment in another state directory has taken over.
func (a *attachment) removeLink(device string) {
	if target, _ := os.Readlink(a.link()); filepath.Base(target) == filepath.Base(device) {
		_ = os.Remove(a.link())
	}
}
