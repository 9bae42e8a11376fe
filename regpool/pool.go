// Package regpool holds a connection's registered memory and its preallocated work requests, for the initiator and
// the target alike.
//
// [NewPlan] turns a device's limits into sizes. A [Pool] then builds every [Slot] once, with its requests already
// linked in pairs: an initiator's Bind to its Send, a target's Write to its Send and its Bind to its Read. An I/O
// patches a few fields, and [Pool.Flush] posts a whole turn's work in one call. Pass each completion to
// [Pool.Complete], and then call [Pool.Retire] for the slots that have finished.
//
// A Read, and a request that invalidates a key, is signalled and counts as done only on its own completion. Only
// some Sends and Writes are signalled, and one completion stands for those before it.
package regpool

import (
	"errors"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/verbs"
)

// signalEvery bounds the bytes moved between completions, so that the first of many large
// transfers is not reported only with the last.
const signalEvery = 128 << 10

// Pool is the slots of one queue pair. Only the goroutine that owns the queue pair may use it.
type Pool struct {
	qp     verbs.QueuePair
	domain verbs.Domain
	plan   Plan
	node   int

	login, headers, data *Memory

	large     Slot
	largeFree bool
	slots     []Slot
	free      []*Slot

	// What the next Flush posts.
	receives    []verbs.Receive
	chains      []verbs.Chain
	last        *verbs.Work // Its last Send or Write, or nil.
	unsignalled int

	// Chains that end in a Send or a Write are numbered from 1 as they are queued, and complete in
	// that order.
	inFlight           fifo.Queue[*Slot]
	retired, completed uint64
	// Slots whose Read or invalidation has completed since the last Retire.
	reported fifo.Queue[*Slot]
}

// New returns a pool that has only its large slot, which is all that a login needs. It places its memory on the
// given NUMA node, or anywhere if that is -1.
func New(qp verbs.QueuePair, domain verbs.Domain, plan Plan, node int) (*Pool, error) {
	p := &Pool{qp: qp, domain: domain, plan: plan, node: node, largeFree: true}
	var err error
	if p.login, err = Map(domain, MessageSize, node); err != nil {
		return nil, err
	}
	if err := p.large.build(p, 0, p.login.Span(p.login.bytes), nil); err != nil {
		return nil, errors.Join(err, p.login.Close())
	}
	return p, nil
}

// Build adds count ordinary slots, at most the plan's, which move data in and out of buffers. With
// no buffers they can only send their headers. The caller closes buffers after the pool.
func (p *Pool) Build(count int, buffers *Memory) (err error) {
	if p.headers, err = Map(p.domain, count*headerSize, p.node); err != nil {
		return err
	}
	p.data, p.slots = buffers, make([]Slot, count)
	for i := count - 1; i >= 0; i-- {
		header := p.headers.bytes[i*headerSize : (i+1)*headerSize]
		if err := p.slots[i].build(p, i+1, p.headers.Span(header), buffers); err != nil {
			return err
		}
		p.free = append(p.free, &p.slots[i])
	}
	p.inFlight.Reserve(2*count + 1)
	p.reported.Reserve(count)
	p.chains = append(make([]verbs.Chain, 0, 2*count+1), p.chains...)
	p.receives = append(make([]verbs.Receive, 0, p.plan.Receives), p.receives...)
	return nil
}

// Get takes an ordinary slot, or returns nil if all are in use.
func (p *Pool) Get() *Slot {
	n := len(p.free)
	if n == 0 {
		return nil
	}
	slot := p.free[n-1]
	p.free = p.free[:n-1]
	return slot
}

// GetLarge takes the one slot whose header holds [MessageSize] bytes, or returns nil if it is in use.
func (p *Pool) GetLarge() *Slot {
	if !p.largeFree {
		return nil
	}
	p.largeFree = false
	return &p.large
}

// Put takes back a slot that is neither busy nor open.
func (p *Pool) Put(slot *Slot) {
	switch {
	case slot.Busy() || slot.key != 0:
		panic("regpool: a slot was returned while the device or the peer could still use it")
	case slot == &p.large:
		p.largeFree = true
	default:
		p.free = append(p.free, slot)
	}
}

// Slot returns the slot with the given [Slot.Index], or nil if there is none.
func (p *Pool) Slot(index int) *Slot {
	switch {
	case index == 0:
		return &p.large
	case index > 0 && index <= len(p.slots):
		return &p.slots[index-1]
	}
	return nil
}

// Receive queues a receive for the next Flush, which posts it before any send. Its ID must be at
// least [FirstReceiveID].
func (p *Pool) Receive(receive verbs.Receive) { p.receives = append(p.receives, receive) }

// FirstReceiveID is above the ID of any request of a pool's.
const FirstReceiveID = 1 << 62

// firstSlotID plus a slot's index is the ID of that slot's Reads and invalidations.
const firstSlotID = 1 << 61

func (p *Pool) queue(slot *Slot, c chain, bytes int) {
	p.chains = append(p.chains, c.prepared)
	if c.reportsItself {
		slot.awaited++
	}
	if c.last == nil {
		return
	}
	slot.awaited++
	p.inFlight.Push(slot)
	p.last = c.last
	p.last.ID = p.retired + uint64(p.inFlight.Len())
	p.unsignalled += bytes
	p.last.Signal = p.unsignalled >= signalEvery
	if p.last.Signal {
		p.unsignalled = 0
	}
}

// Flush posts what has been queued. It signals the last Send or Write, so that all of them complete.
func (p *Pool) Flush() error {
	if len(p.chains) == 0 && len(p.receives) == 0 {
		return nil
	}
	if p.last != nil {
		p.last.Signal = true
		p.last, p.unsignalled = nil, 0
	}
	err := p.qp.Post(p.receives, p.chains)
	p.receives, p.chains = p.receives[:0], p.chains[:0]
	return err
}

// Complete records a completion. Call it for every completion whose ID is below [FirstReceiveID].
func (p *Pool) Complete(id uint64) {
	if id >= firstSlotID {
		p.reported.Push(p.Slot(int(id - firstSlotID)))
	} else {
		p.completed = id
	}
}

// Retire returns the next slot whose requests have all completed, or nil.
func (p *Pool) Retire() *Slot {
	for {
		var slot *Slot
		switch {
		case p.retired < p.completed:
			p.retired++
			slot = p.inFlight.Pop()
		case p.reported.Len() > 0:
			slot = p.reported.Pop()
		default:
			return nil
		}
		slot.awaited--
		if slot.awaited == 0 {
			return slot
		}
	}
}

// Close invalidates the keys that are still valid and frees the pool's memory. Close the queue pair first. It
// accepts nil.
func (p *Pool) Close() error {
	if p == nil {
		return nil
	}
	var err error
	for i := range p.slots {
		err = errors.Join(err, p.slots[i].deregister())
	}
	return errors.Join(err, p.headers.Close(), p.login.Close())
}
