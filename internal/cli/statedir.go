package cli

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
)

// StateDir returns where a program keeps what must outlive it, unless told otherwise.
func StateDir() string {
	if dir, _, _ := strings.Cut(os.Getenv("STATE_DIRECTORY"), ":"); dir != "" {
		return dir
	}
	if os.Geteuid() == 0 {
		return "/var/lib/goiser"
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(os.Getenv("HOME"), ".local", "state")), "goiser")
}
