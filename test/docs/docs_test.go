// Package docs checks that what the Markdown pages refer to exists. It needs no root and builds nothing.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock  = regexp.MustCompile("(?s)```.*?```")
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	link       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	notInSlug  = regexp.MustCompile(`[^\pL\pN _-]`)
	namedTest  = regexp.MustCompile("`((?:Test|Fuzz)[A-Z]\\w*)`")
	namedFile  = regexp.MustCompile("`([\\w/-]+/\\w+\\.go)`")
	definition = regexp.MustCompile(`(?m)^func ((?:Test|Fuzz)\w+)\(`)
)

// checkout is the repository's top folder.
func checkout() fs.FS { return os.DirFS("../..") }

// filesEndingIn lists the checkout's files with this ending, outside hidden folders and test data.
func filesEndingIn(t *testing.T, ending string) (names []string) {
	t.Helper()
	err := fs.WalkDir(checkout(), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "testdata"):
			return fs.SkipDir
		case strings.HasSuffix(name, ending):
			names = append(names, name)
		}
		return nil
	})
	if err != nil || len(names) == 0 {
		t.Fatalf("found no files that end in %s: %v", ending, err)
	}
	return names
}

// find returns the first group of each match in a file, outside its blocks of code if it is a page.
func find(t *testing.T, pattern *regexp.Regexp, name string) (found []string) {
	t.Helper()
	text, err := fs.ReadFile(checkout(), name)
	if err != nil {
		t.Fatal(err)
	}
	if path.Ext(name) == ".md" {
		text = codeBlock.ReplaceAll(text, nil)
	}
	for _, match := range pattern.FindAllSubmatch(text, -1) {
		found = append(found, string(match[1]))
	}
	return found
}

// hasAnchor reports whether a page has a heading to which GitHub gives this anchor.
func hasAnchor(t *testing.T, page, anchor string) bool {
	t.Helper()
	return slices.ContainsFunc(find(t, heading, page), func(title string) bool {
		return strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(title), ""), " ", "-") == anchor
	})
}

func TestLinksResolve(t *testing.T) {
	for _, page := range filesEndingIn(t, ".md") {
		for _, address := range find(t, link, page) {
			if strings.Contains(address, "://") {
				continue
			}
			relative, anchor, _ := strings.Cut(address, "#")
			file := page
			if relative != "" {
				file = path.Join(path.Dir(page), relative)
			}
			if _, err := fs.Stat(checkout(), file); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, address)
			} else if anchor != "" && !hasAnchor(t, file, anchor) {
				t.Errorf("%s links to %s, but that page has no such heading", page, address)
			}
		}
	}
}

func TestTheIndexListsEveryPage(t *testing.T) {
	listed := find(t, link, "docs/README.md")
	for _, page := range filesEndingIn(t, ".md") {
		if name, ok := strings.CutPrefix(page, "docs/"); ok && name != "README.md" && !slices.Contains(listed, name) {
			t.Errorf("docs/README.md does not list %s", name)
		}
	}
}

// The pages may shorten a path from the left, as in lun/decode.go.
func TestNamedSourceFilesExist(t *testing.T) {
	sources := filesEndingIn(t, ".go")
	for _, page := range filesEndingIn(t, ".md") {
		for _, name := range find(t, namedFile, page) {
			if !slices.ContainsFunc(sources, func(source string) bool { return strings.HasSuffix("/"+source, "/"+name) }) {
				t.Errorf("%s names %s, which does not exist", page, name)
			}
		}
	}
}

func TestNamedTestsExist(t *testing.T) {
	var defined []string
	for _, source := range filesEndingIn(t, "_test.go") {
		defined = append(defined, find(t, definition, source)...)
	}
	for _, page := range filesEndingIn(t, ".md") {
		for _, name := range find(t, namedTest, page) {
			if !slices.Contains(defined, name) {
				t.Errorf("%s names %s, which does not exist", page, name)
			}
		}
	}
}
