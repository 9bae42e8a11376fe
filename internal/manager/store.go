package manager

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/descriptors"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/imagefile"
	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/gotgt"
	"github.com/goiser/goiser/target/backend/rbd"
)

// store is the storage behind a disk, open or being opened.
type store struct {
	opened   config.Store
	opening  *call
	resizing *call // The latest, if there has been one.
	cutting  bool  // Whether that makes it smaller.

	// failedSize is a size to which the file could not be grown when it was opened. Failing to reach that size again
	// is only a warning.
	failedSize int64

	// The opening sets these. Read them only once it has ended.
	backend backend.Backend   // Nil if it has failed.
	found   fs.FileInfo       // Nil unless it has a path, and something was there.
	former  *diskstate.Former // Nil unless the opening has created its file.
	size    int64             // As last seen.
}

// stores are by name. One that could not be opened is left out.
type stores map[string]*store

// openStore starts to open a store. With create, it first creates its file.
func (c *change) openStore(wanted config.Store, create bool) *store {
	s, stateDir := &store{opened: wanted}, c.wanted.Server.StateDir
	s.opening = c.calls.start(wanted, nil, func() (err error) {
		if create {
			err = s.create(stateDir)
		}
		if err == nil {
			err = s.open(stateDir)
		}
		if err != nil {
			return errors.Join(err, s.undoCreate())
		}
		return nil
	})
	return s
}

func (s *store) open(stateDir string) error {
	if s.opened.HasPath() {
		s.found, _ = os.Stat(s.opened.Path) // Opening it gives the better error.
	}
	if err := cmp.Or(checkDescriptorsLeft(s.opened), checkBeforeOpening(s.opened, s.found, stateDir)); err != nil {
		return err
	}
	b, err := openBackend(s.opened)
	if err != nil {
		return err
	}
	if s.opened.HasPath() && s.found == nil { // It has not been checked.
		return errors.Join(fmt.Errorf("cannot serve %q: it appeared while being opened: try again", s.opened.Path), b.Close())
	}
	s.backend, s.size = b, b.Size()
	return nil
}

func checkDescriptorsLeft(wanted config.Store) error {
	if !wanted.HasPath() {
		return nil
	}
	if err := descriptors.CheckSpare(); err != nil {
		return fmt.Errorf("cannot serve %q: %w", wanted.Path, err)
	}
	return nil
}

// create makes the store's file, as a new disk. Whatever state an earlier file of that name has left is
// set aside, since hosts must not take the empty file for their disk.
func (s *store) create(stateDir string) error {
	err := imagefile.Create(s.opened.Path, s.opened.Size, func() (err error) {
		// An identity that has never had a file behind it stays, because hosts may have seen it already.
		unused, _ := target.IsNew(stateDir, target.Disk{Name: s.opened.Name})
		s.former, err = diskstate.SetAside(stateDir, s.opened.Name, unused)
		return err
	})
	if err == nil || errors.Is(err, fs.ErrExist) && s.former == nil {
		return nil
	}
	return creationError(s.opened, err)
}

func creationError(wanted config.Store, err error) error {
	remedy := "check that its folder exists, and that this user may write to it"
	if errors.Is(err, unix.EFBIG) {
		remedy = "give a size that its filesystem can hold"
	}
	return fmt.Errorf("cannot create %q: %w; %s", wanted.Path, storagefile.WithoutPath(err), remedy)
}

// undoCreate undoes create, if that has made a file.
func (s *store) undoCreate() error {
	former := s.former
	if former == nil {
		return nil
	}
	s.former = nil
	if err := os.Remove(s.opened.Path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err // The former identity must not return to a file that is still there.
	}
	return former.Restore()
}

func (s *store) isRegularFile() bool {
	return s.opened.Kind == config.File && s.found != nil && s.found.Mode().IsRegular()
}

func openBackend(store config.Store) (backend.Backend, error) {
	switch store.Kind {
	case config.Memory:
		return backend.NewMemory(store.Size)
	case config.Null:
		return backend.NewNull(store.Size), nil
	case config.RBD:
		options := store.Ceph
		options.ReadOnly = store.ReadOnly
		return rbd.Open(store.Path, options)
	case config.Gotgt:
		return gotgt.Open(store.GotgtStore, store.Path, gotgt.Options{ReadOnly: store.ReadOnly})
	case config.File:
	}
	return backend.OpenFile(store.Path, backend.FileOptions{ReadOnly: store.ReadOnly, Direct: store.Direct})
}

// close closes the backend. Run it through calls.start, so that it waits for the opening.
func (s *store) close() error {
	if s.backend == nil {
		return nil
	}
	if err := s.backend.Close(); err != nil {
		return fmt.Errorf("closing %q: %w", s.opened.Name, err)
	}
	return nil
}

func (s *store) file() *backend.File { return s.backend.(*backend.File) }
