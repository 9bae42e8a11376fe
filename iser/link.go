// Package iser is the iSER datamover (RFC 7145) of both ends. An initiator connects with [Dial], and a target
// answers with an [Acceptor]. Every PDU is one Send. The target moves a read's data with RDMA Write and fetches a
// write's with RDMA Read, through a key that the initiator makes valid for that command alone.
//
// Most programs want packages target and initiator, which drive these datamovers.
package iser

import (
	"errors"
	"time"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// receiveStride keeps each receive buffer on its own cache lines.
const receiveStride = (regpool.MessageSize + 63) &^ 63

// link is what both ends have: a queue pair, its pool and its ring of receives.
type link struct {
	endpoint verbs.Endpoint
	domain   verbs.Domain
	plan     regpool.Plan
	node     int
	qp       verbs.QueuePair
	pool     *regpool.Pool
	events   iscsi.Events
	timed    bool // Whether completions carry a time.

	ring     []verbs.Span // Indexed by receive ID.
	mappings []*regpool.Memory
	arrived  fifo.Queue[arrival] // Messages that hold their receive until they are delivered.
	finished []*regpool.Slot     // Slots to release at the next Flush.
	failure  error               // An error from a method that cannot return one. The next Flush returns it.
}

type arrival struct {
	receive     int
	length      int
	invalidated verbs.Key
	time        time.Duration
}

// open makes the queue pair, and the pool with its login slot.
func (l *link) open(endpoint verbs.Endpoint, domain verbs.Domain, plan regpool.Plan) (err error) {
	l.domain, l.plan, l.node = domain, plan, endpoint.Device().Limits().NUMANode
	config := plan.QueueConfig()
	config.Timestamps = l.timed
	config.AnyReceive, config.PollsOnWake, config.GrowQueues = true, true, true
	qp, err := endpoint.NewQueuePair(domain, config)
	if err != nil {
		return err
	}
	l.qp = qp
	l.pool, err = regpool.New(qp, domain, plan, l.node)
	return err
}

// growRing posts receives until there are count. All have the same size, the login's too, so it
// does not matter which one a message lands in.
func (l *link) growRing(count int) error {
	if missing := count - len(l.ring); missing > 0 {
		memory, err := regpool.Map(l.domain, missing*receiveStride, l.node)
		if err != nil {
			return err
		}
		l.mappings = append(l.mappings, memory)
		for i := range missing {
			l.ring = append(l.ring, memory.Span(memory.Bytes()[i*receiveStride:][:regpool.MessageSize]))
			l.repost(len(l.ring) - 1)
		}
	}
	l.arrived.Reserve(count)
	return l.pool.Flush()
}

// repost queues a receive to be posted again. Flush posts it before the reply that lets the peer send more.
func (l *link) repost(receive int) {
	l.pool.Receive(verbs.Receive{ID: regpool.FirstReceiveID + uint64(receive), To: l.ring[receive]})
}

func (l *link) message(a arrival) []byte { return l.ring[a.receive].Bytes[:a.length] }

// pollCompletions polls one batch of completions. It passes those of our own requests to the pool, and queues the received
// messages.
func (l *link) pollCompletions() (progress bool, err error) {
	for c, err := range verbs.Completions(l.qp) {
		if err != nil {
			return false, err
		}
		if c.ID < regpool.FirstReceiveID {
			l.pool.Complete(c.ID)
		} else {
			l.arrived.Push(arrival{int(c.ID - regpool.FirstReceiveID), int(c.Length), c.Invalidated, c.Time})
		}
		progress = true
	}
	return progress, nil
}

func (l *link) Capacity() iscsi.Capacity {
	return iscsi.Capacity{Commands: l.plan.Commands, Spare: l.plan.Spare, Transfer: l.plan.Chunk}
}

// Wish keeps unsolicited data within one receive.
func (l *link) Wish(w *iscsi.Wishes) {
	w[iscsi.RDMAExtensions] = iscsi.Yes
	w[iscsi.HeaderDigest], w[iscsi.DataDigest] = iscsi.No, iscsi.No
	w[iscsi.FirstBurstLength] = iscsi.LoginSegment
	w[iscsi.InitiatorRecvDataSegmentLength] = iscsi.LoginSegment
	w[iscsi.TargetRecvDataSegmentLength] = iscsi.LoginSegment
}

func (l *link) take(large bool) (iscsi.Slot, bool) {
	var slot *regpool.Slot
	if large {
		slot = l.pool.GetLarge()
	} else {
		slot = l.pool.Get()
	}
	if slot == nil {
		return iscsi.NoSlot, false
	}
	return iscsi.Slot(slot.Index()), true
}

// compose copies a PDU into a slot's header, and returns its size. Only the echo of a NOP's data can be too long,
// and RFC 7143 allows that to be truncated.
func compose(slot *regpool.Slot, h *iscsi.Header, data []byte) int {
	message := slot.Header()
	n := copy(message[headersSize:], data)
	header{}.put(message, h, n)
	return headersSize + n
}

// invalidateKey starts to invalidate an idle slot's key, and reports whether the key is already invalid.
func (l *link) invalidateKey(slot *regpool.Slot) bool {
	if err := slot.Shut(); err != nil {
		l.fail(err)
		return false
	}
	return !slot.Busy()
}

func (l *link) fail(err error) {
	if l.failure == nil {
		l.failure = err
	}
}

func (l *link) Flush() (released bool, err error) {
	if l.failure != nil {
		return false, l.failure
	}
	if err := l.pool.Flush(); err != nil {
		return false, err
	}
	return l.release(), nil
}

// release hands back the finished slots, and reports whether there were any.
func (l *link) release() bool {
	released := len(l.finished) > 0
	for i := 0; i < len(l.finished); i++ { //nolint:intrange // An event may add more.
		slot := l.finished[i]
		l.pool.Put(slot)
		l.events.Released(iscsi.Slot(slot.Index()))
	}
	l.finished = l.finished[:0]
	return released
}

func (l *link) Arm() (reactor.Interest, error) {
	wakeup, err := l.qp.Arm()
	return reactor.Interest{FD: wakeup.FD, Readable: true, Writable: wakeup.Writable, Polled: !wakeup.Socket}, err
}

func (l *link) Trim() {}

// close frees what open and growRing made. It closes the queue pair first, so that the device no longer uses the
// memory.
func (l *link) close() error {
	if l.qp == nil {
		return nil
	}
	err := errors.Join(l.qp.Close(), l.pool.Close())
	for _, memory := range l.mappings {
		err = errors.Join(err, memory.Close())
	}
	return err
}
