package config

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/goiser/goiser/internal/storagefile"
)

// MaxText is the size of the largest configuration file that is read, whether ours or another target's.
const MaxText = 16 << 20

// ReadText reads a text file, whatever its byte-order mark and line ends.
func ReadText(path string) (string, error) {
	file, err := storagefile.Open(path, os.O_RDONLY, 0)
	if err != nil {
		return "", fmt.Errorf("%w; check the path", err)
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), MaxText+1))
	switch {
	case err != nil:
		return "", fmt.Errorf("%w; name a configuration file", err)
	case len(content) > MaxText:
		return "", fmt.Errorf("%s is over %d MiB; name a configuration file", path, MaxText>>20)
	case slices.Contains(content, 0):
		return "", fmt.Errorf("%s is not text; name a configuration file, saved as UTF-8", path)
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(content)), nil
}

// Load reads and checks a file. Its errors and warnings give the file, the line and the key.
func Load(path string, readlink Readlink) (*Plan, error) {
	config, file, err := read(path)
	if err != nil {
		return nil, err
	}
	plan, err := config.Plan(filepath.Dir(path), file, readlink)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err == nil && info.Mode()&0o004 != 0 && config.holdsSecrets() {
		plan.Warnings = append(plan.Warnings, fmt.Errorf("%s holds secrets that every user can read; chmod it to 600, or use secret_file", path))
	}
	return plan, nil
}

// StateDir returns the state directory that a file names, whether or not its secrets can be read.
func StateDir(path string) (string, error) {
	config, file, err := read(path)
	if err != nil {
		return "", err
	}
	plan, err := (&Config{StateDir: config.StateDir}).Plan(filepath.Dir(path), file, os.Readlink)
	if err != nil {
		return "", err
	}
	return plan.Server.StateDir, nil
}

func read(path string) (*Config, Origin, error) {
	text, err := ReadText(path)
	if err != nil {
		return nil, nil, err
	}
	file := &source{path: path, text: text}
	config, err := file.parse()
	return config, file, file.Explain(err)
}
