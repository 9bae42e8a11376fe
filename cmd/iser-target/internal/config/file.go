package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"sort"
	"strings"

	"github.com/BurntSushi/toml"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxText is the size of the largest file that is read, ours or a peer's.
const MaxText = 16 << 20

// maxNesting is a limit that the parser lacks: its time and its stack grow with the depth.
const maxNesting = 500

// ReadText reads a text file, whatever its byte-order mark and line ends.
func ReadText(path string) (string, error) {
	file, err := os.Open(path)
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
func Load(path string) (*Plan, error) {
	config, file, err := read(path)
	if err != nil {
		return nil, err
	}
	plan, err := config.Plan(filepath.Dir(path), file)
	if err != nil {
		return nil, err
	}
	holdsSecret := func(auth *Auth) bool { return auth.Secret != "" || auth.MutualSecret != "" }
	if info, err := os.Stat(path); err == nil && info.Mode()&0o004 != 0 && slices.ContainsFunc(config.Auths(), holdsSecret) {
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
	plan, err := (&Config{StateDir: config.StateDir}).Plan(filepath.Dir(path), file)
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

// Parse reads the text of a file, without checking what its values mean.
func Parse(text string) (*Config, error) { return (&source{text: text}).parse() }

// source is the text of a file.
type source struct{ path, text string }

// tooDeep returns the offset at which brackets and dotted keys pass maxNesting, or -1.
func tooDeep(text string) int {
	var brackets, dots int
	for i := range len(text) {
		switch text[i] {
		case '[', '{':
			brackets++
		case ']', '}':
			brackets = max(0, brackets-1)
		case '.':
			dots++
		case '\n', ',':
			dots = 0
		}
		if brackets+dots > maxNesting {
			return i
		}
	}
	return -1
}

func (s *source) parse() (*Config, error) {
	if at := tooDeep(s.text); at >= 0 {
		return nil, fmt.Errorf("%s:%d: nested more than %d deep; close the brackets, or shorten the key", s.path, s.lineAt(at), maxNesting)
	}
	var document map[string]any
	if _, err := toml.Decode(s.text, &document); err != nil {
		return nil, s.syntaxError(err)
	}
	// The version comes first: a newer file has keys that would be blamed in its place.
	var config Config
	key := Key{"version"}
	for name, value := range document {
		if foldKey(name) == "version" {
			if err := decode(key, value, reflect.ValueOf(&config.Version).Elem()); err != nil {
				return nil, err
			}
		}
	}
	switch {
	case !key.within(document):
		return nil, key.Errorf("is missing; begin the file with: version = %d", Version)
	case config.Version != Version:
		return nil, key.Errorf("is %d, and this program reads %d; correct it, or upgrade the program", config.Version, Version)
	}
	return &config, decode(nil, document, reflect.ValueOf(&config).Elem())
}

func (s *source) lineAt(offset int) int { return 1 + strings.Count(s.text[:offset], "\n") }

var mentionsSecret = regexp.MustCompile(`(?i)secret|passw`)

func (s *source) syntaxError(err error) error {
	syntax, ok := errors.AsType[toml.ParseError](err)
	if !ok {
		return fmt.Errorf("%s: %w", s.path, err)
	}
	number := s.lineAt(min(max(syntax.Position.Start, 0), len(s.text)))
	line := strings.Split(s.text, "\n")[number-1]
	message, remedy := syntax.Message, `write key = "text", with plain double quotes; numbers, true and false go bare`
	switch {
	case mentionsSecret.MatchString(line + syntax.LastKey): // The parser quotes what it found.
		message, remedy = "not valid TOML", "put the value in single quotes"
	case strings.Contains(message, "UTF-8"):
		remedy = "save the file as UTF-8"
	case strings.Contains(message, "already"):
		remedy = "give each key once, and begin each portal, target, disk and rule with a heading in [[double brackets]]"
	case strings.Contains(message, "escape"):
		remedy = "put a value that has a backslash in single quotes"
	}
	if syntax.LastKey != "" {
		message = syntax.LastKey + ": " + message
	}
	return fmt.Errorf("%s:%d: %s; %s", s.path, number, message, remedy)
}

// Explain implements [Origin].
func (s *source) Explain(err error) error {
	keyed, ok := errors.AsType[*Error](err)
	if !ok {
		return err
	}
	if len(keyed.Key) == 0 {
		return fmt.Errorf("%s: %w", s.path, keyed.Err)
	}
	return fmt.Errorf("%s:%d: %s: %w", s.path, s.lineOf(keyed.Key), keyed.Key, keyed.Err)
}

var statementStart = regexp.MustCompile(`(?m)^[ \t]*(\[|[^\s#{][^\n=]*=)`)

// lineOf finds the statement that brings a key into the file, or else the table that lacks it.
// The parser keeps no positions, so this bisects over ever longer beginnings of the file.
func (s *source) lineOf(key Key) int {
	starts := append(statementStart.FindAllStringIndex(s.text, -1), []int{len(s.text)})
	// through parses the statements up to the nth. A cut within a value is moved to its end.
	through := func(n int) (document map[string]any) {
		for _, next := range starts[n+1:] {
			if _, err := toml.Decode(s.text[:next[0]], &document); err == nil {
				break
			}
		}
		return document
	}
	count := len(starts) - 1
	for whole := through(count - 1); !key.within(whole); {
		key = key[:len(key)-1]
	}
	if len(key) == 0 {
		return 1
	}
	return s.lineAt(starts[sort.Search(count, func(n int) bool { return key.within(through(n)) })][0])
}
