package migrate

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// section is a block of targets.conf, which is written like Apache's configuration.
type section struct {
	// values has each option's values in order, under its name in lower case.
	values map[string][]string
	// blocks is by kind, then by name. Blocks of the same kind and name are merged.
	blocks map[string]map[string]*section
}

func newSection() *section {
	return &section{values: make(map[string][]string), blocks: make(map[string]map[string]*section)}
}

func (s *section) block(kind, name string) *section {
	if s.blocks[kind] == nil {
		s.blocks[kind] = make(map[string]*section)
	}
	if s.blocks[kind][name] == nil {
		s.blocks[kind][name] = newSection()
	}
	return s.blocks[kind][name]
}

// take returns an option's values and removes them, so that the options which remain are those that were not
// understood.
func (s *section) take(option string) []string {
	values := s.values[option]
	delete(s.values, option)
	return values
}

// maxIncludes stops a file that includes itself.
const maxIncludes = 4096

type tgtParser struct {
	im       *importer
	open     []openBlock
	includes int
	size     int
}

type openBlock struct {
	*section
	kind, where string
}

var (
	tgtComment   = regexp.MustCompile(`(^|[^\\])#.*|/\*.*\*/`)
	tgtStatement = regexp.MustCompile(`^([\w-]+)(?:[\s\pZ]*=[\s\pZ]*|[\s\pZ]+|$)(.*)$`)
	tgtEscape    = regexp.MustCompile(`\\([#"$\\])`)
)

func (im *importer) parseTGT(text string) (*section, error) {
	p := tgtParser{im: im, open: []openBlock{{section: newSection()}}}
	if err := p.file(im.path, text); err != nil {
		return nil, err
	}
	if last := p.open[len(p.open)-1]; len(p.open) > 1 {
		return nil, fmt.Errorf("%s: <%s> is never closed; add </%[2]s>", last.where, last.kind)
	}
	return p.open[0].section, nil
}

func (p *tgtParser) file(path, text string) error {
	var continued strings.Builder
	var inComment bool
	for i, line := range strings.Split(text+"\n", "\n") {
		if inComment {
			var ended bool
			_, line, ended = strings.Cut(line, "*/")
			inComment = !ended
		}
		line = strings.TrimSpace(tgtComment.ReplaceAllString(line, "$1"))
		if strings.HasPrefix(line, "/*") {
			inComment = true
			continue
		}
		line, more := strings.CutSuffix(line, `\`)
		continued.WriteString(line)
		if more || continued.Len() == 0 {
			continue
		}
		if err := p.statement(path, fmt.Sprintf("%s:%d", path, i+1), continued.String()); err != nil {
			return err
		}
		continued.Reset()
	}
	if inComment {
		return fmt.Errorf("%s: a comment is never closed; add */", path)
	}
	return nil
}

// statement parses one line. Its errors never quote the line, which may hold a secret.
func (p *tgtParser) statement(path, where, line string) error {
	current := p.open[len(p.open)-1]
	if kind, closes := strings.CutPrefix(line, "</"); closes {
		if len(p.open) == 1 || !strings.EqualFold(strings.Trim(kind, "> \t"), current.kind) {
			return fmt.Errorf("%s: this does not close the innermost open block; check the tags above it", where)
		}
		p.open = p.open[:len(p.open)-1]
		return nil
	}
	line, opens := strings.CutPrefix(line, "<")
	if opens {
		line = strings.TrimSpace(strings.TrimSuffix(line, ">"))
	}
	match := tgtStatement.FindStringSubmatch(line)
	if match == nil {
		return fmt.Errorf("%s: this is neither an option nor a block of targets.conf; give that, LIO's saveconfig.json or gotgt's config.json", where)
	}
	name, value := strings.ToLower(match[1]), strings.TrimSpace(match[2])
	if len(value) > 1 && value[0] == '"' && value[len(value)-1] == '"' {
		value = value[1 : len(value)-1]
	}
	value = tgtEscape.ReplaceAllString(value, "$1")
	switch {
	case opens:
		p.open = append(p.open, openBlock{current.block(name, value), name, where})
	case name == "include":
		return p.include(path, where, value)
	default:
		current.values[name] = append(current.values[name], value)
	}
	return nil
}

func (p *tgtParser) include(from, where, pattern string) error {
	if !filepath.IsAbs(pattern) {
		pattern = filepath.Join(filepath.Dir(from), pattern)
	}
	if info, err := os.Stat(pattern); err == nil && info.IsDir() {
		pattern = filepath.Join(pattern, "*")
	}
	paths, _ := filepath.Glob(pattern)
	paths = slices.DeleteFunc(paths, func(path string) bool {
		info, err := os.Stat(path)
		hidden := strings.HasPrefix(filepath.Base(path), ".") && path != pattern
		return hidden || err == nil && !info.Mode().IsRegular()
	})
	if !strings.ContainsAny(pattern, "*?[") && len(paths) == 0 { // It might have held access rules.
		return fmt.Errorf("%s: the included file %q does not exist; copy it there, or remove the line", where, pattern)
	}
	if len(paths) == 0 {
		if len(p.open) > 1 {
			return fmt.Errorf("%s: no file matches %q, which may hold this target's access; copy the files there, or remove the line", where, pattern)
		}
		p.im.note("%s: no file matches %q", where, pattern)
	}
	for _, path := range paths {
		text, err := config.ReadText(path)
		if err != nil {
			return fmt.Errorf("%s: %w", where, err)
		}
		p.includes, p.size = p.includes+1, p.size+len(text)
		if p.includes > maxIncludes || p.size > config.MaxText {
			return fmt.Errorf("%s: too much is included; check that no file includes itself", where)
		}
		if err := p.file(path, text); err != nil {
			return err
		}
	}
	return nil
}
