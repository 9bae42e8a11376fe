//go:build ceph

package rbd

/*
#cgo LDFLAGS: -lrbd
#include <stdbool.h>
#include <stdint.h>
#include <rbd/librbd.h>

extern void goiserTransferEnded(void *, ssize_t);

static inline void ended(rbd_completion_t c, void *slot) {
	ssize_t result = rbd_aio_get_return_value(c);
	rbd_aio_release(c);
	goiserTransferEnded(slot, result);
}

static inline int start(rbd_image_t image, bool writes, uint64_t offset, size_t length, uintptr_t data, uintptr_t slot) {
	rbd_completion_t c;
	int err = rbd_aio_create_completion((void *)slot, ended, &c);
	if (err < 0)
		return err;
	err = writes ? rbd_aio_write(image, offset, length, (char *)data, c) : rbd_aio_read(image, offset, length, (char *)data, c);
	if (err < 0)
		rbd_aio_release(c);
	return err;
}
*/
import "C"

import (
	"errors"
	"reflect"
	"runtime"
	"sync"
	"unsafe"

	"github.com/goiser/goiser/target/backend"
)

// errUnconfirmed makes the target repeat a read with ReadAt, which can check with the cluster that this gateway
// still has the lock.
var errUnconfirmed = errors.New("the read was short, or may be stale")

// aio is a session's asynchronous calls, which go-ceph lacks.
type aio struct {
	image C.rbd_image_t
	users *sync.WaitGroup
	fresh func() bool // whether what was just read is surely not stale

	mu     sync.Mutex
	free   []*aioSlot
	pinned runtime.Pinner // Every slot, since librbd keeps their addresses.
}

// aioSlot leads from a completion in librbd back to its transfer.
type aioSlot struct {
	aio      *aio
	transfer *backend.Transfer // The aio's lock guards this.
}

func newAIO(s *session, fresh func() bool) *aio {
	// This reads a private field of go-ceph, because no supported call will do. go-ceph has no asynchronous I/O
	// and does not export its rbd_image_t. A second handle from rbd_open could not write, since the exclusive
	// lock belongs to the handle that took it. The alternative is our own cgo for every librbd call in this
	// package. TestGoCephHasTheHandle fails if an upgrade of go-ceph changes the field.
	handle := reflect.ValueOf(s.image).Elem().FieldByName("image").UnsafePointer()
	return &aio{image: C.rbd_image_t(handle), users: &s.users, fresh: fresh}
}

// close must be called after the last transfer has ended. The receiver may be nil.
func (a *aio) close() {
	if a != nil {
		a.pinned.Unpin()
	}
}

func (a *aio) take(t *backend.Transfer) (slot *aioSlot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if last := len(a.free) - 1; last >= 0 {
		slot, a.free = a.free[last], a.free[:last]
	} else {
		slot = &aioSlot{aio: a}
		a.pinned.Pin(slot)
	}
	slot.transfer = t
	return slot
}

func (slot *aioSlot) release() (t *backend.Transfer) {
	a := slot.aio
	a.mu.Lock()
	defer a.mu.Unlock()
	t, slot.transfer, a.free = slot.transfer, nil, append(a.free, slot)
	return t
}

// Start implements backend.Starter. Every write is durable, since nothing is cached.
func (m *image) Start(t *backend.Transfer) bool {
	s := m.enter()
	if s == nil {
		return false
	}
	slot := s.aio.take(t)
	data, address := C.uintptr_t(uintptr(unsafe.Pointer(&t.Data[0]))), C.uintptr_t(uintptr(unsafe.Pointer(slot)))
	if C.start(s.aio.image, C.bool(t.Write), C.uint64_t(t.Offset), C.size_t(len(t.Data)), data, address) < 0 {
		slot.release()
		s.users.Done()
		return false
	}
	return true
}

// Start implements backend.Starter.
func (g *gateway) Start(t *backend.Transfer) bool { return g.active.Load() && g.image.Start(t) }

// goiserTransferEnded runs on a thread of librbd's.
//
//export goiserTransferEnded
func goiserTransferEnded(address unsafe.Pointer, result C.ssize_t) {
	slot := (*aioSlot)(address)
	a, t := slot.aio, slot.release()
	defer a.users.Done()
	switch {
	case result < 0:
		t.Complete(fromCode(int(result)))
	case !t.Write && (int(result) != len(t.Data) || !a.fresh()):
		t.Complete(errUnconfirmed)
	default:
		t.Complete(nil)
	}
}
