// Package volume wraps one open backend with the state that all of its users share: its size, its range locks,
// whether a flush has failed, and its health. Take a [Lock] on a range, read or write it, and unlock it.
//
// A Volume lives for as long as its backend is served. A reload never replaces it, so commands from
// before and after a reload exclude each other as any others do.
//
// Every call into the backend goes through this package. Any such call can block for ever, so no
// lock that another volume needs is held across one. A panic in one fails its volume alone.
package volume

import (
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
)

// Volume is an open backend. It is safe for concurrent use.
type Volume struct {
	capabilities
	properties backend.Properties
	id         string
	size       atomic.Int64

	locks   rangeLocks
	holds   holds
	flusher flusher
	health  health
	buffers sync.Pool

	log *zap.Logger
}

// capabilities are a backend and the optional interfaces that it has.
type capabilities struct {
	backend   backend.Backend
	file      *backend.File   // Nil for a file that is wrapped, since io_uring would bypass the wrapper.
	memory    *backend.Memory // Likewise.
	starter   backend.Starter
	tryReader backend.TryReader
	tryWriter backend.TryWriter
	durable   backend.DurableWriter
	discarder backend.Discarder
	zeroer    backend.Zeroer
	mapper    backend.Mapper
	repeater  backend.Repeater
	shared    backend.Shared
	checker   backend.Checker
}

// Open asks a backend about itself, and so may block. With a nil backend the volume is missing, and
// has no bytes.
func Open(b backend.Backend, log *zap.Logger) (*Volume, error) {
	v := &Volume{log: log}
	v.locks.init()
	v.flusher.changed.L = &v.flusher.mu
	v.health.idle.L = &v.health.mu
	v.buffers.New = func() any { return new(Buffer) }
	if b == nil {
		v.health.logged = Health{State: Missing, Reason: missingReason}
		return v, nil
	}
	v.health.logged.State = Ready
	err := v.Call(func() error {
		if describer, ok := b.(backend.Describer); ok {
			v.properties = describer.Properties()
		}
		if named, ok := b.(backend.Identifier); ok {
			v.id = named.ID()
		}
		v.size.Store(max(0, b.Size()))
		return nil
	})
	if err != nil {
		return nil, err
	}
	v.capabilities = capabilitiesOf(b, v.properties)
	return v, nil
}

func capabilitiesOf(b backend.Backend, properties backend.Properties) (a capabilities) {
	a.backend = b
	a.file, _ = b.(*backend.File)
	a.memory, _ = b.(*backend.Memory)
	a.starter, _ = b.(backend.Starter)
	a.tryReader, _ = b.(backend.TryReader)
	a.tryWriter, _ = b.(backend.TryWriter)
	a.durable, _ = b.(backend.DurableWriter)
	a.zeroer, _ = b.(backend.Zeroer)
	a.repeater, _ = b.(backend.Repeater)
	a.shared, _ = b.(backend.Shared)
	a.checker, _ = b.(backend.Checker)
	if !properties.FullyProvisioned {
		a.discarder, _ = b.(backend.Discarder)
	}
	if a.discarder != nil {
		a.mapper, _ = b.(backend.Mapper)
	}
	return a
}

// Properties returns what the backend said of itself when it was opened.
func (v *Volume) Properties() *backend.Properties { return &v.properties }

// ID returns the backend's own name for its storage, or nothing if it has none.
func (v *Volume) ID() string { return v.id }

// Missing reports whether the volume has no backend.
func (v *Volume) Missing() bool { return v.backend == nil }

// Thin reports whether the volume can give space back.
func (v *Volume) Thin() bool { return v.discarder != nil }

// Shared returns the backend if several servers share it, and otherwise nil. Use it inside Call.
func (v *Volume) Shared() backend.Shared { return v.shared }

// File returns the backend if it is a plain file or device, and otherwise nil.
func (v *Volume) File() *backend.File { return v.file }

// Cached reports whether the backend is memory, or a file or device behind the page cache.
func (v *Volume) Cached() bool { return v.memory != nil || v.file != nil && !v.properties.Uncached }

// Size returns the number of bytes that operations may touch.
func (v *Volume) Size() int64 { return v.size.Load() }

// Resize sets the size. Operations past a new end fail from now on. To wait for those that are
// already running, call Fence.
func (v *Volume) Resize(bytes int64) { v.size.Store(max(0, bytes)) }

// StorageSize asks the backend how large it is now. It returns zero if the backend cannot say.
func (v *Volume) StorageSize() (bytes int64) {
	if v.backend != nil {
		_ = v.Call(func() error { // After a panic the size stays zero.
			bytes = v.backend.Size()
			return nil
		})
	}
	return bytes
}

// Close flushes the volume, and returns when the backend has no call left. It leaves the backend open.
func (v *Volume) Close() error {
	err := v.Flush()
	v.health.awaitIdle()
	v.locks.await(func(*Lock) bool { return true }) // The lock of a View outlasts its command.
	return err
}
