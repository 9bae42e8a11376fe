// Package gotgt serves the backing stores of gotgt (github.com/gostor/gotgt).
//
// Wrap takes a RemoteBackingStore, which reads straight into the target's
// buffers. Open takes a store from gotgt's registry, which costs a copy per I/O.
// Only the stores are used: SCSI and the transports are the target's own.
package gotgt

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"

	"github.com/gostor/gotgt/pkg/api"

	"github.com/goiser/goiser/target/backend"
)

// Options say how a store may be used.
type Options struct {
	// Size is the length in bytes. Wrap needs it. For Open it is optional, and at
	// most what the store reports.
	Size int64
	// ReadOnly makes the disk write protected.
	ReadOnly bool
	// Concurrent says that the store is safe for concurrent use. Otherwise it gets
	// one call at a time.
	Concurrent bool
	// Unmap passes discards on, and makes the disk thin provisioned. The disk
	// does not promise that unmapped blocks read as zeros, since no store does.
	Unmap bool
}

// Wrap returns a Backend on store. Closing it closes the store if that is an
// io.Closer.
func Wrap(store api.RemoteBackingStore, options Options) (backend.Backend, error) {
	if store == nil || options.Size <= 0 {
		return nil, errors.New("cannot serve a gotgt store: give the store, and its size in Options.Size")
	}
	return &adapter{store: store, options: options}, nil
}

type adapter struct {
	store   api.RemoteBackingStore
	options Options
	mu      sync.Mutex
}

// call makes one call on the store, about a range.
func (a *adapter) call(off, length int64, f func() (int, error)) (int, error) {
	if off < 0 || length < 0 || length > a.options.Size-off {
		return 0, fmt.Errorf("%d bytes at %d are outside a store of %d: %w", length, off, a.options.Size, syscall.EINVAL)
	}
	if !a.options.Concurrent {
		a.mu.Lock()
		defer a.mu.Unlock()
	}
	return f()
}

func (a *adapter) ReadAt(p []byte, off int64) (int, error) {
	// Stores are written for fresh buffers, and may skip their holes. Ours hold
	// another command's data.
	clear(p)
	n, err := a.call(off, int64(len(p)), func() (int, error) { return a.store.ReadAt(p, off) })
	if n != len(p) {
		return 0, cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return n, err
}

func (a *adapter) WriteAt(p []byte, off int64) (int, error) {
	if a.options.ReadOnly {
		return 0, syscall.EROFS
	}
	n, err := a.call(off, int64(len(p)), func() (int, error) { return a.store.WriteAt(p, off) })
	if n != len(p) {
		return 0, cmp.Or(err, io.ErrShortWrite)
	}
	return n, err
}

func (a *adapter) Sync() error {
	_, err := a.call(0, 0, a.store.Sync)
	return err
}

func (a *adapter) Discard(off, length int64) error {
	if !a.options.Unmap || a.options.ReadOnly {
		return errors.ErrUnsupported
	}
	_, err := a.call(off, length, func() (int, error) { return a.store.Unmap(off, length) })
	return err
}

func (a *adapter) Size() int64 { return a.options.Size }

func (a *adapter) Properties() backend.Properties {
	return backend.Properties{ReadOnly: a.options.ReadOnly, FullyProvisioned: !a.options.Unmap, DiscardKeepsData: true}
}

func (a *adapter) Close() error {
	if closer, ok := a.store.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}
