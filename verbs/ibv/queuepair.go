//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

const (
	drainTimeout = 2 * time.Second
	drainPause   = 200 * time.Microsecond
	// entrySize is roughly how many bytes a driver pins for each queue entry. It is used only in error messages.
	entrySize = 128
)

// queuePair has the fields that Post and Poll use. The others are in setUp.
type queuePair struct {
	// These three are views of one mapping, and nil once it is gone.
	native   *C.struct_shim_queue
	receives []C.struct_shim_receive
	sends    []C.struct_shim_send

	requests []verbs.Request // The request behind each entry of sends.
	chains   []chain
	round    uint64 // Counts the calls of shim_post.
	fault    *fault
	ticks    tickClock
	wakeup   int // An epoll set of the completion channel and the fault's eventfd.

	*setUp
}

type setUp struct {
	endpoint *endpoint
	domain   *domain
	mapping  []byte
	channel  *C.struct_ibv_comp_channel
	windows  []*window
	clock    verbs.Clock
	grace    *time.Timer // It runs while a flush waits for its reason; see flushGrace.
}

func (e *endpoint) NewQueuePair(in verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	step := "create a queue pair on " + e.device.name
	d, ours := in.(*domain)
	switch limits := e.device.limits; {
	case !ours || d.device != e.device:
		return nil, fmt.Errorf("%s: the domain belongs to another device", step)
	case e.queue != nil:
		return nil, fmt.Errorf("%s: the endpoint has one already", step)
	case min(config.Sends, config.Receives, config.Prepared) < 0,
		max(config.Sends, config.Receives) >= limits.MaxRequests,
		config.Sends+config.Receives+2 > limits.MaxCompletions:
		return nil, fmt.Errorf("%s: %d sends and %d receives do not fit its limits of %d requests and %d completions",
			step, config.Sends, config.Receives, limits.MaxRequests, limits.MaxCompletions)
	}
	q := &queuePair{fault: &e.fault, wakeup: -1, setUp: &setUp{endpoint: e, domain: d}}
	if err := q.build(config); err != nil {
		_ = q.free()
		return nil, pinError(step, 2*(config.Sends+config.Receives)*entrySize, err)
	}
	e.queue = q
	return q, nil
}

func (q *queuePair) build(config verbs.QueueConfig) error {
	device := q.domain.device
	q.domain.mu.RLock()
	defer q.domain.mu.RUnlock()
	if q.domain.pd == nil {
		return net.ErrClosed
	}
	if err := q.allocate(config, device.limits.NUMANode); err != nil {
		return err
	}
	if err := q.openWakeup(); err != nil {
		return err
	}
	// Each work queue has a place for teardown's marker, and every request can complete in error.
	if err := q.createCQ(config.Sends+config.Receives+2, config.Timestamps); err != nil {
		return err
	}
	qp, err := C.ibv_create_qp(q.domain.pd, &C.struct_ibv_qp_init_attr{
		send_cq: q.native.cq,
		recv_cq: q.native.cq,
		qp_type: C.IBV_QPT_RC,
		cap: C.struct_ibv_qp_cap{
			max_send_wr:  C.uint32_t(config.Sends + 1),
			max_recv_wr:  C.uint32_t(config.Receives + 1),
			max_send_sge: C.uint32_t(min(2, device.limits.MaxSpans)),
			max_recv_sge: 1,
		},
	}) //nolint:gocritic // Flags code that cgo generates.
	if qp == nil && errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("it has no reliable connected queue pairs (%w); use another device, or iser+tcp://", err)
	} else if qp == nil {
		return reason(err)
	}
	q.native.qp = qp
	device.route(q.native, q.endpoint)
	return q.endpoint.advance(qp, verbs.Offer{}, C.IBV_QPS_INIT)
}

// allocate maps the data path's memory, on node if the kernel allows it.
func (q *queuePair) allocate(config verbs.QueueConfig, node int) (err error) {
	receivesAt := C.sizeof_struct_shim_queue
	sendsAt := receivesAt + config.Receives*C.sizeof_struct_shim_receive
	size := sendsAt + max(config.Prepared, 1)*C.sizeof_struct_shim_send
	q.mapping, err = arena.Map(size, node)
	if err != nil {
		return err
	}
	q.native = (*C.struct_shim_queue)(unsafe.Pointer(&q.mapping[0]))
	q.receives = unsafe.Slice((*C.struct_shim_receive)(unsafe.Pointer(&q.mapping[receivesAt])), config.Receives)
	q.sends = unsafe.Slice((*C.struct_shim_send)(unsafe.Pointer(&q.mapping[sendsAt])), config.Prepared)
	q.native.receives, q.native.receive_count = unsafe.SliceData(q.receives), C.uint32_t(config.Receives)
	q.native.type1_windows = C.bool(config.Type1Windows)
	q.requests = make([]verbs.Request, 0, config.Prepared)
	for i := range q.receives {
		q.receives[i].wr.wr_id, q.receives[i].wr.sg_list = C.SHIM_RECEIVE, &q.receives[i].sge
	}
	return nil
}

func (q *queuePair) openWakeup() error {
	channel, err := C.ibv_create_comp_channel(q.domain.device.context)
	if channel == nil {
		return reason(err)
	}
	q.channel = channel
	if err := unix.SetNonblock(int(channel.fd), true); err != nil {
		return err
	}
	eventFD, err := q.fault.openEventFD()
	if err != nil {
		return err
	}
	if q.wakeup, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	for _, fd := range []int{int(channel.fd), eventFD} {
		if err := unix.EpollCtl(q.wakeup, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			return err
		}
	}
	return nil
}

// createCQ makes the completion queue, for the device's way of polling.
func (q *queuePair) createCQ(size int, timestamps bool) (err error) {
	device, native := q.domain.device, q.native
	vector := rand.N(max(device.context.num_comp_vectors, 1)) // Spreads connections over interrupts.
	extended := device.description.Polling == ExtendedPolling
	if extended && timestamps && device.ticks.kHz != 0 {
		// A device may have a clock and yet not stamp completions.
		native.cq, _ = device.extendedCQ(size, q.channel, vector, C.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
	}
	stamped := native.cq != nil
	switch {
	case stamped:
	case extended:
		native.cq, err = device.extendedCQ(size, q.channel, vector, 0)
	default:
		native.cq, err = C.ibv_create_cq(device.context, C.int(size), nil, q.channel, vector)
		native.walk = C.SHIM_WALK_LEGACY
	}
	if native.cq == nil {
		return reason(err)
	}
	native.invalidated_flag = C.IBV_WC_WITH_INV
	if device.rxe { // rxe passes on the kernel's flags, in which these two bits are swapped.
		native.invalidated_flag |= C.IBV_WC_IP_CSUM_OK
	}
	if device.rxe && extended { // Its iterator corrupts the queue when a batch runs into the end.
		native.walk = C.SHIM_WALK_SINGLE
	}
	switch {
	case stamped && C.shim_anchor(native) == 0:
		native.clock, q.clock, q.ticks = C.SHIM_DEVICE_CLOCK, verbs.DeviceClock, device.ticks
	case timestamps:
		native.clock, q.clock = C.SHIM_SOFTWARE_CLOCK, verbs.SoftwareClock
	}
	return nil
}

func (q *queuePair) Clock() verbs.Clock { return q.clock }

func (q *queuePair) NewWindow() (verbs.Window, error) {
	if q.native == nil {
		return nil, errClosed
	}
	device := q.domain.device
	kind, limit := C.enum_ibv_mw_type(C.IBV_MW_TYPE_2), device.limits.MaxWindows
	if q.native.type1_windows {
		kind, limit = C.IBV_MW_TYPE_1, device.limits.MaxType1Windows
	}
	if limit == 0 {
		return nil, fmt.Errorf("allocate a type %d memory window on %s: %w", kind, device.name, errors.ErrUnsupported)
	}
	mw, err := C.ibv_alloc_mw(q.native.qp.pd, kind)
	if mw == nil {
		return nil, fmt.Errorf("allocate a memory window on %s: %w", device.name, reason(err))
	}
	w := &window{owner: q, mw: mw, initial: verbs.Key(mw.rkey), key: verbs.Key(mw.rkey)}
	q.windows = append(q.windows, w)
	return w, nil
}

func (q *queuePair) Close() error {
	if q.native == nil {
		return nil
	}
	if q.grace != nil {
		q.grace.Stop()
	}
	if q.endpoint.established.Load() {
		q.drain()
	}
	return q.free()
}

// drain disconnects, and waits until the device has finished with all that was posted.
func (q *queuePair) drain() {
	deadline := time.Now().Add(drainTimeout)
	if q.domain.device.iWARP {
		// Markers may never complete here. The driver flushes before it reports the end.
		q.endpoint.id.disconnect()
		select {
		case <-q.endpoint.finished:
		case <-time.After(drainTimeout):
		}
		return
	}
	// A marker is a request behind all others in its queue, so it is flushed last.
	markers := q.native.silent
	// Soft-RoCE flushes only those receives that precede the change of state.
	if C.shim_post(q.native, &C.struct_ibv_recv_wr{wr_id: C.SHIM_SILENT}, nil) == 0 { //nolint:gocritic // Flags code that cgo generates.
		markers++
	}
	stopped := C.ibv_modify_qp(q.native.qp, &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE) == 0
	q.endpoint.id.disconnect()
	if !stopped {
		return // The device is gone.
	}
	marker := C.struct_ibv_send_wr{wr_id: C.SHIM_SILENT, opcode: C.IBV_WR_RDMA_WRITE, send_flags: C.IBV_SEND_SIGNALED}
	if C.shim_post(q.native, nil, &marker) == 0 { //nolint:gocritic // Flags code that cgo generates.
		markers++
	}
	for C.shim_poll(q.native) >= 0 && q.native.silent != markers && time.Now().Before(deadline) {
		time.Sleep(drainPause)
	}
}

// free undoes as much of build as was done.
func (q *queuePair) free() error {
	if q.native == nil {
		return nil
	}
	var errs []error
	q.domain.device.route(q.native, nil)
	for _, w := range q.windows {
		errs = append(errs, freed("a memory window", C.ibv_dealloc_mw(w.mw)))
	}
	if q.native.qp != nil {
		errs = append(errs, freed("a queue pair", C.ibv_destroy_qp(q.native.qp)))
	}
	if q.native.cq != nil {
		errs = append(errs, freed("a completion queue", C.ibv_destroy_cq(q.native.cq)))
	}
	if q.channel != nil {
		errs = append(errs, freed("a completion channel", C.ibv_destroy_comp_channel(q.channel)))
	}
	if q.wakeup >= 0 {
		errs = append(errs, unix.Close(q.wakeup))
	}
	q.fault.closeEventFD()
	q.native, q.receives, q.sends = nil, nil, nil
	return cmp.Or(append(errs, arena.Unmap(q.mapping))...)
}
