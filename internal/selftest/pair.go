package selftest

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

const (
	bufferSize  = 16 << 10
	messageSize = 64
	pollPause   = 100 * time.Microsecond
)

var errNoAnswer = errors.New("the device did not answer")

// pair is a connection between two registration pools, with no iSCSI above them, so that the target's
// end can do what the real target never would. One goroutine drives both ends.
type pair struct {
	initiator, target *end
}

// end has one slot, one data buffer and one receive buffer.
type end struct {
	endpoint verbs.Endpoint
	plan     regpool.Plan
	qp       verbs.QueuePair
	pool     *regpool.Pool
	slot     *regpool.Slot
	buffer   []byte
	inbox    verbs.Span
	received *verbs.Completion // Of the last receive, once it has come.

	cleanups []func() error // To run in reverse order, after the queue pair is closed.
}

// withPair calls use with a new connection, and then closes it.
func (s setup) withPair(ctx context.Context, use func(*pair) error) (err error) {
	p := &pair{new(end), new(end)}
	defer func() { err = errors.Join(err, p.initiator.close(), p.target.close()) }()
	if err := p.connect(ctx, s); err != nil {
		return err
	}
	return use(p)
}

func (p *pair) connect(ctx context.Context, s setup) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	provider := newPrivateProvider(s.provider)
	listener, err := s.listen(provider)
	if err != nil {
		return err
	}
	defer listener.Close()
	endpoint, err := provider.Resolve(ctx, listener.Addr())
	if err != nil {
		return err
	}
	if err := p.initiator.open(endpoint, regpool.Needs{Role: regpool.Initiator, Strategy: s.strategy}); err != nil {
		return err
	}

	offer := verbs.Offer{ReadsOut: 1, ReadsIn: 1}
	connected := make(chan error, 1)
	go func() {
		err := p.initiator.endpoint.Establish(ctx, offer)
		if err != nil {
			_ = listener.Close() // Or Accept might wait for ever.
		}
		connected <- err
	}()
	endpoint, err = listener.Accept()
	if err == nil {
		err = p.target.open(endpoint, regpool.Needs{Role: regpool.Target})
	}
	if err == nil {
		err = endpoint.Establish(ctx, offer)
	}
	if err != nil {
		cancel()
	}
	return errors.Join(<-connected, err)
}

// open takes over an endpoint, and builds the rest of the end.
func (e *end) open(endpoint verbs.Endpoint, needs regpool.Needs) (err error) {
	e.endpoint = endpoint
	e.cleanups = append(e.cleanups, endpoint.Close)
	if e.plan, err = regpool.PlanFor(endpoint.Device(), needs); err != nil {
		return err
	}
	domain, err := endpoint.Device().NewDomain()
	if err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, domain.Close)
	if e.buffer, err = arena.Map(bufferSize, arena.AnyNode); err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, func() error { return arena.Unmap(e.buffer) })
	data, err := regpool.Register(domain, e.buffer, e.plan)
	if err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, data.Close)
	inbox, err := regpool.Map(domain, messageSize, arena.AnyNode)
	if err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, inbox.Close)
	e.inbox = inbox.Span(inbox.Bytes())

	if e.qp, err = endpoint.NewQueuePair(domain, e.plan.QueueConfig()); err != nil {
		return err
	}
	if e.pool, err = regpool.New(e.qp, domain, e.plan, arena.AnyNode); err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, e.pool.Close)
	if err := e.pool.Build(1, data); err != nil {
		return err
	}
	e.slot = e.pool.Get()
	return nil
}

func (e *end) close() (err error) {
	if e.qp != nil {
		err = e.qp.Close()
	}
	for _, cleanup := range slices.Backward(e.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}

// deliver gives one end a receive, and waits until the Send that the other has queued has filled it.
func (p *pair) deliver(to *end) (*verbs.Completion, error) {
	to.received = nil
	to.pool.Receive(verbs.Receive{ID: regpool.FirstReceiveID, To: to.inbox})
	if err := to.pool.Flush(); err != nil {
		return nil, err
	}
	err := p.pollUntil(func() bool { return to.received != nil && p.idle() })
	return to.received, err
}

func (p *pair) idle() bool { return !p.initiator.slot.Busy() && !p.target.slot.Busy() }

// pollUntil posts what both ends have queued, and polls them until the condition holds or one fails.
func (p *pair) pollUntil(condition func() bool) error {
	for began := time.Now(); time.Since(began) < waitTimeout; time.Sleep(pollPause) {
		if err := errors.Join(p.initiator.poll(), p.target.poll()); err != nil || condition() {
			return err
		}
	}
	return errNoAnswer
}

func (e *end) poll() error {
	if err := e.pool.Flush(); err != nil {
		return err
	}
	for c, err := range verbs.Completions(e.qp) {
		switch {
		case err != nil:
			return err
		case c.ID == regpool.FirstReceiveID:
			e.received = new(*c)
		default:
			e.pool.Complete(c.ID)
		}
	}
	for e.pool.Retire() != nil {
		continue
	}
	return nil
}
