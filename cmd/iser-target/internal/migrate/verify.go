package migrate

import (
	"fmt"
	"os"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

func verifyTarget(t config.Target) error {
	return verify(config.Config{Version: config.Version, Targets: []config.Target{t}})
}

// verify writes a configuration as TOML and loads it again, as the server will.
func verify(c config.Config) error {
	var text strings.Builder
	if err := c.Write(&text); err != nil {
		return err
	}
	parsed, err := config.Parse(text.String())
	if err == nil {
		_, err = parsed.Plan("/", unwritten{}, os.Readlink)
	}
	return unwritten{}.Explain(err)
}

// unwritten is the origin of a configuration that has no file yet.
type unwritten struct{}

func (unwritten) Explain(err error) error {
	if keyed, ok := err.(*config.Error); ok { //nolint:errorlint // A wrapped one has been explained.
		return fmt.Errorf("%s: %w", keyed.Key, keyed.Err)
	}
	return err
}
