//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

// cmID is an rdma_cm_id with its own event channel.
type cmID struct {
	channel *C.struct_rdma_event_channel
	events  *readable

	mu     sync.RWMutex // Keeps close from freeing native under a call that uses it.
	native *C.struct_rdma_cm_id
}

// cmEvent is the copy of an event that has been acknowledged.
type cmEvent struct {
	kind   C.enum_rdma_cm_event_type
	status int // A negative errno, or InfiniBand's reason for a rejection.
	// id is new, and the receiver's to destroy, if the event is a connection request.
	id   *C.struct_rdma_cm_id
	peer verbs.Offer
}

// newCMID takes over request from a listener's channel, or makes a new identifier if that is nil.
func newCMID(request *C.struct_rdma_cm_id) (*cmID, error) {
	var channel *C.struct_rdma_event_channel
	var err error
	discovering(func() { channel, err = C.rdma_create_event_channel() })
	if channel == nil {
		if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("%w with a connection manager: check `rdma link`, and run `modprobe rdma_ucm`", verbs.ErrNoDevice)
		}
		return nil, fmt.Errorf("open the RDMA connection manager: %w", reason(err))
	}
	events, err := watch(int(channel.fd))
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	var result C.int
	native := request
	if request != nil {
		result, err = C.rdma_migrate_id(request, channel)
	} else {
		result, err = C.rdma_create_id(channel, &native, nil, C.RDMA_PS_TCP) //nolint:gocritic // Flags code that cgo generates.
	}
	if result != 0 {
		events.close()
		C.rdma_destroy_event_channel(channel)
		return nil, fmt.Errorf("set up an RDMA connection identifier: %w", reason(err))
	}
	return &cmID{channel: channel, events: events, native: native}, nil
}

// bindCMID returns a new identifier with a local address, and so on the device that has it now.
func bindCMID(addr netip.AddrPort) (*cmID, error) {
	local, err := toSockaddr(addr)
	if err != nil {
		return nil, err
	}
	id, err := newCMID(nil)
	if err != nil {
		return nil, err
	}
	var result C.int
	discovering(func() { result, err = C.rdma_bind_addr(id.native, local) })
	if result == 0 {
		return id, nil
	}
	id.close()
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) {
		return nil, fmt.Errorf("%w has that address (%w); %s", verbs.ErrNoDevice, err, deviceRemedy)
	}
	return nil, reason(err)
}

// use calls f with the identifier, unless that is closed.
func (c *cmID) use(f func(id *C.struct_rdma_cm_id) error) error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.native == nil {
		return net.ErrClosed
	}
	return f(c.native)
}

// next waits for an event.
func (c *cmID) next() (event cmEvent, err error) {
	if closed := c.events.until(func() bool {
		event, err = c.take()
		return !errors.Is(err, unix.EAGAIN)
	}); closed != nil {
		return cmEvent{}, closed
	}
	return event, err
}

// take returns an event that is waiting, or EAGAIN.
func (c *cmID) take() (cmEvent, error) {
	var native *C.struct_rdma_cm_event
	var result C.int
	var err error
	discovering(func() { result, err = C.rdma_get_cm_event(c.channel, &native) }) //nolint:gocritic // Flags code that cgo generates.
	if result != 0 {
		return cmEvent{}, reason(err)
	}
	defer C.rdma_ack_cm_event(native)
	if native.event == C.RDMA_CM_EVENT_DEVICE_REMOVAL && native.id.verbs != nil {
		detachContext(native.id.verbs)
	}
	// librdmacm reports the depths from our side's point of view, so swap them to get the peer's offer.
	param := (*C.struct_rdma_conn_param)(unsafe.Pointer(&native.param))
	return cmEvent{kind: native.event, status: int(native.status), id: native.id, peer: verbs.Offer{
		PrivateData: C.GoBytes(param.private_data, C.int(param.private_data_len)),
		ReadsOut:    int(param.responder_resources),
		ReadsIn:     int(param.initiator_depth),
	}}, nil
}

// detachContext detaches librdmacm's verbs context from a device that is being removed. The removal of a software device
// waits for every context to close, and librdmacm never closes that of the last device. librdmacm still owns the
// descriptors' numbers, so detachContext points them at /dev/null instead of closing them.
func detachContext(context *C.struct_ibv_context) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return // The removal waits for the process to end.
	}
	defer null.Close()
	for _, fd := range []C.int{context.async_fd, context.cmd_fd} {
		_ = unix.Dup3(int(null.Fd()), int(fd), unix.O_CLOEXEC) // Both are open.
	}
}

// notifyEstablished tells the connection manager that data has overtaken the handshake's last message.
func (c *cmID) notifyEstablished() {
	_ = c.use(func(id *C.struct_rdma_cm_id) error {
		C.rdma_notify(id, C.IBV_EVENT_COMM_EST) // Fails if that message has come by now.
		return nil
	})
}

// disconnect ends the connection, or answers the peer's disconnect request. It does nothing if there is no
// connection.
func (c *cmID) disconnect() {
	_ = c.use(func(id *C.struct_rdma_cm_id) error {
		C.rdma_disconnect(id)
		return nil
	})
}

// close may be called once.
func (c *cmID) close() {
	c.events.close()
	c.mu.Lock()
	defer c.mu.Unlock()
	// Take the remaining events, because one of them may be the device's removal.
	for event, err := c.take(); err == nil; event, err = c.take() {
		if event.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST {
			refuse(event.id)
		}
	}
	C.rdma_destroy_id(c.native)
	C.rdma_destroy_event_channel(c.channel)
	c.native = nil
}

func refuse(request *C.struct_rdma_cm_id) {
	C.rdma_reject(request, nil, 0)
	C.rdma_destroy_id(request)
}

// cause turns an unexpected event into an error.
func (e cmEvent) cause() error {
	switch {
	case e.status < 0:
		return unix.Errno(-e.status)
	case e.kind == C.RDMA_CM_EVENT_REJECTED:
		return fmt.Errorf("rejected with reason %d", e.status)
	default:
		return errors.New(C.GoString(C.rdma_event_str(e.kind)))
	}
}
