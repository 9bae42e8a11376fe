package inventory

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/statefile"
)

// folder is where the records of one kind are, under "inventory" in the state directory.
type folder string

const (
	imageFolder  folder = "images"
	hostFolder   folder = "hosts"
	exportFolder folder = "exports"
)

// recordID is a record's folder, and its file's name without the phase.
type recordID struct {
	folder folder
	name   string
}

// phase is the suffix of a record's file name. An object exists only while its record is live.
//
// An image's record is written as creating before the pool is touched, and renamed to live once the image is
// durable. It is renamed to deleting before the image is deleted, and removed afterwards. So the pool has no image
// without a record, and a deletion needs no room in the state directory.
type phase string

const (
	creating phase = ".creating"
	live     phase = ".json"
	deleting phase = ".deleting"
)

// store is the inventory's part of the state directory. A change that returns nil is durable.
type store struct {
	stateDir string

	mu     sync.RWMutex // Changes hold it for reading.
	closed bool
}

func (s *store) dir(f folder) string { return filepath.Join(s.stateDir, "inventory", string(f)) }

func (s *store) path(id recordID, p phase) string {
	return filepath.Join(s.dir(id.folder), id.name+string(p))
}

// close waits for the changes that have begun, and refuses later ones.
func (s *store) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
}

func (s *store) write(work func() error) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.closed {
		return errStopping
	}
	return work()
}

func (s *store) save(r record, p phase) error {
	return s.write(func() error { return statefile.Save(s.path(r.id(), p), recordVersion, r) })
}

// add saves the record of a new object. If that fails, it removes the file, so that no later start finds it.
func (s *store) add(r record, p phase) error {
	err := s.save(r, p)
	if err != nil {
		_ = s.remove(r.id(), p) // The first error is the one to report.
	}
	return err
}

// rename gives records of one folder another phase. If that fails, it tries to put them all back.
func (s *store) rename(from, to phase, ids ...recordID) error {
	return s.write(func() (err error) {
		for i := 0; i < len(ids) && err == nil; i++ {
			err = os.Rename(s.path(ids[i], from), s.path(ids[i], to))
		}
		if err == nil {
			err = statefile.SyncDir(s.dir(ids[0].folder))
		}
		if err == nil {
			return nil
		}
		for _, id := range ids {
			_ = os.Rename(s.path(id, to), s.path(id, from)) // The first error is the one to report.
		}
		return stateError(err)
	})
}

func (s *store) remove(id recordID, p phase) error {
	return s.write(func() error { return stateError(statefile.Remove(s.path(id, p))) })
}

// removeDiskState removes what the server stores under a disk's name, such as its reservations.
func (s *store) removeDiskState(name string) error {
	return s.write(func() error { return stateError(diskstate.Remove(s.stateDir, name)) })
}

// stateError adds a remedy to an error from the state directory. It returns nil for nil.
func stateError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot change the state directory (%w); check that it is writable and has space", err)
}

// found is a record's file, as a start finds it.
type found[R any] struct {
	id     recordID
	phase  phase
	record *R
	err    error // Why it cannot be read.
}

// loadAll reads a folder's records, and removes the files of saves that a crash has cut short.
func loadAll[R any, P interface {
	*R
	record
}](s *store, f folder) (all []found[R], err error) {
	_ = statefile.RemoveUnfinished(s.dir(f)) // They do no harm if they stay.
	entries, err := os.ReadDir(s.dir(f))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot read the state directory (%w); give this user access to it", err)
	}
	// The previous server may have been killed before it flushed a change. Flush it now, because a client that
	// repeats its request will be told that the change is made. An error means that the folder is absent or
	// read-only, and then it has no such change.
	_ = statefile.SyncDir(s.dir(f))
	for _, entry := range entries {
		p := phase(filepath.Ext(entry.Name()))
		if p != live && (f != imageFolder || p != creating && p != deleting) {
			continue
		}
		one := found[R]{id: recordID{f, strings.TrimSuffix(entry.Name(), string(p))}, phase: p, record: new(R)}
		path := s.path(one.id, p)
		one.err = statefile.Load(path, recordVersion, one.record)
		if one.err == nil && P(one.record).id() != one.id {
			one.err = fmt.Errorf("state file %q is that of another object: give it its own name back, or remove it", path)
		}
		all = append(all, one)
	}
	return all, nil
}
