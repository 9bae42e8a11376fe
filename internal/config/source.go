package config

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"sync"

	"github.com/BurntSushi/toml"
)

// Parse reads the text of a file, without checking what its values mean.
func Parse(text string) (*Config, error) { return (&source{text: text}).parse() }

// source is the text of a file.
type source struct {
	path, text string

	indexed sync.Once
	lines   lineIndex // It is built for the first error or warning.
}

// maxNesting bounds the depth of a file. The parser has no such limit, and its time and its stack grow with the
// depth.
const maxNesting = 500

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
	// Check the version first. A newer file may have unknown keys, and reporting those would hide the real cause.
	var config Config
	key, versioned := Key{"version"}, false
	for name, value := range document {
		if foldKey(name) == "version" {
			versioned = true
			if err := decode(key, value, reflect.ValueOf(&config.Version).Elem()); err != nil {
				return nil, err
			}
		}
	}
	switch {
	case !versioned:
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
	case strings.Contains(line, "\u00a0"):
		remedy = "the line has a no-break space, as text from a web page does; type a plain one"
	case strings.Contains(message, "UTF-8"):
		remedy = "save the file as UTF-8"
	case strings.Contains(message, "already"):
		remedy = "give each key once, and begin each portal, pool, token, target, disk and rule with a heading in [[double brackets]]"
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

func (s *source) lineOf(key Key) int {
	s.indexed.Do(func() { s.lines = indexLines(s.text) })
	return s.lines.of(key)
}
