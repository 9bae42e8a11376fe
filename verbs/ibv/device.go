//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

// device has a verbs context of its own. The one in a connection identifier is shared by the whole
// process, along with its asynchronous events, and is never closed.
type device struct {
	provider *provider
	users    int // Endpoints, listeners and domains.

	context         *C.struct_ibv_context
	name            string
	description     Description
	limits          verbs.Limits
	ticks           tickClock // Zero without timestamps.
	iWARP, rxe, siw bool

	events    *readable
	addresses *addressWatch
	watching  sync.WaitGroup

	mu     sync.Mutex                   // Held from taking an event to acknowledging it.
	owners map[unsafe.Pointer]*endpoint // By native queue pair and completion queue.
}

func openDevice(p *provider, native *C.struct_ibv_device, port C.uint8_t) (*device, error) {
	d := &device{provider: p, name: C.GoString(&native.name[0]), owners: make(map[unsafe.Pointer]*endpoint)}
	context, err := C.ibv_open_device(native)
	if context == nil {
		return nil, fmt.Errorf("open RDMA device %s: %w", d.name, reason(err))
	}
	d.context = context
	if err = d.query(port); err == nil {
		d.events, err = watch(int(context.async_fd))
	}
	if err != nil {
		C.ibv_close_device(context)
		return nil, fmt.Errorf("open RDMA device %s: %w", d.name, err)
	}
	d.addresses = newAddressWatch(d)
	d.watching.Go(d.addresses.run)
	d.watching.Go(func() { _ = d.events.until(d.takeEvents) })
	return d, nil
}

func (d *device) Name() string          { return d.name }
func (d *device) Limits() verbs.Limits  { return d.limits }
func (d *device) describe() Description { return d.description }

func (d *device) NewDomain() (verbs.Domain, error) {
	if !d.provider.retain(d) {
		return nil, fmt.Errorf("allocate a protection domain on %s: %w", d.name, net.ErrClosed)
	}
	pd, err := C.ibv_alloc_pd(d.context)
	if pd == nil {
		d.provider.release(d)
		return nil, fmt.Errorf("allocate a protection domain on %s: %w", d.name, reason(err))
	}
	return &domain{device: d, pd: pd}, nil
}

// route sends the asynchronous events of a queue pair to owner, or nowhere if that is nil.
func (d *device) route(q *C.struct_shim_queue, owner *endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, object := range []unsafe.Pointer{unsafe.Pointer(q.qp), unsafe.Pointer(q.cq)} {
		if owner == nil {
			delete(d.owners, object)
		} else {
			d.owners[object] = owner
		}
	}
}

// takeEvents handles the asynchronous events that are waiting. It returns true if the device is closed or has
// failed, so that no more will come.
func (d *device) takeEvents() (ended bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.context != nil {
		var event C.struct_ibv_async_event
		if result, err := C.ibv_get_async_event(d.context, &event); result != 0 {
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			d.failAll()
			break
		}
		d.dispatch(&event)
		C.ibv_ack_async_event(&event)
	}
	return true
}

func (d *device) dispatch(event *C.struct_ibv_async_event) {
	var status verbs.Status
	name := C.GoString(C.ibv_event_type_str(event.event_type))
	switch event.event_type {
	case C.IBV_EVENT_DEVICE_FATAL:
		d.failAll()
		return
	case C.IBV_EVENT_GID_CHANGE:
		d.addresses.check()
		return
	case C.IBV_EVENT_QP_ACCESS_ERR:
		status = verbs.RemoteAccess
	case C.IBV_EVENT_QP_REQ_ERR:
		status = verbs.RemoteInvalid
	case C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_CQ_ERR:
		status = verbs.Status(name)
	case C.IBV_EVENT_COMM_EST:
	default:
		return
	}
	switch owner := d.owners[*(*unsafe.Pointer)(unsafe.Pointer(&event.element))]; {
	case owner == nil:
	case event.event_type == C.IBV_EVENT_COMM_EST:
		owner.id.notifyEstablished()
	default:
		owner.fault.raise(&verbs.WorkError{Status: status, Detail: d.name + " reported: " + name})
	}
}

func (d *device) failAll() {
	for _, owner := range d.owners {
		owner.fault.raise(fmt.Errorf("%w: RDMA device %s failed or was removed; see the kernel's log", verbs.ErrDisconnected, d.name))
	}
}

func (d *device) close() {
	d.events.close()
	d.addresses.stop()
	d.watching.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	C.ibv_close_device(d.context)
	d.context = nil
}
