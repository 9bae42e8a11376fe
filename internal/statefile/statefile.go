// Package statefile stores the small records that must outlive a process.
//
// A file is JSON, {"version": N, "state": ...}, readable by its owner alone. A
// crash at any point of Save leaves either the old record or the new one.
package statefile

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"

	"github.com/goiser/goiser/internal/storagefile"
)

type envelope struct {
	Version int             `json:"version"`
	State   json.RawMessage `json:"state"`
}

// Load reads the record at path into state, a pointer. It accepts versions from
// 1 to version, and calls state's Validate method if there is one. A missing
// file gives an error that is fs.ErrNotExist; after any other error the caller
// must not replace the file.
func Load(path string, version int, state any) error {
	text, err := storagefile.ReadFile(path)
	if err != nil {
		return fmt.Errorf("cannot read state: %w", err)
	}
	var file envelope
	err = json.Unmarshal(text, &file)
	if err == nil && file.Version > version {
		return fmt.Errorf("state file %q has version %d, and this program reads up to %d: use the newer program that wrote it",
			path, file.Version, version)
	}
	if err == nil {
		err = file.decode(state)
	}
	if err != nil {
		return fmt.Errorf("state file %q is damaged (%w): restore it from a backup, or remove it to start afresh", path, err)
	}
	return nil
}

func (e envelope) decode(state any) error {
	if e.Version < 1 || e.State == nil || string(e.State) == "null" {
		return errors.New("it lacks a version or a state")
	}
	decoder := json.NewDecoder(bytes.NewReader(e.State))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(state); err != nil {
		return err
	}
	if v, ok := state.(interface{ Validate() error }); ok {
		return v.Validate()
	}
	return nil
}

// Save replaces the record at path, creating its directory if need be. When it
// returns nil the record is durable.
func Save(path string, version int, state any) error {
	if err := save(path, version, state); err != nil {
		return fmt.Errorf("cannot save state file %q (%w): check that its directory is writable and has space", path, err)
	}
	return nil
}

func save(path string, version int, state any) error {
	record, err := json.Marshal(state)
	if err != nil {
		return err
	}
	text, err := json.MarshalIndent(envelope{version, record}, "", "  ")
	if err != nil {
		return err
	}
	dir := filepath.Dir(path)
	if err := makeDir(dir); err != nil {
		return err
	}
	if err := replace(path, append(text, '\n')); err != nil {
		return err
	}
	return SyncDir(dir)
}

// replace writes and flushes a temporary file, and renames it to path. It does not use renameio, which opens its
// file with os.OpenFile; package storagefile says why a server must not.
func replace(path string, text []byte) error {
	const mode = 0o600
	temporary := filepath.Join(filepath.Dir(path), fmt.Sprintf(".%s%d", filepath.Base(path), rand.Int64()))
	file, err := storagefile.Open(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_ = file.Chmod(mode) // This undoes the umask. A filesystem without modes refuses it, and can still hold the file.
	_, err = file.Write(text)
	err = cmp.Or(err, file.Sync(), file.Close())
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary) // The first error is the one to report.
	}
	return err
}

// Remove durably removes records, which must all be in one directory. It ignores those that do not exist.
func Remove(paths ...string) error {
	removed := false
	for _, path := range paths {
		err := os.Remove(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		removed = removed || err == nil
	}
	if !removed {
		return nil
	}
	return SyncDir(filepath.Dir(paths[0]))
}

// unfinishedName matches the temporary file that Save renames: a dot, the record's name, and a random number.
var unfinishedName = regexp.MustCompile(`^\..+\.[a-z]+\d+$`)

// RemoveUnfinished removes the temporary files that crashes during Save have left in a directory. A missing
// directory is no error. No Save may run in the directory during the call.
func RemoveUnfinished(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if unfinishedName.MatchString(entry.Name()) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// makeDir is like os.MkdirAll, and also makes each new directory durable.
func makeDir(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return SyncDir(parent)
}

// SyncDir makes the names in a directory durable.
func SyncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	return d.Sync()
}
