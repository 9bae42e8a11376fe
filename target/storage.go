package target

import (
	"reflect"
	"sync"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// storage is a backend's volume and queue. It lasts while any disk uses the backend, including disks that a
// reload is still opening or closing, so there is never a second volume on one backend.
type storage struct {
	backend backend.Backend
	queue   *ioq.Queue
	users   int // The table's lock guards this.
	// calls counts the server's own calls on it, such as FlushDisk, so that closing waits for them. Each is added
	// under the server's lock, while a served disk has this storage.
	calls sync.WaitGroup
}

// storageTable finds the storage of a backend. Its lock is never held across a call into one.
type storageTable struct {
	scheduler *ioq.Scheduler
	log       *zap.Logger

	mu        sync.Mutex
	byBackend map[backend.Backend]*storage
}

// identifiable reports whether a value can be compared with == and used as a map key without a panic.
func identifiable(value any) bool { return value != nil && reflect.ValueOf(value).Comparable() }

// same is == for interface values, except that values which cannot be compared are different.
func same[T comparable](a, b T) bool { return (any(a) == nil || identifiable(a)) && a == b }

// acquire returns a disk's storage, and whether it is new. Only then may it block.
func (t *storageTable) acquire(entry Disk) (st *storage, fresh bool, err error) {
	if st := t.use(entry.Backend, nil); st != nil {
		return st, false, nil
	}
	v, err := volume.Open(entry.Backend, t.log.With(zap.String("disk", entry.Name)))
	if err != nil {
		return nil, false, err
	}
	st = t.use(entry.Backend, v)
	return st, st.queue.Volume() == v, nil
}

// use adds a user to a backend's storage. If there is none, it makes one of v, unless that is nil.
func (t *storageTable) use(b backend.Backend, v *volume.Volume) (st *storage) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if identifiable(b) {
		st = t.byBackend[b]
	}
	switch {
	case st != nil:
		st.users++
	case v != nil:
		st = &storage{backend: b, queue: t.scheduler.Open(v), users: 1}
		if identifiable(b) {
			t.byBackend[b] = st
		}
	}
	return st
}

// release undoes acquire. For the last user it flushes, and waits until the backend has no call left.
func (t *storageTable) release(st *storage) error {
	t.mu.Lock()
	st.users--
	last := st.users == 0
	if last && identifiable(st.backend) {
		delete(t.byBackend, st.backend)
	}
	t.mu.Unlock()
	if last {
		st.calls.Wait()
		return st.queue.Close()
	}
	return nil
}
