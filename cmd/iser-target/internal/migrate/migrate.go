// Package migrate turns the configuration of LIO, tgt or gotgt into ours.
//
// Whatever cannot be carried over is left out, with a note. Where we cannot admit exactly the same
// initiators, we admit fewer.
package migrate

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/goiser/goiser/internal/config"
)

// Result is a configuration that passes its checks, and what differs from the original.
type Result struct {
	Config config.Config
	// Notes hold no secret.
	Notes []string
}

// importer collects the targets from another program's configuration.
type importer struct {
	path    string
	exports []export
	result  Result
	noted   map[string]bool
}

// export is a target as the other program describes it.
type export struct {
	name    string
	disks   []config.Disk
	grants  []grant
	portals portals
	rdma    bool
}

// grant is a rule whose LUNs are still numbers.
type grant struct {
	config.Rule
	luns     map[int]int  // From the LUN that the initiator sees to the target's; nil for all.
	readOnly map[int]bool // By the LUN that the initiator sees.
}

func (im *importer) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !im.noted[note] {
		im.noted[note] = true
		im.result.Notes = append(im.result.Notes, note)
	}
}

// Import converts the text of the file at path. With names, it takes only those targets.
func Import(path, text string, names []string) (*Result, error) {
	im := &importer{path: path, noted: make(map[string]bool), result: Result{Config: config.Config{Version: config.Version}}}
	if err := im.read(text); err != nil {
		return nil, err
	}
	for _, name := range names {
		if !slices.ContainsFunc(im.exports, func(e export) bool { return strings.EqualFold(e.name, name) }) {
			return nil, fmt.Errorf("%s does not serve a target %q; check the name", path, name)
		}
	}
	if names != nil {
		im.keepOnly(names)
	}
	im.shareWithReaders()
	im.assemble()
	if len(im.result.Config.Targets) > 0 {
		im.note("every disk has a new vendor and product name, and no reservations; check multipath and udev rules that match those")
		im.note("every disk has a new T10 vendor ID, so links in /dev/disk/by-id that hold the old vendor's name go away; those made from the NAA stay")
		im.note("every disk has a write cache and takes 1 MiB at a time by its Block Limits page; its storage decides on UNMAP and the rotation rate")
	}
	if err := verify(im.result.Config); err != nil {
		return nil, fmt.Errorf("%s cannot be carried over: %w", path, err)
	}
	return &im.result, nil
}

// keepOnly drops the other targets, and the notes about them.
func (im *importer) keepOnly(names []string) {
	dropped := map[string]bool{}
	for _, e := range im.exports {
		dropped[e.name] = !slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(e.name, name) })
	}
	im.exports = slices.DeleteFunc(im.exports, func(e export) bool { return dropped[e.name] })
	im.result.Notes = slices.DeleteFunc(im.result.Notes, func(note string) bool {
		subject, _, _ := strings.Cut(note, " ")
		return dropped[strings.TrimSuffix(subject, ":")]
	})
}

// noteTag adds a note if a portal group tag differs from the one that our server uses.
func (im *importer) noteTag(target string, tag int) {
	const ours = 1
	if tag != ours {
		im.note("%s: its portal group tag changes from %d to %d; let the initiators discover it again", target, tag, ours)
	}
}

var jsonStart = regexp.MustCompile(`^\s*[{\[]`)

func (im *importer) read(text string) error {
	if !jsonStart.MatchString(text) && fold(filepath.Ext(im.path)) != ".json" {
		return im.readTGT(text)
	}
	if !utf8.ValidString(text) { // The JSON decoder would silently change invalid bytes in paths and secrets.
		return fmt.Errorf("%s is not UTF-8, as JSON must be; save it as that", im.path)
	}
	var kind struct {
		Objects  json.RawMessage `json:"storage_objects"`
		Storages json.RawMessage `json:"storages"`
	}
	switch err := im.decodeJSON(text, &kind); {
	case err != nil:
		return err
	case kind.Objects != nil:
		return im.readLIO(text)
	case kind.Storages != nil:
		return im.readGotgt(text)
	}
	return im.unknownFormat()
}

func (im *importer) unknownFormat() error {
	return fmt.Errorf("%s describes no targets in a known form; give LIO's saveconfig.json, tgt's targets.conf or gotgt's config.json", im.path)
}

func (im *importer) decodeJSON(text string, into any) error {
	err := json.Unmarshal([]byte(text), into)
	line := func(offset int64) int { return 1 + strings.Count(text[:min(int(offset), len(text))], "\n") }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("%s:%d: %w; correct the JSON, or save it again", im.path, line(syntax.Offset), err)
	}
	if kind, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s:%d: %s cannot be a JSON %s; correct it, or save the file again", im.path, line(kind.Offset), cmp.Or(kind.Field, "the document"), kind.Value)
	}
	return err
}

// filePath makes a path absolute, so that it names the same file wherever the result is saved.
func (im *importer) filePath(path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	absolute, _ := filepath.Abs(filepath.Join(filepath.Dir(im.path), path))
	im.note("the path %q is relative, and is taken as %q; check it", path, absolute)
	return absolute
}
