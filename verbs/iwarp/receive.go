package iwarp

import (
	"cmp"
	"encoding/binary"

	"github.com/goiser/goiser/verbs"
)

// maxReads bounds the reads of one Poll. It makes more than one only in the middle of a payload.
const maxReads = 16

// receiver is the receiving half of a queue pair. Without CRC a payload is placed as it comes;
// with it, once the whole FPDU is there and checked.
type receiver struct {
	// Counts of receives, each at or behind the one before it.
	posted, opened, filled, freed uint32
	// receives has those that are not yet opened: in a queue, or with AnyReceive in a stack.
	receives ring[verbs.Receive]
	current  verbs.Receive // The last one opened.

	// The segment that is being received.
	header
	place   []byte // Where the rest of its payload goes.
	target  *grant // What holds place.
	trailer int    // The size of its padding and CRC field; zero between segments.
	quote   [untaggedHeaderSize + readRequestSize]byte
	quoted  int // How much of quote holds its headers, for a Terminate.

	numbers         [queueCount]uint32 // Of the last whole message on each queue.
	sendBytes       int                // Accepted so far of the current Send.
	readBytes       int                // Accepted so far for the oldest Read.
	awaitsReadySend bool               // Whether the first Send is the ready-to-receive message.
}

// receive reads from the socket and acts on all that came. It reports whether anything did.
func (q *queuePair) receive() (came bool) {
	in := &q.in
	for range maxReads {
		got, err := q.read()
		if !got {
			// After a failed write the cause is a Terminate, if one was still to be read.
			if err = cmp.Or(q.out.err, err); err != nil {
				q.stop(disconnection(err))
			}
			break
		}
		came = true
		q.parse()
		if q.err != nil || len(in.place) == 0 {
			break
		}
	}
	return came
}

func (q *queuePair) read() (bool, error) {
	if len(q.in.place) == 0 {
		return q.conn.Fill()
	}
	n, err := q.conn.ReadInto(q.in.place)
	q.in.place = q.in.place[n:]
	return n > 0, err
}

func (q *queuePair) parse() {
	in, input := &q.in, q.conn.Peek()
	rest := input
	for {
		if in.trailer == 0 {
			used := q.openSegment(rest)
			if used == 0 || q.err != nil {
				break
			}
			rest = rest[used:]
			in.place = q.late.divert(in.place)
			q.conn.Expect(len(in.place))
		}
		n := copy(in.place, rest)
		in.place, rest = in.place[n:], rest[n:]
		if len(in.place) > 0 || len(rest) < in.trailer {
			break
		}
		rest, in.trailer = rest[in.trailer:], 0
		q.late.keep(in.op, in.target)
		if in.last {
			q.endMessage()
			if q.err != nil {
				break
			}
		}
	}
	q.conn.Consume(len(input) - len(rest))
}

// openSegment checks the FPDU that input starts with and finds the place for its payload. It
// returns how many bytes it has dealt with, or zero if it needs more.
func (q *queuePair) openSegment(input []byte) int {
	if len(input) < taggedHeaderSize {
		return 0
	}
	in := &q.in
	size, headerSize := lengthSize+int(binary.BigEndian.Uint16(input)), untaggedHeaderSize
	if input[2]&flagTagged != 0 {
		headerSize = taggedHeaderSize
	}
	whole := size + trailerSize(size)
	op := opcode(input[3] & opcodeMask)
	placed := op != opReadRequest && op != opTerminate
	if size >= headerSize && (len(input) < headerSize || len(input) < whole && (q.crc || !placed)) {
		return 0
	}
	q.maySend, in.quoted = true, 0
	if size < headerSize {
		q.refuse(operationStream, "a segment of %d bytes, shorter than its header", size-lengthSize)
		return 0
	}
	if q.crc && checksum(0, input[:whole-crcSize]) != binary.LittleEndian.Uint32(input[whole-crcSize:]) {
		q.refuse(mpaCRC, "a damaged frame")
		return 0
	}
	in.quoted = copy(in.quote[:], input[:headerSize])
	if cause := in.decode(input[:headerSize]); cause != noFault {
		q.refuse(cause, "a segment with control bytes %#x", input[2:4])
		return 0
	}
	in.trailer = whole - size

	switch {
	case op == opWrite:
		q.placeTagged("an RDMA Write", size-headerSize, q.remoteGrant(in.key), verbs.RemoteWrite)
	case op == opReadResponse:
		q.openResponse(size - headerSize)
	case op == opTerminate:
		q.stop(terminated(input[headerSize:size]))
	case in.number != in.numbers[in.queue]+1:
		q.refuse(untaggedNumber, "message %d after message %d", in.number, in.numbers[in.queue])
	case op == opReadRequest:
		q.acceptRead(input[headerSize:size])
		return size
	default:
		q.openSend(size - headerSize)
	}
	return headerSize
}

// placeTagged finds the buffer in g that the header names. It does not check the key of an empty segment.
func (q *queuePair) placeTagged(what string, size int, g *grant, rights verbs.Access) {
	if size == 0 {
		return
	}
	in := &q.in
	var cause fault
	in.target = g
	if in.place, cause = g.reach(in.offset, size, rights); cause != noFault {
		q.refuse(cause.tagged(), "%s of %d bytes to key %#x", what, size, in.key)
	}
}

func (q *queuePair) openResponse(size int) {
	in, out := &q.in, &q.out
	if !q.awaitsResponse() {
		q.refuse(operationOpcode, "a Read Response that nothing asked for")
		return
	}
	sink := out.reads.Front().sink
	left := len(sink.Bytes) - in.readBytes
	switch {
	case in.key != sink.Key:
		q.refuse(taggedKey, "a Read Response to key %#x in place of %#x", in.key, sink.Key)
	case in.offset != verbs.Address(sink.Bytes)+uint64(in.readBytes) || size > left || in.last && size < left:
		q.refuse(taggedBounds, "a Read Response of %d bytes that is not the next of the %d still due", size, left)
	default:
		in.readBytes += size
		g, rights := q.sinkGrant(in.key)
		q.placeTagged("a Read Response", size, g, rights)
	}
}

// awaitsResponse reports whether the request of our oldest Read has been sent.
func (q *queuePair) awaitsResponse() bool {
	if q.out.reads.Len() == 0 {
		return false
	}
	w := q.out.unfinished(q.out.reads.Front().position)
	return w == nil || w.end <= q.conn.Sent()
}

func (q *queuePair) openSend(size int) {
	in := &q.in
	in.awaitsReadySend = in.awaitsReadySend && size == 0 && in.last
	if in.opened == in.filled && in.opened != in.posted && !in.awaitsReadySend {
		next := in.opened
		if q.config.AnyReceive {
			next = in.posted - in.opened - 1
		}
		in.current = *in.receives.at(next)
		in.opened++
	}
	receive := &in.current
	switch total := in.sendBytes + size; {
	case in.offset != uint64(in.sendBytes):
		q.refuse(untaggedOffset, "byte %d of a Send in place of byte %d", in.offset, in.sendBytes)
	case in.awaitsReadySend:
	case in.filled == in.posted:
		q.refuse(untaggedNoBuffer, "a Send while no receive was posted")
	case total > len(receive.To.Bytes):
		q.refuse(untaggedTooLong, "a Send of at least %d bytes for a receive of %d", total, len(receive.To.Bytes))
	default:
		in.target = q.checkSpan(&receive.To, verbs.LocalWrite)
		in.place, in.sendBytes = receive.To.Bytes[in.sendBytes:total], total
	}
}

func (q *queuePair) acceptRead(payload []byte) {
	in, out := &q.in, &q.out
	if len(payload) != readRequestSize || !in.last || in.offset != 0 {
		q.refuse(operationStream, "a Read Request that is not one segment of %d bytes", readRequestSize)
		return
	}
	in.quoted += copy(in.quote[in.quoted:], payload)
	if int(out.asked-out.answered) >= q.readsIn {
		q.refuse(operationStream, "more than the agreed %d Read Requests at once", q.readsIn)
		return
	}
	q.late.landWrites() // The peer may read what it has written.
	request := decodeReadRequest(payload)
	r := response{sink: request.sink}
	if request.size > 0 {
		var cause fault
		r.source = q.remoteGrant(request.source.Key)
		if r.data, cause = r.source.reach(request.source.Address, int(request.size), verbs.RemoteRead); cause != noFault {
			q.refuse(cause, "an RDMA Read of %d bytes from key %#x", request.size, request.source.Key)
			return
		}
	}
	*out.responses.at(out.asked) = r
	out.asked++
	in.numbers[readQueue]++
}

// endMessage acts on a message whose last byte has been placed.
func (q *queuePair) endMessage() {
	switch q.in.op {
	case opWrite, opReadRequest:
	case opReadResponse:
		r := q.out.reads.Pop()
		if r.window != nil {
			r.window.reads--
		}
		if w := q.out.unfinished(r.position); w != nil {
			w.waits = false
		}
		q.in.readBytes = 0
		q.retire()
	default:
		q.endSend()
	}
}

func (q *queuePair) endSend() {
	in := &q.in
	in.numbers[sendQueue]++
	if in.awaitsReadySend {
		in.awaitsReadySend = false
		return
	}
	c := verbs.Completion{ID: in.current.ID, Length: uint32(in.sendBytes)}
	if in.op.invalidates() {
		if !q.remoteInvalidation {
			q.refuse(protectionInvalidate, "a Send with Invalidate, which this device does not have")
			return
		}
		w := q.boundWindow(in.key)
		if w == nil || q.config.Type1Windows {
			q.refuse(protectionInvalidate, "a Send that invalidates key %#x, under which no type 2 window is bound", in.key)
			return
		}
		if q.servesPeerFrom(&w.grant) {
			q.refuse(protectionInvalidate, "a Send that invalidates key %#x while it is reading from it", in.key)
			return
		}
		w.region, c.Invalidated = nil, in.key
	}
	q.late.landWrites()
	in.filled++
	in.sendBytes = 0
	q.complete(c)
}
