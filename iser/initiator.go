package iser

import (
	"context"
	"errors"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// Initiator is the initiator's end of a connection.
type Initiator = iscsi.InitiatorMover

// DialOptions says what a connection is for.
type DialOptions struct {
	// Commands is how many should be in flight at once.
	Commands int
	// Strategy is how to open buffers to the target.
	Strategy regpool.Strategy
	// Buffers is the mapped memory that all commands' data lies in, or nil if there will be none.
	Buffers []byte
	// Timestamps asks for [Terms.Arrival].
	Timestamps bool
}

// Terms is what a connection has settled on.
type Terms struct {
	Plan regpool.Plan
	// RemoteInvalidation says that the target invalidates each command's key with its response.
	RemoteInvalidation bool
	// Arrival returns when the PDU that is being delivered arrived, by Clock.
	Arrival func() time.Duration
	Clock   verbs.Clock
	// NUMANode is the device's, or -1 if it has none.
	NUMANode int
}

// receiveShare bounds an initiator's receives to 1/receiveShare of the limit on locked memory.
const receiveShare = 4

type initiator struct {
	link
	buffers *regpool.Memory
	params  *iscsi.Params
	tasks   []initiatorTask
	// usedReceives lists the receives that responses have used. They are posted again together with the next request.
	usedReceives []int
	arrival      time.Duration
}

type initiatorTask struct {
	tag    uint32
	ending bool
}

// Dial connects a resolved endpoint to a target. It owns the endpoint, even when it fails.
func Dial(ctx context.Context, endpoint verbs.Endpoint, options DialOptions) (Initiator, Terms, error) {
	i := &initiator{link: link{endpoint: endpoint, timed: options.Timestamps}}
	if err := i.connect(ctx, options); err != nil {
		_ = i.Close() // The first error is the one to report.
		return nil, Terms{}, err
	}
	invalidation := i.plan.RemoteInvalidation && offersInvalidation(endpoint.Peer().PrivateData)
	arrival := func() time.Duration { return i.arrival }
	return i, Terms{Plan: i.plan, RemoteInvalidation: invalidation, Arrival: arrival, Clock: i.qp.Clock(), NUMANode: i.node}, nil
}

func (i *initiator) connect(ctx context.Context, options DialOptions) error {
	device := i.endpoint.Device()
	limits := device.Limits()
	plan, err := regpool.PlanFor(device, regpool.Needs{
		Role: regpool.Initiator, Commands: options.Commands, Strategy: options.Strategy,
		LockedMemory: arena.LockLimit() / receiveShare,
	})
	if err != nil {
		return err
	}
	domain, err := device.NewDomain()
	if err != nil {
		return err
	}
	if err := i.open(i.endpoint, domain, plan); err != nil {
		return err
	}
	if options.Buffers != nil {
		if i.buffers, err = regpool.Register(domain, options.Buffers, plan); err != nil {
			return err
		}
	}
	if err := i.pool.Build(plan.Slots(), i.buffers); err != nil {
		return err
	}
	i.tasks = make([]initiatorTask, plan.Slots()+1)
	i.usedReceives = make([]int, 0, plan.Receives)
	i.finished = make([]*regpool.Slot, 0, len(i.tasks))
	if err := i.growRing(plan.Receives); err != nil {
		return err
	}
	return i.endpoint.Establish(ctx, verbs.Offer{
		PrivateData: privateData(plan.RemoteInvalidation),
		ReadsIn:     limits.MaxReadsIn,
		ReadsOut:    min(1, limits.MaxReadsOut),
	})
}

func (i *initiator) Attach(events iscsi.Events) { i.events = events }

func (i *initiator) Wish(w *iscsi.Wishes) {
	i.link.Wish(w)
	if i.plan.Unsolicited {
		w[iscsi.InitialR2T] = iscsi.No
	} else {
		w[iscsi.ImmediateData] = iscsi.No
	}
}

func (i *initiator) Enable(params *iscsi.Params) error {
	i.params = params
	return nil
}

func (i *initiator) Reserve(op iscsi.Opcode) (iscsi.Slot, bool) {
	for _, receive := range i.usedReceives {
		i.repost(receive)
	}
	i.usedReceives = i.usedReceives[:0]
	return i.take(op.CarriesText())
}

func (i *initiator) SendControl(id iscsi.Slot, h *iscsi.Header, data []byte) {
	slot := i.pool.Slot(int(id))
	slot.Send(compose(slot, h, data), nil, 0)
	i.Release(id)
}

func (i *initiator) SendCommand(id iscsi.Slot, h *iscsi.Header, data []byte) (err error) {
	slot := i.pool.Slot(int(id))
	i.tasks[id].tag = h.Get(iscsi.TaskTag)
	var keys header
	var immediate, unsolicited int
	if h.Has(iscsi.Writes) {
		// A slot has a work request for only one Data-Out. Unsolicited Data-Out must fill the first burst if it is
		// sent at all, so send none if one PDU is not enough.
		immediate, unsolicited = i.params.Unsolicited(len(data))
		if unsolicited-immediate > i.params.MaxSend {
			unsolicited = immediate
		}
		if unsolicited < len(data) {
			keys.write, err = slot.Open(data[unsolicited:], verbs.RemoteRead)
		}
	} else if len(data) > 0 {
		keys.read, err = slot.Open(data, verbs.RemoteWrite)
	}
	if err != nil {
		return err
	}
	if immediate == unsolicited {
		h.Raise(iscsi.Final)
	}
	keys.put(slot.Header(), h, immediate)
	slot.Send(headersSize, data[:immediate], 0)

	if immediate < unsolicited {
		dataOut := iscsi.NewDataOut(h.LUN(), h.Get(iscsi.TaskTag), iscsi.NoTag, h.Get(iscsi.ExpStatSN))
		dataOut.Raise(iscsi.Final)
		dataOut.Set(iscsi.BufferOffset, uint32(immediate))
		second := slot.Header()[headersSize : 2*headersSize]
		header{}.put(second, &dataOut, unsolicited-immediate)
		slot.SendMore(second, data[immediate:unsolicited])
	}
	return nil
}

func (i *initiator) Release(id iscsi.Slot) {
	i.tasks[id].ending = true
	i.advance(i.pool.Slot(int(id)))
}

// advance frees an ended slot once its sends have completed and its key has been invalidated.
func (i *initiator) advance(slot *regpool.Slot) {
	if task := &i.tasks[slot.Index()]; task.ending && !slot.Busy() && i.invalidateKey(slot) {
		task.ending = false
		i.finished = append(i.finished, slot)
	}
}

func (i *initiator) Poll() (bool, error) {
	progress, err := i.pollCompletions()
	if err != nil {
		return false, err
	}
	for slot := i.pool.Retire(); slot != nil; slot = i.pool.Retire() {
		i.advance(slot)
	}
	for i.arrived.Len() > 0 {
		a := i.arrived.Pop()
		if err := i.deliver(a); err != nil {
			return false, err
		}
		if header := (*iscsi.Header)(i.message(a)[headerSize:]); header.Opcode() == iscsi.OpResponse {
			i.usedReceives = append(i.usedReceives, a.receive)
		} else {
			i.repost(a.receive)
		}
	}
	return i.release() || progress, nil
}

func (i *initiator) deliver(a arrival) error {
	_, pdu, err := parse(i.message(a))
	if err != nil {
		return err
	}
	op, tag := pdu.Opcode(), pdu.Get(iscsi.TaskTag)
	if op == iscsi.OpDataIn || op == iscsi.OpR2T {
		return iscsi.Violation("the target sent Data-In or R2T, which iSER does not use")
	}
	if a.invalidated != 0 {
		slot := i.pool.Slot(int(iscsi.SlotOf(tag)))
		if op != iscsi.OpResponse || slot == nil || i.tasks[slot.Index()].tag != tag || !slot.Invalidated(a.invalidated) {
			return iscsi.Violation("the target invalidated a key that is not its command's")
		}
	}
	i.arrival = a.time
	return i.events.Received(iscsi.NoSlot, pdu)
}

func (i *initiator) Close() error {
	err := errors.Join(i.close(), i.buffers.Close())
	if i.domain != nil {
		err = errors.Join(err, i.domain.Close())
	}
	return errors.Join(err, i.endpoint.Close())
}
