package iwarp

import (
	"encoding/binary"
	"math"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

const (
	// A batch is what one system call sends. The next is framed only when the kernel has taken it
	// all, which bounds the memory for headers however much is posted or asked for.
	batchBytes    = 1 << 20
	batchSegments = 448

	minFPDU = 128
	maxFPDU = 1<<16 - 4
	// measureEvery is how many long messages go by between looks at TCP's segment size, which grows
	// with the peer's window and shrinks with the path.
	measureEvery = 64

	// unframed is the end of a message whose last segment is yet to be queued.
	unframed socket.Mark = math.MaxUint64
)

// transmitter is the sending half of a queue pair.
type transmitter struct {
	// Positions in requests, each at or behind the one before it.
	posted, started, done uint32
	signalled             uint32 // Past the last request that gave a completion.
	freed                 uint32 // Past the last whose completion was polled.
	requests              ring[work]
	reads                 fifo.Queue[read] // Outstanding.

	// Positions in responses, likewise.
	asked, answering, answered uint32
	responses                  ring[response]

	message      message
	numbers      [queueCount]uint32 // Of the last message sent on each queue.
	fpduSize     int                // Without the CRC field.
	longMessages uint
	readRequest  [readRequestSize]byte
	err          error // The error of a write. It is reported once the peer's remaining input has been read.
}

// unfinished returns the request that has started at a position, or nil if it is done.
func (t *transmitter) unfinished(position uint32) *work {
	if position-t.done >= t.started-t.done {
		return nil
	}
	return t.requests.at(position)
}

// makeRoom grows the ring of requests, unless it has room for count more.
func (t *transmitter) makeRoom(count int) {
	old, needed := t.requests, int(t.posted-t.freed)+count
	if needed <= len(old) {
		return
	}
	t.requests = newRing[work](needed)
	for i := t.freed; i != t.posted; i++ {
		*t.requests.at(i) = *old.at(i)
		if t.message.end == &old.at(i).end {
			t.message.end = &t.requests.at(i).end
		}
	}
}

// read is one of our Reads, from its start to the end of its response.
type read struct {
	sink     verbs.Span
	window   *window // The one that sink lies in, if any.
	position uint32  // In requests.
}

// response is the answer to one of the peer's Reads.
type response struct {
	source *grant
	data   []byte
	sink   verbs.Remote
	end    socket.Mark
}

// message is what remains to be framed of a request or a response.
type message struct {
	header
	head, tail []byte
	end        *socket.Mark // Set once it is framed; nil between messages.
}

// transmit sends until nothing can start or the socket is full.
func (q *queuePair) transmit() {
	if q.conn.Unsent() > 0 {
		q.flush()
	}
	for q.err == nil && q.conn.Unsent() == 0 && q.frameBatch() {
		q.flush()
	}
}

// flush hands queued bytes to the kernel, and completes what has gone.
func (q *queuePair) flush() {
	if q.out.err == nil {
		q.out.err = q.conn.Flush()
	}
	if q.err == nil {
		q.retire()
	}
}

func (q *queuePair) retire() {
	out, sent := &q.out, q.conn.Sent()
	for out.answered != out.answering && out.responses.at(out.answered).end <= sent {
		out.answered++
	}
	for out.done != out.started {
		w := out.requests.at(out.done)
		if w.waits || w.end > sent {
			return
		}
		out.done++
		if !w.Signal {
			continue
		}
		if w.kind == readWork || !q.quirks.SendsPassReads {
			q.late.landReads()
		}
		out.signalled = out.done
		q.complete(verbs.Completion{ID: w.ID})
	}
}

// frameBatch starts requests and responses and queues their segments. It reports whether it did any.
func (q *queuePair) frameBatch() (worked bool) {
	m := &q.out.message
	for segments := 0; segments < batchSegments && q.conn.Unsent() < batchBytes; {
		if m.end == nil && !q.startNext() {
			break
		}
		worked = true
		if m.end != nil { // Binds and invalidations put nothing on the wire.
			q.frameSegment(m)
			segments++
		}
	}
	return worked
}

// startNext takes requests and responses in turn, so that neither starves the other.
func (q *queuePair) startNext() bool {
	if q.out.message.op == opReadResponse {
		return q.startRequest() || q.startResponse()
	}
	return q.startResponse() || q.startRequest()
}

func (q *queuePair) startResponse() bool {
	out := &q.out
	if out.answering == out.asked || q.err != nil {
		return false
	}
	r := out.responses.at(out.answering)
	out.answering++
	q.startMessage(header{op: opReadResponse, key: r.sink.Key, offset: r.sink.Address}, r.data, nil, &r.end)
	return true
}

func (q *queuePair) startRequest() bool {
	out := &q.out
	if out.started == out.posted {
		return false
	}
	w := out.requests.at(out.started)
	if q.mustWait(w) {
		return false
	}
	switch size := len(w.head.Bytes) + len(w.tail.Bytes); {
	case w.kind == bindWork:
		q.bind(w)
	case w.kind == invalidateWork:
		q.invalidate(w.key)
	case !q.maySend:
		q.fail(verbs.RemoteOperation, "the accepting side may not send before it has received")
	case size > q.maxTransfer:
		q.fail(verbs.LocalLength, "a message of %d bytes exceeds the device's %d", size, q.maxTransfer)
	case len(w.tail.Bytes) > 0 && q.maxSpans < 2:
		q.fail(verbs.LocalLength, "a Send has two spans, and the device takes %d", q.maxSpans)
	case w.kind == sendWork && w.key != 0 && !q.remoteInvalidation:
		q.fail(verbs.RemoteOperation, "the device has no Send with Invalidate")
	case w.kind == readWork:
		q.startRead(w)
	default:
		q.startData(w)
	}
	if q.err != nil {
		return false
	}
	out.started++
	return true
}

// mustWait reports whether a request, and so all behind it, has to wait for the peer.
func (q *queuePair) mustWait(w *work) bool {
	switch w.kind {
	case bindWork:
		return false
	case invalidateWork: // Requests run in order, so earlier Reads get to fill their sink.
		sink := q.boundWindow(w.key)
		return sink != nil && sink.reads > 0
	default:
		return !q.maySend && q.mode&peerToPeer != 0 || w.kind == readWork && q.out.reads.Len() >= max(q.readsOut, 1)
	}
}

// startData starts a Send or a Write.
func (q *queuePair) startData(w *work) {
	w.sources[0], w.sources[1] = q.checkSpan(&w.head, 0), q.checkSpan(&w.tail, 0)
	h := header{op: opSend, key: w.key}
	if w.kind == writeWork {
		h = header{op: opWrite, key: w.remote.Key, offset: w.remote.Address}
	} else if w.key != 0 {
		h.op = opSendInvalidate
	}
	q.startMessage(h, w.head.Bytes, w.tail.Bytes, &w.end)
}

func (q *queuePair) startRead(w *work) {
	if q.readsOut == 0 {
		q.fail(verbs.RemoteInvalid, "the connection was made with a depth of 0 for RDMA Reads")
		return
	}
	sink, size := verbs.Remote{Key: w.head.Key, Address: verbs.Address(w.head.Bytes)}, len(w.head.Bytes)
	g, rights := q.sinkGrant(sink.Key)
	if _, cause := g.reach(sink.Address, size, rights); cause != noFault && size > 0 {
		q.fail(verbs.LocalProtection, "the sink of a Read, %d bytes with key %#x: %v; see Limits.RemoteSink", size, sink.Key, cause)
		return
	}
	r := read{sink: w.head, window: q.boundWindow(sink.Key), position: q.out.started}
	if r.window != nil {
		r.window.reads++
	}
	q.out.reads.Push(r)
	w.waits = w.Signal || !q.quirks.SendsPassReads
	// One buffer serves all Reads: it is framed at once, and the socket copies what is this short.
	payload := q.out.readRequest[:]
	readRequest{sink: sink, source: w.remote, size: uint32(size)}.encode(payload)
	q.startMessage(header{op: opReadRequest}, payload, nil, &w.end)
}

func (q *queuePair) startMessage(h header, head, tail []byte, end *socket.Mark) {
	out := &q.out
	if !h.op.tagged() {
		h.queue = h.op.queue()
		out.numbers[h.queue]++
		h.number = out.numbers[h.queue]
	}
	if h.op.headerSize()+len(head)+len(tail) > out.fpduSize {
		out.longMessages++
		if out.longMessages%measureEvery == 0 {
			q.measureSegment()
		}
	}
	*end = unframed
	m := &out.message
	m.header, m.head, m.tail, m.end = h, head, tail, end
}

// measureSegment sizes FPDUs to fit TCP's segments.
func (q *queuePair) measureSegment() {
	size, _ := unix.GetsockoptInt(q.conn.FD(), unix.IPPROTO_TCP, unix.TCP_MAXSEG) // Any size is correct.
	q.out.fpduSize = min(max(size, minFPDU), maxFPDU)&^3 - crcSize
}

func (q *queuePair) frameSegment(m *message) {
	room := q.out.fpduSize - m.op.headerSize()
	head := m.head[:min(len(m.head), room)]
	tail := m.tail[:min(len(m.tail), room-len(head))]
	m.head, m.tail = m.head[len(head):], m.tail[len(tail):]
	m.last = len(m.head)+len(m.tail) == 0
	q.queueSegment(&m.header, head, tail)
	m.offset += uint64(len(head) + len(tail))
	if m.last {
		*m.end, m.end = q.conn.Queued(), nil
	}
}

// queueSegment queues one FPDU, whose payload is head and then tail.
func (q *queuePair) queueSegment(h *header, head, tail []byte) {
	size := len(head) + len(tail)
	start := q.conn.Append(h.op.headerSize())
	h.encode(start, size)
	q.conn.Lend(head)
	if len(tail) > 0 {
		q.conn.Lend(tail)
	}
	trailer := q.conn.Append(trailerSize(size))
	if q.crc {
		padding := trailer[:len(trailer)-crcSize]
		sum := checksum(checksum(checksum(checksum(0, start), head), tail), padding)
		binary.LittleEndian.PutUint32(trailer[len(padding):], sum)
	}
}

// sendsFrom reports whether a Send or Write that has started has yet to read from g.
func (q *queuePair) sendsFrom(g *grant) bool {
	for i := q.out.done; i != q.out.started; i++ {
		if w := q.out.requests.at(i); (w.sources[0] == g || w.sources[1] == g) && w.end > q.conn.Sent() {
			return true
		}
	}
	return false
}

// servesPeerFrom reports whether a segment is half placed in g, or a response has yet to read from it.
func (q *queuePair) servesPeerFrom(g *grant) bool {
	for i := q.out.answered; i != q.out.asked; i++ {
		if q.out.responses.at(i).source == g {
			return true
		}
	}
	return q.in.target == g && (len(q.in.place) > 0 || q.late.holdsSegment())
}
