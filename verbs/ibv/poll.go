//go:build rdma && cgo

package ibv

// #cgo noescape shim_poll
// #cgo nocallback shim_poll
// #include "shim.h"
import "C"

import (
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

// flushGrace is how long to wait, after a flushed completion, for the asynchronous event that gives the reason.
const flushGrace = time.Second

// Poll returns the shim's batch without a copy, so this fails to compile if the two layouts differ.
func _() {
	var c C.struct_shim_completion
	var g verbs.Completion
	var same [1]struct{}
	_ = same[unsafe.Sizeof(c)^unsafe.Sizeof(g)]
	_ = same[unsafe.Offsetof(c.time)^unsafe.Offsetof(g.Time)]
	_ = same[unsafe.Offsetof(c.length)^unsafe.Offsetof(g.Length)]
	_ = same[unsafe.Offsetof(c.invalidated)^unsafe.Offsetof(g.Invalidated)]
}

func (q *queuePair) Poll() ([]verbs.Completion, error) {
	native := q.native
	if native == nil {
		return nil, errClosed
	}
	// Read the cause before polling, so that every completion that preceded it is returned first.
	cause := q.fault.cause()
	n := C.shim_poll(native)
	switch {
	case n < 0 && cause != nil:
		return nil, cause
	case n < 0:
		return nil, fmt.Errorf("poll for completions on %s: %w", q.domain.device.name, unix.Errno(-n))
	case n == 0 && native.status != C.IBV_WC_SUCCESS:
		return nil, q.failure(cause)
	case n == 0:
		return nil, cause
	}
	batch := unsafe.Slice((*verbs.Completion)(unsafe.Pointer(&native.batch)), n)
	if native.clock == C.SHIM_DEVICE_CLOCK {
		for i := range batch {
			batch[i].Time = time.Duration(native.anchor_ns) + q.ticks.between(uint64(native.anchor_ticks), uint64(batch[i].Time))
		}
	}
	return batch, nil
}

// failure returns the error for a failed completion. For a flush, it returns nil while it waits for the event that
// gives the reason.
func (q *queuePair) failure(cause error) error {
	native, device := q.native, q.domain.device
	if native.status != C.IBV_WC_WR_FLUSH_ERR {
		return &verbs.WorkError{
			Status: statusOf(native.status),
			Detail: fmt.Sprintf("request %#x failed on %s (vendor code %#x)", native.failed_id, device.name, native.vendor_error),
		}
	}
	if cause != nil || q.grace != nil {
		return cause
	}
	unexplained := &verbs.WorkError{
		Status: "queue pair error",
		Detail: device.name + " gave no reason; suspect a Bind, an invalidation or the peer's access",
	}
	if device.rxe { // It raises no events.
		q.fault.raise(unexplained)
		return q.fault.cause()
	}
	fault := q.fault
	q.grace = time.AfterFunc(flushGrace, func() { fault.raise(unexplained) })
	return nil
}

func statusOf(status C.enum_ibv_wc_status) verbs.Status {
	switch status {
	case C.IBV_WC_LOC_PROT_ERR:
		return verbs.LocalProtection
	case C.IBV_WC_LOC_LEN_ERR:
		return verbs.LocalLength
	case C.IBV_WC_MW_BIND_ERR:
		return verbs.BindFailed
	case C.IBV_WC_REM_ACCESS_ERR:
		return verbs.RemoteAccess
	case C.IBV_WC_REM_INV_REQ_ERR:
		return verbs.RemoteInvalid
	case C.IBV_WC_REM_OP_ERR:
		return verbs.RemoteOperation
	case C.IBV_WC_RNR_RETRY_EXC_ERR:
		return verbs.NoReceive
	default:
		return verbs.Status(C.GoString(C.ibv_wc_status_str(status)))
	}
}

// Arm only sets a flag. The Poll that must follow arms the completion queue, which saves a cgo call.
func (q *queuePair) Arm() (verbs.Wakeup, error) {
	if q.native == nil {
		return verbs.Wakeup{}, errClosed
	}
	q.native.arm_next = true
	return verbs.Wakeup{FD: q.wakeup}, nil
}
