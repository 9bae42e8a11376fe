package serveflags

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// commandLine is the [config.Origin] of a configuration that was given as flags.
type commandLine struct{}

// Explain names the flag that stands for a key.
func (commandLine) Explain(err error) error {
	keyed, ok := errors.AsType[*config.Error](err)
	if !ok {
		return err
	}
	key := keyed.Key.String()
	if strings.HasPrefix(key, "pool") {
		return fmt.Errorf("--pool: %w", keyed.Err)
	}
	flag := strings.ReplaceAll(key[strings.LastIndex(key, ".")+1:], "_", "-")
	switch flag {
	case "", "target", "disk", "path", "lun": // The message names the disk.
		return keyed.Err
	case "allow":
		return fmt.Errorf("%w: give --allow with any, a network or a name, or give --chap-file", keyed.Err)
	case "portal":
		flag = "listen"
	case "transports":
		flag = "transport"
	case "name":
		flag = "iqn"
	case "initiator", "network":
		flag = "allow"
	case "user":
		flag = "chap-file"
	case "mutual-user":
		flag = "mutual-chap-file"
	}
	return fmt.Errorf("--%s: %w", flag, keyed.Err)
}
