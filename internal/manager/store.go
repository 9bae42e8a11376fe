package manager

import (
	"fmt"
	"os"

	"github.com/goiser/goiser/internal/config"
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

	// The opening sets these. Read them only once it has ended.
	backend backend.Backend // Nil if it has failed.
	regular bool            // Whether it is a regular file.
	size    int64           // As last seen.
}

// stores are by name. One whose file is missing is left out.
type stores map[string]*store

// openStore starts to open a store. With a size, it creates a file that does not exist.
func (m *Manager) openStore(wanted config.Store, createSize int64) *store {
	s := &store{opened: wanted}
	s.opening = m.calls.start(wanted, nil, func() error {
		b, err := openBackend(wanted, createSize)
		if err != nil {
			return err
		}
		if wanted.Kind == config.File {
			info, err := os.Stat(wanted.Path)
			s.regular = err == nil && info.Mode().IsRegular()
		}
		s.backend, s.size = b, b.Size()
		return nil
	})
	return s
}

func openBackend(store config.Store, createSize int64) (backend.Backend, error) {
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
	return backend.OpenFile(store.Path, backend.FileOptions{ReadOnly: store.ReadOnly, Direct: store.Direct, CreateSize: createSize})
}

// close is the work of a call, which therefore follows the opening.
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
