package statefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type record struct {
	Name string `json:"name"`
}

func (r record) Validate() error {
	if r.Name == "" {
		return errors.New("no name")
	}
	return nil
}

func TestSaveAndLoad(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "deeper", "record.json")
	var got record
	if err := Load(path, 1, &got); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("a missing file gives %v", err)
	}
	for _, name := range []string{"first", "second"} {
		if err := Save(path, 1, record{name}); err != nil {
			t.Fatal(err)
		}
		if err := Load(path, 2, &got); err != nil || got.Name != name {
			t.Fatalf("loaded %+v, %v; want %q", got, err, name)
		}
		if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
			t.Fatalf("the file is %v, %v", info, err)
		}
		if err := os.Chmod(path, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if entries, _ := os.ReadDir(filepath.Dir(path)); len(entries) != 1 {
		t.Errorf("the directory holds %v", entries)
	}
	if err := Save(filepath.Join(path, "under a file"), 1, got); err == nil {
		t.Error("saved under a file")
	}
}

func TestBadFilesAreRefusedByName(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record.json")
	for text, want := range map[string]string{
		``:                                         "damaged",
		`{"version":1,"state":{"name":"a"`:         "damaged",
		`{"state":{"name":"a"}}`:                   "damaged",
		`{"version":1}`:                            "damaged",
		`{"version":1,"state":null}`:               "damaged",
		`{"version":1,"state":{"name":""}}`:        "no name",
		`{"version":1,"state":{"name":"a","x":1}}`: "damaged",
		`{"version":1,"state":{"name":"a"}} junk`:  "damaged",
		`{"version":2,"state":[]}`:                 "newer program",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		err := Load(path, 1, new(record))
		if err == nil || errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v, want %q and the path", text, err, want)
		}
	}
}
