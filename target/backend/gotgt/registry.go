package gotgt

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"syscall"

	"github.com/gostor/gotgt/pkg/api"
	"github.com/gostor/gotgt/pkg/scsi"
	_ "github.com/gostor/gotgt/pkg/scsi/backingstore" // registers "file" and "null"

	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target/backend"
)

// Open opens path with the store that is registered with gotgt as storeName. The
// store "file" is always there; a program adds others by importing their packages.
// With "file" it takes the locks that backend.OpenFile takes.
func Open(storeName, path string, options Options) (backend.Backend, error) {
	b, err := open(storeName, path, options)
	if err != nil {
		return nil, fmt.Errorf("cannot serve %q from the gotgt store %q: %w", path, storeName, err)
	}
	return b, nil
}

func open(storeName, path string, options Options) (backend.Backend, error) {
	store, err := scsi.NewBackingStore(storeName)
	if store == nil || err != nil {
		return nil, fmt.Errorf(`%w: name a store that this program has, such as "file"`, cmp.Or(err, errors.New("none is named")))
	}
	r := &registered{store: store, unit: &api.SCSILu{Path: path, Storage: store, BlockShift: api.DefaultBlockShift}}
	if storeName == "file" {
		if r.lock, err = lock(path, options.ReadOnly); err != nil {
			return nil, err
		}
	}
	if err := store.Open(r.unit, path); err != nil {
		return nil, errors.Join(err, r.unlock())
	}
	r.unit.Size = store.Size(r.unit)
	size := int64(r.unit.Size)
	options.Size = cmp.Or(options.Size, size)
	if options.Size <= 0 || options.Size > size {
		r.Close()
		return nil, fmt.Errorf("it has %d bytes: give it a size above zero, and ask for no more than that", r.unit.Size)
	}
	return Wrap(r, options)
}

// lock opens a file once more, to lock it, since the store keeps its own descriptor to itself.
func lock(path string, readOnly bool) (*os.File, error) {
	file, err := storagefile.Open(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // A pipe must not block the call.
	if err != nil {
		return nil, err
	}
	access := imagelock.Write
	if readOnly {
		access = imagelock.Read
	}
	// This store has always served the files of a filesystem without locks.
	if err := imagelock.Lock(file, access); errors.Is(err, imagelock.ErrInUse) {
		file.Close()
		return nil, fmt.Errorf("%w: stop the server, virtual machine or tool that has it", err)
	}
	return file, nil
}

// registered gives a BackingStore the form of a RemoteBackingStore.
type registered struct {
	store api.BackingStore
	unit  *api.SCSILu
	lock  *os.File // Nil unless the store is "file".
}

func (r *registered) ReadAt(p []byte, off int64) (int, error) {
	data, err := r.store.Read(off, int64(len(p)))
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	return copy(p, data), nil
}

func (r *registered) WriteAt(p []byte, off int64) (int, error) {
	// Under gotgt a store may keep what it is given.
	if err := r.store.Write(bytes.Clone(p), off); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (r *registered) Sync() (int, error) { return 0, r.store.DataSync(0, int64(r.unit.Size)) }

func (r *registered) Unmap(off, length int64) (int, error) {
	const most = math.MaxUint32/2 + 1 // a descriptor counts bytes in 32 bits
	var ranges []api.UnmapBlockDescriptor
	for end := off + length; off < end; off += most {
		ranges = append(ranges, api.UnmapBlockDescriptor{Offset: uint64(off), TL: uint32(min(most, end-off))})
	}
	return 0, r.store.Unmap(ranges)
}

func (r *registered) Close() error { return errors.Join(r.store.Close(r.unit), r.unlock()) }

func (r *registered) unlock() error {
	if r.lock == nil {
		return nil
	}
	return r.lock.Close()
}
