//go:build ceph

package rbd

/*
#cgo LDFLAGS: -lrbd
#cgo noescape reap
#cgo nocallback reap
#include <stdbool.h>
#include <stdint.h>
#include <rbd/librbd.h>

enum { batch = 64 };

struct outcome {
	uintptr_t slot;
	ssize_t result;
};

static int start(rbd_image_t image, bool write, uint64_t offset, size_t length, char *data, uintptr_t slot) {
	rbd_completion_t c;
	int err = rbd_aio_create_completion((void *)slot, NULL, &c);
	if (err < 0)
		return err;
	err = write ? rbd_aio_write(image, offset, length, data, c) : rbd_aio_read(image, offset, length, data, c);
	if (err < 0)
		rbd_aio_release(c);
	return err;
}

static int reap(rbd_image_t image, struct outcome *out) {
	rbd_completion_t done[batch];
	int n = rbd_poll_io_events(image, done, batch);
	for (int i = 0; i < n; i++) {
		out[i] = (struct outcome){(uintptr_t)rbd_aio_get_arg(done[i]), rbd_aio_get_return_value(done[i])};
		rbd_aio_release(done[i]);
	}
	return n;
}
*/
import "C"

import (
	"io"
	"os"
	"reflect"
	"runtime"
	"sync"
	"time"
	"unsafe"

	librbd "github.com/ceph/go-ceph/rbd"
	"golang.org/x/sys/unix"
)

const maxInFlight = 128

// aio does reads and writes with librbd's asynchronous calls, which go-ceph lacks.
// A caller then waits as a goroutine; in a blocking call it would need a thread,
// and waking that costs a good part of what the request does.
type aio struct {
	image   C.rbd_image_t
	events  *os.File
	free    chan int // slots
	results [maxInFlight]chan int
	reaper  sync.WaitGroup
}

func newAIO(image *librbd.Image) (*aio, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	a := &aio{
		// The lock belongs to this very handle, which go-ceph does not give out.
		image:  C.rbd_image_t(reflect.ValueOf(image).Elem().FieldByName("image").UnsafePointer()),
		events: os.NewFile(uintptr(fd), "rbd completions"),
		free:   make(chan int, maxInFlight),
	}
	if code := C.rbd_set_image_notification(a.image, C.int(fd), C.EVENT_TYPE_EVENTFD); code < 0 {
		a.events.Close()
		return nil, fromCode(int(code))
	}
	for slot := range a.results {
		a.results[slot] = make(chan int, 1)
		a.free <- slot
	}
	a.reaper.Go(a.reap)
	return a, nil
}

func (a *aio) read(p []byte, off int64) (int, error) {
	n, err := a.transfer(false, p, off)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (a *aio) write(p []byte, off int64) error {
	_, err := a.transfer(true, p, off)
	return err
}

func (a *aio) transfer(write C.bool, p []byte, off int64) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	var pinner runtime.Pinner
	pinner.Pin(&p[0])
	defer pinner.Unpin()
	slot := <-a.free
	result := int(C.start(a.image, write, C.uint64_t(off), C.size_t(len(p)), (*C.char)(unsafe.Pointer(&p[0])), C.uintptr_t(slot)))
	if result >= 0 {
		result = <-a.results[slot]
	}
	a.free <- slot
	if result < 0 {
		return 0, fromCode(result)
	}
	return result, nil
}

func (a *aio) reap() {
	var count [8]byte
	var outcomes [C.batch]C.struct_outcome
	for {
		if _, err := a.events.Read(count[:]); err != nil {
			return
		}
		for n := len(outcomes); n == len(outcomes); {
			n = max(0, int(C.reap(a.image, &outcomes[0])))
			for _, o := range outcomes[:n] {
				a.results[o.slot] <- int(o.result)
			}
		}
	}
}

// stop ends the reaper. The descriptor stays open until the image is closed, since
// librbd signals a completion only after it has queued it.
func (a *aio) stop() {
	_ = a.events.SetReadDeadline(time.Now())
	a.reaper.Wait()
}
