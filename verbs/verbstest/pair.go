package verbstest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const (
	timeout     = time.Minute
	queueLength = 16
	readDepth   = 2
	page        = 4 << 10
	areaSize    = 1 << 20 // Four of these must fit the usual limit on locked memory.
	inboxSize   = 256
)

// area is registered memory.
type area struct {
	verbs.Region
	bytes []byte
}

func (a area) span(offset, size int) verbs.Span {
	return verbs.Span{Bytes: a.bytes[offset:][:size], Key: a.LocalKey()}
}

func (a area) remote(offset int) verbs.Remote {
	return verbs.Remote{Address: verbs.Address(a.bytes[offset:]), Key: a.RemoteKey()}
}

// sink is a span that an RDMA Read may fill on every kind of device.
func (e *end) sink(offset, size int) verbs.Span {
	span := e.open.span(offset, size)
	if e.limits.RemoteSink {
		span.Key = e.open.RemoteKey()
	}
	return span
}

// end is one side of a connection, with all that it has polled.
type end struct {
	t        *testing.T
	endpoint verbs.Endpoint
	limits   verbs.Limits
	type1    bool // Whether its windows are of type 1.
	domain   verbs.Domain
	qp       verbs.QueuePair
	peer     *end
	private  area // Has no remote rights; windows are bound to it.
	open     area // Has all remote rights.
	regions  []verbs.Region
	polled   []verbs.Completion
	err      error
}

func must(t *testing.T, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

func listen(t *testing.T, config Config) verbs.Listener {
	listener, err := config.Provider.Listen(netip.AddrPortFrom(config.Addr, 0))
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() }) // Most tests have closed it.
	return listener
}

// mapped returns memory that is full of noise, and outlives the ends made so far and later.
func mapped(t *testing.T, size int) []byte {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(memory)) })
	scramble(memory, verbs.Address(memory))
	return memory
}

func scramble(memory []byte, seed uint64) {
	random := rand.NewPCG(seed, 0)
	var word uint64
	for i := range memory {
		if i%8 == 0 {
			word = random.Uint64()
		}
		memory[i], word = byte(word), word>>8
	}
}

// newEnd takes the options of its queue pair from config, but not the sizes.
func newEnd(t *testing.T, endpoint verbs.Endpoint, config verbs.QueueConfig) *end {
	e := &end{t: t, endpoint: endpoint, limits: endpoint.Device().Limits(), type1: config.Type1Windows}
	memory := mapped(t, 2*areaSize)
	t.Cleanup(e.close)
	var err error
	e.domain, err = endpoint.Device().NewDomain()
	must(t, err)
	access := verbs.LocalWrite
	if e.hasWindows() {
		access |= verbs.BindWindows
	}
	e.private = e.register(memory[:areaSize], access)
	e.open = e.register(memory[areaSize:], verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	config.Sends, config.Receives, config.Prepared = queueLength, queueLength, 128
	e.qp, err = endpoint.NewQueuePair(e.domain, config)
	must(t, err)
	return e
}

func (e *end) hasWindows() bool {
	if e.type1 {
		return e.limits.MaxType1Windows > 0
	}
	return e.limits.MaxWindows > 0
}

func (e *end) register(memory []byte, access verbs.Access) area {
	region, err := e.domain.Register(memory, access)
	must(e.t, err)
	e.regions = append(e.regions, region)
	return area{region, memory}
}

// close undoes the end in the documented order. Every step must succeed.
func (e *end) close() {
	var err error
	if e.qp != nil {
		err = e.qp.Close()
	}
	for _, region := range e.regions {
		err = errors.Join(err, region.Close())
	}
	if e.domain != nil {
		err = errors.Join(err, e.domain.Close())
	}
	if e.endpoint != nil {
		err = errors.Join(err, e.endpoint.Close())
	}
	e.qp, e.regions, e.domain, e.endpoint = nil, nil, nil, nil
	if err != nil {
		e.t.Errorf("teardown: %v", err)
	}
}

func (e *end) offer() verbs.Offer {
	depth := min(readDepth, e.limits.MaxReadsIn, e.limits.MaxReadsOut)
	return verbs.Offer{ReadsOut: depth, ReadsIn: depth}
}

func resolve(t *testing.T, config Config, addr netip.AddrPort, queue verbs.QueueConfig) *end {
	endpoint, err := config.Provider.Resolve(deadline(t), addr)
	must(t, err)
	return newEnd(t, endpoint, queue)
}

// request starts to connect, and returns the request that the listener sees and a wait for the outcome.
func (e *end) request(listener verbs.Listener, offer verbs.Offer) (verbs.Endpoint, func() error) {
	ctx, cancel := context.WithTimeout(e.t.Context(), timeout)
	var outcome error
	done := make(chan struct{})
	go func() {
		defer close(done)
		if outcome = e.endpoint.Establish(ctx, offer); outcome != nil {
			_ = listener.Close() // Or Accept might wait for ever.
		}
	}()
	wait := func() error { <-done; return outcome }
	e.t.Cleanup(func() { cancel(); <-done })
	endpoint, err := listener.Accept()
	if err != nil {
		e.t.Fatalf("Accept: %v; Establish: %v", err, wait())
	}
	return endpoint, wait
}

// connectSilently returns the ends of a connection on which nothing has been sent.
func connectSilently(t *testing.T, config Config, queue verbs.QueueConfig) (client, server *end) {
	listener := listen(t, config)
	client = resolve(t, config, listener.Addr(), queue)
	endpoint, wait := client.request(listener, client.offer())
	server = newEnd(t, endpoint, queue)
	must(t, endpoint.Establish(deadline(t), server.offer()))
	must(t, wait())
	must(t, listener.Close())
	client.peer, server.peer = server, client
	return client, server
}

// connect returns the ends of a connection on which both may send.
func connect(t *testing.T, config Config) (client, server *end) {
	client, server = connectSilently(t, config, verbs.QueueConfig{})
	client.notify(0)
	return client, server
}

func (e *end) prepare(requests ...verbs.Request) []verbs.Chain {
	chain, err := e.qp.Prepare(requests...)
	must(e.t, err)
	return []verbs.Chain{chain}
}

func (e *end) post(requests ...verbs.Request) {
	e.t.Helper()
	must(e.t, e.qp.Post(nil, e.prepare(requests...)))
}

func (e *end) receive(id uint64, to verbs.Span) {
	must(e.t, e.qp.Post([]verbs.Receive{{ID: id, To: to}}, nil))
}

// inbox is where short messages come from and go to.
func (e *end) inbox() verbs.Span { return e.private.span(areaSize-inboxSize, inboxSize) }

// notify delivers a Send, so the peer has seen all that was posted before it.
func (e *end) notify(invalidate verbs.Key) (sent, received verbs.Completion) {
	e.t.Helper()
	e.peer.receive(1001, e.peer.inbox())
	e.post(&verbs.Send{Work: signalled(1000), Head: e.inbox(), Invalidate: invalidate})
	return e.expect(1000), e.peer.expect(1001)
}

func signalled(id uint64) verbs.Work { return verbs.Work{ID: id, Signal: true} }

func (e *end) poll() {
	if e.qp == nil || e.err != nil {
		return
	}
	for completion, err := range verbs.Completions(e.qp) {
		e.err = err
		if err == nil {
			e.polled = append(e.polled, *completion)
		}
	}
}

// pollUntil polls both ends until this one has a completion, if that is wanted, or has failed.
func (e *end) pollUntil(completion bool) {
	began := time.Now()
	for spins := 0; e.err == nil && (!completion || len(e.polled) == 0); spins++ {
		if time.Since(began) > timeout {
			e.t.Fatalf("nothing happened for %v; the other end's error is %v", timeout, e.peer.err)
		}
		if spins > 100 {
			time.Sleep(100 * time.Microsecond) // A software device may need this processor.
		}
		e.peer.poll()
		e.poll()
	}
}

// expect takes the next completion, which must have the ID.
func (e *end) expect(id uint64) verbs.Completion {
	e.pollUntil(true)
	if len(e.polled) == 0 {
		e.t.Helper()
		e.t.Fatalf("waiting for completion %d: %v", id, e.err)
	}
	next := e.polled[0]
	e.polled = e.polled[:copy(e.polled, e.polled[1:])]
	if next.ID != id {
		e.t.Helper()
		e.t.Fatalf("got completion %d, want %d", next.ID, id)
	}
	return next
}

// failure waits for the connection to break.
func (e *end) failure() error {
	e.pollUntil(false)
	return e.err
}

func (e *end) expectStatus(want verbs.Status) {
	e.t.Helper()
	if failure, ok := errors.AsType[*verbs.WorkError](e.failure()); !ok || failure.Status != want {
		e.t.Errorf("got %v, want %s", e.err, want)
	}
}

// bind returns a request that opens part of the private area, or skips the test.
func (e *end) bind(offset, size int, access verbs.Access) *verbs.Bind {
	if !e.hasWindows() {
		e.t.Skip("the device has no memory windows of that type")
	}
	window, err := e.qp.NewWindow()
	must(e.t, err)
	return &verbs.Bind{
		Window: window, Region: e.private.Region, Bytes: e.private.bytes[offset:][:size],
		Access: access, Key: window.InitialKey().Next(),
	}
}

// opened binds a window to the second page of the private area, and waits until it is open.
func (e *end) opened(access verbs.Access) *verbs.Bind {
	bind := e.bind(page, page, access)
	bind.Work = signalled(1002)
	e.post(bind)
	e.expect(1002)
	return bind
}

func through(bind *verbs.Bind) verbs.Remote {
	return verbs.Remote{Address: verbs.Address(bind.Bytes), Key: bind.Key}
}

func expectBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s: the %d bytes are not the %d expected", what, len(got), len(want))
	}
}
