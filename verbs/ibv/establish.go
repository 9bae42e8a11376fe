//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const (
	maxRetries = 7 // For a receiver that is not ready, this means for ever.
	// rnrDelay is the code for 0.64 ms. The connection manager's choice is 655 ms.
	rnrDelay = 12

	refusedRemedy = "check that the peer serves RDMA at that port, and not only TCP"
)

func (e *endpoint) Establish(ctx context.Context, offer verbs.Offer) error {
	step, run := "connect to", e.connect
	if e.requested {
		step, run = "accept", e.accept
	}
	err := e.checkOffer(offer)
	if err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = run(ctx, offer)
	}
	if err != nil {
		return fmt.Errorf("%s %s on %s: %w", step, e.remote, e.device.name, err)
	}
	e.established.Store(true)
	return nil
}

func (e *endpoint) checkOffer(offer verbs.Offer) error {
	switch limits := e.device.limits; {
	case e.queue == nil || e.queue.native == nil:
		return errors.New("create the queue pair first")
	case e.established.Load():
		return errors.New("it is established already")
	case len(offer.PrivateData) > math.MaxUint8:
		return fmt.Errorf("%d bytes of private data are too many", len(offer.PrivateData))
	case offer.ReadsOut < 0 || offer.ReadsOut > limits.MaxReadsOut || offer.ReadsIn < 0 || offer.ReadsIn > limits.MaxReadsIn:
		return fmt.Errorf("%d RDMA Reads out and %d in were offered; the device allows %d and %d",
			offer.ReadsOut, offer.ReadsIn, limits.MaxReadsOut, limits.MaxReadsIn)
	}
	return nil
}

// accept does not wait for the handshake's last message: the queue pair can send without it.
func (e *endpoint) accept(_ context.Context, offer verbs.Offer) error {
	offer.ReadsOut = min(offer.ReadsOut, e.peer.ReadsIn)
	if err := e.ready(offer); err != nil {
		return err
	}
	return e.present(offer, func(id *C.struct_rdma_cm_id, param *C.struct_rdma_conn_param) error {
		result, err := C.rdma_accept(id, param)
		return check(result, err)
	})
}

func (e *endpoint) connect(ctx context.Context, offer verbs.Offer) error {
	err := e.present(offer, func(id *C.struct_rdma_cm_id, param *C.struct_rdma_conn_param) error {
		result, err := C.rdma_connect(id, param)
		return check(result, err)
	})
	// Soft iWARP makes its TCP connection inside the call.
	for _, errno := range []error{unix.ECONNREFUSED, unix.ECONNRESET, unix.EHOSTUNREACH, unix.ETIMEDOUT} {
		if errors.Is(err, errno) {
			return refused(err)
		}
	}
	if err != nil {
		return err
	}
	event, err := e.await(ctx)
	switch {
	case errors.Is(err, context.DeadlineExceeded): // A peer that speaks only TCP may stay silent.
		return refused(err)
	case err != nil:
		return err
	case event.kind == C.RDMA_CM_EVENT_ESTABLISHED: // An iWARP driver readies the queue pair itself.
		e.peer = event.peer
		if e.device.siw { // Only siw reports a reply's depths from the peer's point of view.
			e.peer.ReadsIn, e.peer.ReadsOut = e.peer.ReadsOut, e.peer.ReadsIn
		}
		return nil
	case event.kind != C.RDMA_CM_EVENT_CONNECT_RESPONSE:
		return refused(event.cause())
	}
	e.peer = event.peer
	offer.ReadsOut = min(offer.ReadsOut, e.peer.ReadsIn)
	if err := e.ready(offer); err != nil {
		return err
	}
	return e.id.use(func(id *C.struct_rdma_cm_id) error {
		result, err := C.rdma_establish(id)
		return check(result, err)
	})
}

func refused(why error) error {
	return fmt.Errorf("%w (%w); %s", verbs.ErrRefused, why, refusedRemedy)
}

// present converts the offer to an rdma_conn_param, and calls send with it.
func (e *endpoint) present(offer verbs.Offer, send func(*C.struct_rdma_cm_id, *C.struct_rdma_conn_param) error) error {
	param := C.struct_rdma_conn_param{
		private_data_len:    C.uint8_t(len(offer.PrivateData)),
		responder_resources: C.uint8_t(offer.ReadsIn),
		initiator_depth:     C.uint8_t(offer.ReadsOut),
		retry_count:         maxRetries,
		rnr_retry_count:     maxRetries,
		qp_num:              e.queue.native.qp.qp_num,
	}
	if len(offer.PrivateData) > 0 {
		var pinner runtime.Pinner
		defer pinner.Unpin()
		param.private_data = unsafe.Pointer(&offer.PrivateData[0])
		pinner.Pin(param.private_data)
	}
	return e.id.use(func(id *C.struct_rdma_cm_id) error { return send(id, &param) })
}

// ready makes the queue pair able to send. It passes through the initial state again because the
// peer's rights are known only now.
func (e *endpoint) ready(offer verbs.Offer) error {
	return e.advance(e.queue.native.qp, offer, C.IBV_QPS_INIT, C.IBV_QPS_RTR, C.IBV_QPS_RTS)
}

// advance takes qp through states, with the attributes that the connection manager has for each.
func (e *endpoint) advance(qp *C.struct_ibv_qp, offer verbs.Offer, states ...C.enum_ibv_qp_state) error {
	return e.id.use(func(id *C.struct_rdma_cm_id) error {
		for _, state := range states {
			var mask C.int
			attr := C.struct_ibv_qp_attr{qp_state: state}
			if result, err := C.rdma_init_qp_attr(id, &attr, &mask); result != 0 {
				return fmt.Errorf("the connection is gone: %w", reason(err))
			}
			// The mask picks those that belong to this state.
			attr.min_rnr_timer = rnrDelay
			attr.max_dest_rd_atomic = C.uint8_t(offer.ReadsIn)
			attr.max_rd_atomic = C.uint8_t(offer.ReadsOut)
			if err := check(C.ibv_modify_qp(qp, &attr, mask), nil); err != nil {
				return fmt.Errorf("move the queue pair to state %d: %w", state, err)
			}
		}
		return nil
	})
}
