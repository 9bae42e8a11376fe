package guides

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// A block is a fenced block of a guide, with the heading above it.
type block struct{ heading, language, text string }

// A guide is the blocks of a page, in order.
type guide []block

var (
	headingOrBlock = regexp.MustCompile("(?ms)^#+ ([^\n]*)$|^```(\\w*)\n(.*?)^```$")
	firstLine      = regexp.MustCompile(`^# On (?:the )?(\w+)(?: machines)?(?:, in (\S+))?\n`)
)

func read(t *testing.T, name string) (g guide) {
	page, err := os.ReadFile(filepath.Join(guest.Root(t), "docs/guides", name))
	rig.Check(t, err)
	var heading string
	for _, match := range headingOrBlock.FindAllStringSubmatch(string(page), -1) {
		if match[1] != "" {
			heading = match[1]
			continue
		}
		g = append(g, block{heading, match[2], match[3]})
	}
	return g
}

// cut returns the blocks before a heading, and those from there on.
func (g guide) cut(t *testing.T, heading string) (before, rest guide) {
	t.Helper()
	i := slices.IndexFunc(g, func(b block) bool { return b.heading == heading })
	if i < 0 {
		t.Fatalf("the guide has no block under %q", heading)
	}
	return g[:i], g[i:]
}

// without leaves out the blocks under a heading.
func (g guide) without(heading string) guide {
	return slices.DeleteFunc(slices.Clone(g), func(b block) bool { return b.heading == heading })
}

// follow does what the blocks say.
func (s *site) follow(g guide) {
	s.t.Helper()
	var output func() string
	for _, b := range g {
		where := firstLine.FindStringSubmatch(b.text)
		switch {
		case b.language == "text":
			s.expect(output, b.text)
		case where == nil && b.language == "sh":
			s.t.Fatalf("these commands do not say where they run:\n%s", b.text)
		case where == nil: // The block is only an illustration.
		case where[2] != "":
			s.machine(where[1]).run(fmt.Sprintf("install -Dm644 /dev/null %[1]s; cat >%[1]s <<'END'\n%sEND\n", where[2], b.text))
		case strings.HasSuffix(b.text, " &\n"):
			output = s.machine(where[1]).run(b.text + "await_server\n")
		default:
			output = s.machine(where[1]).run(b.text)
		}
	}
}

func (s *site) machine(name string) *machine {
	s.t.Helper()
	m := s.machines[name]
	if m == nil {
		s.t.Fatalf("the test has no machine %q", name)
	}
	return m
}

// expect waits until the output has each of the lines. Spacing does not count, and "..." stands for any text.
func (s *site) expect(output func() string, lines string) {
	s.t.Helper()
	for line := range strings.Lines(lines) {
		pattern := strings.Join(strings.Fields(regexp.QuoteMeta(line)), " +")
		pattern = regexp.MustCompile(`( \+)?\\\.\\\.\\\.( \+)?`).ReplaceAllString(pattern, ".*")
		want := regexp.MustCompile(pattern)
		rig.Eventually(s.t, fmt.Sprintf("the output has %q", line), func() bool { return want.MatchString(output()) })
	}
}
