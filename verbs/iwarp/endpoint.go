package iwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

// The bounds of the pause between the MPA reply and the first message; see settle.
const (
	minSettle = time.Millisecond
	maxSettle = 100 * time.Millisecond
)

// endpoint runs the MPA exchange on Go's netpoller, then hands the socket to its queue pair.
type endpoint struct {
	provider      *Provider
	local, remote netip.AddrPort
	conn          *net.TCPConn // Set while a request waits for its reply.
	request       *frame       // Nil on the connecting side.
	peer          verbs.Offer
	queue         *queuePair
	spent         bool // Whether Establish or Close has been called.
}

// terms is what the MPA exchange settled.
type terms struct {
	accepting         bool
	crc               bool
	readsIn, readsOut int
	mode              mode
}

func (e *endpoint) Device() verbs.Device       { return &e.provider.device }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }
func (e *endpoint) Peer() verbs.Offer          { return e.peer }

func (e *endpoint) NewQueuePair(in verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	d, ok := in.(*domain)
	switch {
	case !ok || d.device != &e.provider.device:
		return nil, errors.New("create a queue pair: the domain belongs to another device")
	case e.queue != nil || e.spent:
		return nil, errors.New("create a queue pair: the endpoint has one already, or is closed")
	}
	q, err := newQueuePair(d, config)
	if err != nil {
		return nil, fmt.Errorf("create a queue pair: %w", err)
	}
	e.queue = q
	return q, nil
}

func (e *endpoint) Establish(ctx context.Context, offer verbs.Offer) error {
	err := e.check(offer)
	if err == nil {
		e.spent = true
		if e.request != nil {
			err = e.accept(ctx, offer)
		} else {
			err = e.connect(ctx, offer)
		}
	}
	if err != nil {
		return fmt.Errorf("establish iWARP with %v: %w", e.remote, err)
	}
	return nil
}

func (e *endpoint) check(offer verbs.Offer) error {
	limits := &e.provider.device.limits
	switch {
	case e.spent:
		return errors.New("the endpoint has been used; get a new one")
	case e.queue == nil:
		return errors.New("create the queue pair first")
	case len(offer.PrivateData) > maxPrivateData-enhancedSize:
		return fmt.Errorf("%d bytes of private data exceed the limit of %d", len(offer.PrivateData), maxPrivateData-enhancedSize)
	case offer.ReadsOut < 0 || offer.ReadsOut > limits.MaxReadsOut || offer.ReadsIn < 0 || offer.ReadsIn > limits.MaxReadsIn:
		return fmt.Errorf("read depths of %d out and %d in are outside the device's %d and %d",
			offer.ReadsOut, offer.ReadsIn, limits.MaxReadsOut, limits.MaxReadsIn)
	}
	return nil
}

// learn records the peer's offer. Without enhanced set-up, Read depths are agreed out of band, so the peer is
// assumed to match whatever this side offers.
func (e *endpoint) learn(f *frame) {
	e.peer = verbs.Offer{PrivateData: f.private, ReadsOut: f.readsOut, ReadsIn: f.readsIn}
	if limits := &e.provider.device.limits; !f.enhanced {
		e.peer.ReadsOut, e.peer.ReadsIn = limits.MaxReadsIn, limits.MaxReadsOut
	}
}

func (e *endpoint) readRequest(ctx context.Context) error {
	err := within(ctx, e.conn, func() (err error) {
		e.request, err = readFrame(e.conn, requestKey)
		return err
	})
	if err != nil {
		return err
	}
	if err := e.request.unsupported(); err != nil {
		e.reject()
		return err
	}
	e.learn(e.request)
	return nil
}

// reject sends an MPA rejection. The write cannot block, because nothing else has been written.
func (e *endpoint) reject() {
	revision := min(max(e.request.revision, firstRevision), enhancedRevision)
	reply := frame{revision: revision, reject: true, enhanced: e.request.enhanced}
	_, _ = e.conn.Write(reply.encode(replyKey)) // The close that follows says the same.
}

func (e *endpoint) accept(ctx context.Context, offer verbs.Offer) error {
	conn := e.conn
	e.conn = nil
	defer conn.Close()
	reply := frame{
		revision: e.request.revision,
		crc:      e.request.crc || e.provider.crc,
		private:  offer.PrivateData,
		enhanced: e.request.enhanced,
		readsIn:  offer.ReadsIn,
		readsOut: min(offer.ReadsOut, e.peer.ReadsIn),
		mode:     e.request.mode.choose(),
	}
	if reply.mode&readyByRead != 0 {
		reply.readsIn = max(reply.readsIn, 1)
	}
	err := within(ctx, conn, func() error {
		_, err := conn.Write(reply.encode(replyKey))
		return err
	})
	if err != nil {
		return disconnection(err)
	}
	return e.start(conn, terms{accepting: true, crc: reply.crc, readsIn: reply.readsIn, readsOut: reply.readsOut, mode: reply.mode})
}

func (e *endpoint) connect(ctx context.Context, offer verbs.Offer) error {
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, e.remote)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w: nothing listens there: %w", verbs.ErrRefused, err)
	} else if err != nil {
		return err
	}
	defer conn.Close()
	e.local = socket.AddrPort(conn.LocalAddr())

	request := frame{
		revision: enhancedRevision, crc: e.provider.crc, private: offer.PrivateData,
		enhanced: true, readsIn: offer.ReadsIn, readsOut: offer.ReadsOut,
	}
	began := time.Now()
	var reply *frame
	err = within(ctx, conn, func() (err error) {
		if _, err = conn.Write(request.encode(requestKey)); err == nil {
			reply, err = readFrame(conn, replyKey)
		}
		return err
	})
	if err = refusal(reply, err); err != nil {
		return err
	}
	e.learn(reply)
	settle(ctx, time.Since(began))
	agreed := terms{crc: request.crc || reply.crc, readsIn: offer.ReadsIn, readsOut: min(offer.ReadsOut, e.peer.ReadsIn)}
	if err = e.start(conn, agreed); err != nil {
		return err
	}
	// All ones means that the peer leaves the depth to the layer above.
	if reply.readsOut > offer.ReadsIn && reply.readsOut != depthMask {
		err = fmt.Errorf("%w: the peer insists on %d RDMA Reads at once, and this side serves %d", verbs.ErrRefused, reply.readsOut, offer.ReadsIn)
		e.queue.abandon(mpaInsufficientIRD, err)
	}
	return err
}

// refusal explains why an MPA request got no usable reply, or returns nil if it did.
func refusal(reply *frame, err error) error {
	const hint = "check that it serves iWARP on this port"
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		// A plain iSCSI target is still waiting for the rest of a 48-byte header.
		return fmt.Errorf("%w: the peer did not answer the MPA request (%w); %s", verbs.ErrRefused, err, hint)
	case errors.Is(err, errNotMPA):
		return fmt.Errorf("%w: the peer's answer to the MPA request is %w; %s", verbs.ErrRefused, err, hint)
	case closedByPeer(err):
		return fmt.Errorf("%w: the peer closed the connection on the MPA request; %s", verbs.ErrRefused, hint)
	case err != nil:
		return err
	case reply.reject:
		return fmt.Errorf("%w: the peer rejected the MPA request; its log may say why", verbs.ErrRefused)
	}
	if err := reply.unsupported(); err != nil {
		return fmt.Errorf("%w: %w", verbs.ErrRefused, err)
	}
	return nil
}

// settle pauses before the first message. Linux's siw sends its reply before it gives the socket to the queue
// pair, and overlooks what arrives in between. The pause is as long as the peer took to reply, so that a slower
// peer gets more time.
func settle(ctx context.Context, replyTook time.Duration) {
	select {
	case <-time.After(min(max(replyTook, minSettle), maxSettle)):
	case <-ctx.Done():
	}
}

func (e *endpoint) start(conn *net.TCPConn, agreed terms) error {
	_ = conn.SetNoDelay(true) // At worst small messages are late.
	polled, err := socket.Adopt(conn)
	if err != nil {
		return err
	}
	return e.queue.start(polled, agreed)
}

func (e *endpoint) Close() error {
	e.spent = true
	var err error
	if e.conn != nil {
		e.reject()
		err, e.conn = e.conn.Close(), nil
	}
	if e.queue != nil {
		err = errors.Join(err, e.queue.Close())
	}
	return err
}

// within runs exchange, which uses conn, for as long as ctx allows. After an error conn is unusable.
func within(ctx context.Context, conn net.Conn, exchange func() error) error {
	_ = conn.SetDeadline(time.Time{}) // Fails only if conn is closed, as exchange then does.
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	err := exchange()
	if !stop() {
		return ctx.Err()
	}
	return err
}

func closedByPeer(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// disconnection puts a socket's error in the terms of package verbs.
func disconnection(err error) error {
	if closedByPeer(err) {
		return verbs.ErrDisconnected
	}
	return err
}
