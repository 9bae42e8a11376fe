//go:build rdma && cgo

package ibv

// #cgo noescape shim_post
// #cgo nocallback shim_post
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

var (
	errClosed   = fmt.Errorf("the queue pair is closed: %w", net.ErrClosed)
	errBadChain = errors.New("post work requests: a chain is unknown, or appears twice")
)

// chain is a run of places in a queue pair's sends.
type chain struct {
	first, end int
	round      uint64 // When it was last posted.
}

func (q *queuePair) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	first := len(q.requests)
	switch {
	case q.native == nil:
		return 0, errClosed
	case len(requests) == 0:
		return 0, errors.New("prepare work requests: there are none")
	case first+len(requests) > len(q.sends):
		return 0, fmt.Errorf("prepare work requests: more than the %d that the queue pair was made for", len(q.sends))
	}
	for i, request := range requests {
		send := &q.sends[first+i]
		*send = C.struct_shim_send{}
		if err := q.prepare(send, request); err != nil {
			return 0, fmt.Errorf("prepare work requests: %w", err)
		}
		if i > 0 {
			q.sends[first+i-1].wr.next = &send.wr
		}
	}
	q.requests = append(q.requests, requests...)
	q.chains = append(q.chains, chain{first: first, end: len(q.requests)})
	return verbs.Chain(len(q.chains) - 1), nil
}

// prepare fills in what never changes.
func (q *queuePair) prepare(send *C.struct_shim_send, request verbs.Request) error {
	wr := &send.wr
	wr.sg_list = &send.sge[0]
	if q.domain.device.siw {
		wr.send_flags = C.IBV_SEND_FENCE // Otherwise siw completes it ahead of earlier Reads.
	}
	switch r := request.(type) {
	case *verbs.Send: // Its opcode depends on its fields.
	case *verbs.Write:
		wr.opcode = C.IBV_WR_RDMA_WRITE
	case *verbs.Read:
		wr.opcode, wr.send_flags = C.IBV_WR_RDMA_READ, 0
	case *verbs.Invalidate:
		wr.opcode = C.IBV_WR_LOCAL_INV
		if q.domain.device.iWARP {
			wr.send_flags = C.IBV_SEND_FENCE // The key may be the sink of a Read in flight.
		}
	case *verbs.Bind:
		w, _ := r.Window.(*window)
		in, _ := r.Region.(*region)
		if w == nil || w.owner != q || in == nil || in.domain != q.domain || in.mr == nil {
			return errors.New("a Bind needs a window of this queue pair and a region of its domain")
		}
		wr.opcode = C.IBV_WR_BIND_MW
		bindOf(wr).mw, bindOf(wr).bind_info.mr = w.mw, in.mr
	default:
		return fmt.Errorf("%T is not a work request", request)
	}
	return nil
}

func (q *queuePair) Post(receives []verbs.Receive, chains []verbs.Chain) error {
	switch {
	case q.native == nil:
		return errClosed
	case int(q.native.receives_posted-q.native.receives_completed)+len(receives) > len(q.receives):
		return verbs.ErrQueueFull
	case len(receives) == 0 && len(chains) == 0:
		return nil
	}
	q.round++
	began := q.round
	firstReceive := q.linkReceives(receives)
	var head, tail *C.struct_ibv_send_wr
	for _, name := range chains {
		if int(name) >= len(q.chains) || q.chains[name].round >= began {
			return errBadChain
		}
		c := &q.chains[name]
		c.round = began
		if tail == nil {
			head = &q.sends[c.first].wr
		} else {
			tail.next = &q.sends[c.first].wr
		}
		for i := c.first; i < c.end; i++ {
			send := &q.sends[i]
			for !q.patch(send, q.requests[i]) {
				if err := q.submit(firstReceive, head, tail); err != nil {
					return err
				}
				q.round++
				firstReceive, head = nil, &send.wr
			}
			tail = &send.wr
		}
	}
	return q.submit(firstReceive, head, tail)
}

// linkReceives puts receives in the next places of the ring, and returns them as a list.
func (q *queuePair) linkReceives(receives []verbs.Receive) (head *C.struct_ibv_recv_wr) {
	first := uint64(q.native.receives_posted)
	q.native.receives_posted += C.uint64_t(len(receives))
	for i := len(receives) - 1; i >= 0; i-- {
		r := &q.receives[(first+uint64(i))%uint64(len(q.receives))]
		r.id, r.wr.next = C.uint64_t(receives[i].ID), head
		r.wr.num_sge = gather(&r.sge, &receives[i].To)
		head = &r.wr
	}
	return head
}

// patch copies a request's fields into its native form. It returns false if the requests before it
// must be submitted first.
func (q *queuePair) patch(send *C.struct_shim_send, request verbs.Request) bool {
	wr := &send.wr
	var work verbs.Work
	switch r := request.(type) {
	case *verbs.Send:
		work = r.Work
		wr.num_sge = gather(&send.sge[0], &r.Head)
		wr.num_sge += gather(&send.sge[wr.num_sge], &r.Tail)
		wr.opcode, *invalidatedBy(wr) = C.IBV_WR_SEND, r.Invalidate
		if r.Invalidate != 0 {
			wr.opcode = C.IBV_WR_SEND_WITH_INV
		}
	case *verbs.Write:
		work = r.Work
		wr.num_sge = gather(&send.sge[0], &r.From)
		setRemote(wr, r.To)
	case *verbs.Read:
		work = r.Work
		wr.num_sge = gather(&send.sge[0], &r.To)
		setRemote(wr, r.From)
	case *verbs.Invalidate:
		work = r.Work
		*invalidatedBy(wr) = r.Key
	case *verbs.Bind:
		// Drivers read the old key from the window while posting, and not all of them store the new
		// one. So one call can bind a window only once.
		w := r.Window.(*window)
		if w.round == q.round {
			return false
		}
		w.mw.rkey, w.key, w.round = C.uint32_t(w.key), r.Key, q.round
		work = r.Work
		bind := bindOf(wr)
		bind.rkey = C.uint32_t(r.Key)
		bind.bind_info.addr = C.uint64_t(verbs.Address(r.Bytes))
		bind.bind_info.length = C.uint64_t(len(r.Bytes))
		bind.bind_info.mw_access_flags = accessFlags(r.Access & (verbs.RemoteRead | verbs.RemoteWrite))
	}
	wr.wr_id = C.uint64_t(work.ID)
	wr.send_flags &^= C.IBV_SEND_SIGNALED
	if work.Signal {
		wr.send_flags |= C.IBV_SEND_SIGNALED
	} else if q.domain.device.siw && lendsPages(send) {
		wr.wr_id, wr.send_flags = C.SHIM_SILENT, wr.send_flags|C.IBV_SEND_SIGNALED
	}
	return true
}

// lendsPages reports whether siw would pass an unsignalled request's pages to TCP without copying them. siw
// completes such a request at once, so later changes to the buffer would be sent.
func lendsPages(send *C.struct_shim_send) bool {
	const smallestPage = 4096
	var length C.uint32_t
	for _, span := range send.sge[:send.wr.num_sge] {
		length += span.length
	}
	return length >= smallestPage && send.wr.opcode != C.IBV_WR_RDMA_READ
}

// submit posts receives, and the requests from head to tail.
func (q *queuePair) submit(receives *C.struct_ibv_recv_wr, head, tail *C.struct_ibv_send_wr) error {
	var errno C.int
	if tail == nil {
		errno = C.shim_post(q.native, receives, nil)
	} else {
		next := tail.next
		tail.next = nil
		errno = C.shim_post(q.native, receives, head)
		tail.next = next
	}
	if errno == 0 {
		return nil
	}
	// cxgb4 refuses a post once the queue pair is in error. Its event says why it is.
	q.domain.device.takeEvents()
	if cause := q.fault.cause(); cause != nil {
		return cause
	}
	switch err := unix.Errno(errno); err {
	case unix.ENOMEM, unix.ENOSPC:
		return verbs.ErrQueueFull
	case unix.ENOTCONN:
		return verbs.ErrDisconnected
	default:
		return fmt.Errorf("post work requests on %s: %w", q.domain.device.name, err)
	}
}

// gather fills sge from span, and returns how many entries it used. It uses none for an empty span, because some
// devices read a length of zero as 2 GiB.
func gather(sge *C.struct_ibv_sge, span *verbs.Span) C.int {
	if len(span.Bytes) == 0 {
		return 0
	}
	sge.addr, sge.length, sge.lkey = C.uint64_t(verbs.Address(span.Bytes)), C.uint32_t(len(span.Bytes)), C.uint32_t(span.Key)
	return 1
}

// The rest reach into the unions of a send request.

func setRemote(wr *C.struct_ibv_send_wr, at verbs.Remote) {
	remote := (*C.shim_remote)(unsafe.Pointer(&wr.wr))
	remote.remote_addr, remote.rkey = C.uint64_t(at.Address), C.uint32_t(at.Key)
}

func invalidatedBy(wr *C.struct_ibv_send_wr) *verbs.Key {
	return (*verbs.Key)(unsafe.Pointer(&wr.anon0))
}

func bindOf(wr *C.struct_ibv_send_wr) *C.shim_bind {
	return (*C.shim_bind)(unsafe.Pointer(&wr.anon1))
}
