package cli

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/storagefile"
)

const maxSecretFile = 4096

// ReadSecret reads a file that holds a secret alone, on one line.
func ReadSecret(path string) (string, error) {
	lines, err := readLines(path)
	if err != nil {
		return "", err
	}
	if len(lines) != 1 {
		return "", fmt.Errorf("%s has %d lines of text; put the secret alone on one line", path, len(lines))
	}
	return lines[0], nil
}

// ReadCredentials reads a file that holds a user on one line and a secret on the next, or
// user%secret as in a URL.
func ReadCredentials(path string) (iscsi.Credentials, error) {
	lines, err := readLines(path)
	if err != nil {
		return iscsi.Credentials{}, err
	}
	if len(lines) == 1 {
		lines = strings.SplitN(lines[0], "%", 2)
	}
	if len(lines) != 2 || lines[0] == "" || lines[1] == "" {
		return iscsi.Credentials{}, fmt.Errorf("%s does not hold a user and a secret; put the user on one line and the secret on the next", path)
	}
	return iscsi.Credentials{User: lines[0], Secret: lines[1]}, nil
}

// readLines returns the lines that hold text, without what editors add around it.
func readLines(path string) ([]string, error) {
	file, err := storagefile.Open(path, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxSecretFile+1))
	if err != nil {
		return nil, err
	}
	text := strings.TrimPrefix(string(content), "\ufeff")
	switch {
	case len(content) > maxSecretFile:
		return nil, fmt.Errorf("%s is over %d bytes, too long for a secret; check the path", path, maxSecretFile)
	case strings.Contains(text, "\x00"):
		return nil, fmt.Errorf("%s is UTF-16 or not text; save it as UTF-8", path)
	}
	var lines []string
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\r' || r == '\n' }) {
		line = strings.TrimSpace(line)
		if line != "" {
			lines = append(lines, line)
		}
	}
	return lines, nil
}
