//go:build ceph

package rbd

/*
#cgo LDFLAGS: -lrbd
#cgo nocallback start
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>
#include <rbd/librbd.h>

// report runs on a thread of librbd's, and writes an async.Outcome.
static void report(rbd_completion_t c, void *arg) {
	uint64_t to = (uintptr_t)arg;
	struct { uint32_t tag; int32_t result; } outcome = {to, rbd_aio_get_return_value(c)};
	rbd_aio_release(c);
	(void)!write(to >> 32, &outcome, sizeof outcome); // It has room, and stays open.
}

static int start(rbd_image_t image, bool writes, uint64_t offset, size_t length, uintptr_t data, uint64_t pipe, uint32_t tag) {
	_Static_assert(sizeof(void *) == sizeof(uint64_t), "the argument of report is two numbers");
	rbd_completion_t c;
	int err = rbd_aio_create_completion((void *)(pipe << 32 | tag), report, &c);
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
	"reflect"
	"unsafe"

	"github.com/goiser/goiser/target/internal/async"
)

// aio is a session's asynchronous calls, which go-ceph lacks.
type aio struct {
	image             C.rbd_image_t
	endRead, endWrite async.End
}

// newAIO takes a function that says whether what was just read is surely not stale.
func newAIO(s *session, fresh func() bool) aio {
	return aio{
		// The lock belongs to this very handle, which go-ceph does not give out.
		image: C.rbd_image_t(reflect.ValueOf(s.image).Elem().FieldByName("image").UnsafePointer()),
		endRead: func(result, length int) bool {
			s.users.Done()
			return result == length && fresh()
		},
		endWrite: func(result, _ int) bool {
			s.users.Done()
			return result >= 0
		},
	}
}

// Start implements async.Backend.
func (m *image) Start(t async.Transfer) async.End {
	s := m.enter()
	if s == nil {
		return nil
	}
	data := C.uintptr_t(uintptr(unsafe.Pointer(&t.Data[0])))
	switch {
	case C.start(s.aio.image, C.bool(t.Write), C.uint64_t(t.Offset), C.size_t(len(t.Data)), data, C.uint64_t(t.Pipe), C.uint32_t(t.Tag)) < 0:
		s.users.Done()
		return nil
	case t.Write:
		return s.aio.endWrite
	}
	return s.aio.endRead
}

// Start implements async.Backend.
func (g *gateway) Start(t async.Transfer) async.End {
	if !g.active.Load() {
		return nil
	}
	return g.image.Start(t)
}
