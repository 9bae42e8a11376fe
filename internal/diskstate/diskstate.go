// Package diskstate locks a server's state directory, and names, removes and sets aside the files in which it
// keeps each disk's identity and reservations.
package diskstate

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/statefile"
)

// Kind is one of a disk's state files.
type Kind string

// The kinds of state.
const (
	Identity     Kind = "identity"
	Reservations Kind = "reservations"
)

// folder has the files of all disks.
const folder = "disks"

// formerSuffix ends the name of a file that has been set aside.
const formerSuffix = ".former"

// Path returns where a kind of state is kept for a disk, or nothing without a state directory. The
// hash tells disks apart; the rest of the name is for people.
func Path(dir, name string, kind Kind) string {
	if dir == "" {
		return ""
	}
	hash := sha256.Sum256([]byte(name))
	return filepath.Join(dir, folder, fmt.Sprintf("%.32s-%x.%s.json", url.PathEscape(filepath.Base(name)), hash[:12], kind))
}

// Remove durably removes a disk's state.
func Remove(dir, name string) error {
	return statefile.Remove(Path(dir, name, Reservations), Path(dir, name, Identity))
}

// RemoveUnfinished removes the temporary files of saves that a crash interrupted. No disk's state may change
// during the call.
func RemoveUnfinished(dir string) error {
	return statefile.RemoveUnfinished(filepath.Join(dir, folder))
}

// Lock opens and locks a state directory. Closing the returned file releases the lock.
func Lock(path string) (*os.File, error) {
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	var dir *os.File
	if err == nil {
		dir, err = os.Open(path)
	}
	if err == nil {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	if err == nil {
		return dir, nil
	}
	_ = dir.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("the state directory %q is in use by another server; stop that one, or give this one its own", path)
	}
	return nil, fmt.Errorf("open the state directory: %w; choose one that this user may write to", err)
}

// Former is a disk's state that has been set aside, so that a new disk can have its name.
type Former struct {
	dir, name string
	moved     map[Kind]bool
}

// SetAside durably renames a disk's state files, in place of any that were set aside before. With
// keepIdentity it leaves that file to the new disk. The result is never nil, and after an error it can
// still restore what was renamed.
func SetAside(dir, name string, keepIdentity bool) (*Former, error) {
	f := &Former{dir: dir, name: name, moved: map[Kind]bool{}}
	found := false
	for _, kind := range []Kind{Reservations, Identity} {
		if kind == Identity && keepIdentity {
			f.moved[kind] = false
			continue
		}
		path := Path(dir, name, kind)
		err := os.Rename(path, path+formerSuffix)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return f, fmt.Errorf("cannot set the former disk's state aside (%w): check that the state directory is writable", err)
		}
		f.moved[kind], found = err == nil, found || err == nil
	}
	if !found {
		return f, nil
	}
	return f, f.sync()
}

// IdentityFile returns where the former identity is now, or nothing if there was none.
func (f *Former) IdentityFile() string {
	if !f.moved[Identity] {
		return ""
	}
	return Path(f.dir, f.name, Identity) + formerSuffix
}

// Restore undoes SetAside, and removes any state that has been stored for the new disk.
func (f *Former) Restore() (err error) {
	for kind, moved := range f.moved {
		path := Path(f.dir, f.name, kind)
		if moved {
			err = errors.Join(err, os.Rename(path+formerSuffix, path), f.sync())
		} else if failure := os.Remove(path); !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (f *Former) sync() error {
	return statefile.SyncDir(filepath.Join(f.dir, folder))
}
