package iwarp

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

const (
	// lingerTime is how long Close tries to deliver what is queued, and lingerStep how often.
	lingerTime = 250 * time.Millisecond
	lingerStep = time.Millisecond
)

var (
	errQueueClosed    = errors.New("the queue pair is closed")
	errNotEstablished = errors.New("the connection is not established")
)

// ring is a queue whose positions count up for ever. Its length is a power of two.
type ring[T any] []T

func newRing[T any](atLeast int) ring[T] { return make(ring[T], 1<<bits.Len(uint(max(atLeast, 1)-1))) }

func (r ring[T]) at(position uint32) *T { return &r[position&uint32(len(r)-1)] }

// queuePair is one connection. Its owner takes mu once per call. The only other user of mu is the Close of a
// region, so it is almost never contended.
type queuePair struct {
	mu   sync.Mutex
	conn *socket.Conn // Nil until established.
	err  error        // What broke the connection.
	terms
	maySend bool // False on the accepting side until the peer has sent.
	armed   bool // Whether Arm has done the next Poll's work.
	closed  bool

	out  transmitter
	in   receiver
	late *latePlacement // Nil without that quirk.

	ready, taken []verbs.Completion // For the next Poll, and from the last.
	clock        monotonic.Clock    // Set only for timestamps.

	regions [regionCacheSize]*region
	blocks  []windowBlock
	links   []link
	chains  []chain
	posts   uint64 // Counts calls of Post.

	domain                *domain
	config                verbs.QueueConfig
	maxTransfer, maxSpans int
	quirks                Quirks
	remoteInvalidation    bool
}

func newQueuePair(d *domain, config verbs.QueueConfig) (*queuePair, error) {
	limits, total := &d.device.limits, config.Sends+config.Receives
	switch {
	case min(config.Sends, config.Receives, config.Prepared) < 0:
		return nil, errors.New("a size is negative")
	case max(config.Sends, config.Receives) >= limits.MaxRequests:
		return nil, fmt.Errorf("queues of %d sends and %d receives must each be shorter than %d", config.Sends, config.Receives, limits.MaxRequests)
	case total+2 > limits.MaxCompletions:
		return nil, fmt.Errorf("queues of %d sends and %d receives must total at most %d", config.Sends, config.Receives, limits.MaxCompletions-2)
	}
	q := &queuePair{
		domain: d, config: config, maxTransfer: limits.MaxTransfer, maxSpans: limits.MaxSpans,
		quirks: d.device.quirks, remoteInvalidation: !limits.NoRemoteInvalidation,
		links: make([]link, 0, config.Prepared), chains: make([]chain, 0, config.Prepared),
	}
	q.out.requests = newRing[work](1)
	if !config.GrowQueues {
		q.out.requests = newRing[work](config.Sends)
		q.ready, q.taken = make([]verbs.Completion, 0, total), make([]verbs.Completion, 0, total)
	}
	q.in.receives = newRing[verbs.Receive](config.Receives)
	if config.Timestamps {
		q.clock = monotonic.New()
	}
	if q.quirks.LatePlacement {
		q.late = new(latePlacement)
	}
	return q, d.join()
}

// start takes over an established connection.
func (q *queuePair) start(conn *socket.Conn, agreed terms) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err != nil {
		return errors.Join(q.err, conn.Close())
	}
	q.conn, q.terms, q.maySend = conn, agreed, !agreed.accepting
	q.out.reads.Reserve(agreed.readsOut)
	q.out.responses = newRing[response](agreed.readsIn)
	q.in.awaitsReadySend = agreed.mode&readyBySend != 0
	q.measureSegment()
	return nil
}

func (q *queuePair) Clock() verbs.Clock {
	if q.config.Timestamps {
		return verbs.SoftwareClock
	}
	return verbs.NoClock
}

func (q *queuePair) complete(c verbs.Completion) {
	if q.config.Timestamps {
		c.Time = q.clock.Now()
	}
	q.ready = append(q.ready, c)
}

func (q *queuePair) Poll() ([]verbs.Completion, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.armed {
		q.progress()
	}
	q.armed = false
	if len(q.ready) == 0 {
		return nil, q.err
	}
	q.ready, q.taken = q.taken[:0], q.ready
	q.out.freed, q.in.freed = q.out.signalled, q.in.filled
	return q.taken, nil
}

// Arm does the socket work of the Poll that must follow it. If that Poll read from the socket, it could start a
// Read Response that fills the socket, after Arm had told the owner not to wait for room.
func (q *queuePair) Arm() (verbs.Wakeup, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return verbs.Wakeup{}, errQueueClosed
	case q.conn == nil:
		return verbs.Wakeup{}, errNotEstablished
	}
	if q.config.PollsOnWake {
		q.transmit()
	} else {
		q.progress()
	}
	q.armed = true
	broken := q.err != nil || q.out.err != nil
	return verbs.Wakeup{FD: q.conn.FD(), Writable: q.conn.Unsent() > 0 || broken, Socket: true}, nil
}

// progress leaves no input that could be parsed, and no output unless the socket is full.
func (q *queuePair) progress() {
	if q.conn == nil {
		return
	}
	q.transmit()
	if q.err == nil && q.receive() && q.conn.Unsent() == 0 {
		q.transmit()
	}
}

func (q *queuePair) Close() error {
	for deadline := time.Now().Add(lingerTime); q.linger() && time.Now().Before(deadline); {
		time.Sleep(lingerStep)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil
	}
	var err error
	if q.conn != nil {
		err = q.conn.Close()
	}
	q.domain.leave(q)
	q.conn, q.blocks, q.ready, q.err, q.closed = nil, nil, nil, errQueueClosed, true
	return err
}

// linger sends what it can, and reports whether more is left. It drops input, because closing a
// socket with unread input resets the connection.
func (q *queuePair) linger() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.conn == nil {
		return false
	}
	q.transmit()
	for range maxReads {
		q.conn.Consume(len(q.conn.Peek()))
		if got, err := q.conn.Fill(); err != nil {
			return false
		} else if !got {
			break
		}
	}
	inKernel, _ := unix.IoctlGetInt(q.conn.FD(), unix.SIOCOUTQNSD) // Zero on failure.
	return q.out.err == nil && q.conn.Unsent()+inKernel > 0
}
