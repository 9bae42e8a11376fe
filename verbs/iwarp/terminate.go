package iwarp

import (
	"encoding/binary"
	"fmt"

	"github.com/goiser/goiser/verbs"
)

// fault is the cause in a Terminate: four bits of layer, four of error type and eight of code.
type fault uint16

const (
	localCatastrophe fault = 0x0000

	protectionKey        fault = 0x0100
	protectionBounds     fault = 0x0101
	protectionRights     fault = 0x0102
	protectionInvalidate fault = 0x0109

	operationVersion fault = 0x0205
	operationOpcode  fault = 0x0206
	operationStream  fault = 0x0207

	taggedKey     fault = 0x1100
	taggedBounds  fault = 0x1101
	taggedVersion fault = 0x1104

	untaggedQueue    fault = 0x1201
	untaggedNoBuffer fault = 0x1202
	untaggedNumber   fault = 0x1203
	untaggedOffset   fault = 0x1204
	untaggedTooLong  fault = 0x1205
	untaggedVersion  fault = 0x1206

	mpaCRC             fault = 0x2002
	mpaInsufficientIRD fault = 0x2006

	noFault fault = 0xffff // No layer has this number.

	faultTypeMask fault = 0xff00
)

// A Terminate's payload is a control word, then those headers of the offending segment that its
// flags announce.
const (
	terminateControlSize = 4

	quotesLength      = 0x80
	quotesDDPHeader   = 0x40
	quotesReadRequest = 0x20
)

func (f fault) String() string {
	text := "an error"
	switch f {
	case localCatastrophe:
		text = "a local failure"
	case protectionKey, taggedKey:
		text = "an invalid key"
	case protectionBounds, taggedBounds:
		text = "an access out of bounds"
	case protectionRights:
		text = "an access that the key does not allow"
	case protectionInvalidate:
		text = "a key that cannot be invalidated"
	case operationVersion, taggedVersion, untaggedVersion:
		text = "an unknown protocol version"
	case operationOpcode:
		text = "an unexpected operation"
	case operationStream:
		text = "a broken message stream"
	case untaggedQueue, untaggedNumber, untaggedOffset:
		text = "a message out of sequence"
	case untaggedNoBuffer:
		text = "a message with no buffer waiting"
	case untaggedTooLong:
		text = "a message too long for its buffer"
	case mpaCRC:
		text = "a wrong CRC"
	case mpaInsufficientIRD:
		text = "too low a depth for RDMA Reads"
	}
	return fmt.Sprintf("%s (layer %d, type %d, code %#02x)", text, uint16(f>>12), uint16(f>>8&0xf), uint8(f))
}

func (f fault) status() verbs.Status {
	switch kind := f & faultTypeMask; {
	case f == untaggedNoBuffer:
		return verbs.NoReceive
	case f == operationVersion || f == operationOpcode || f == operationStream || f == taggedVersion || kind == untaggedQueue&faultTypeMask:
		return verbs.RemoteInvalid
	case kind == protectionKey || kind == taggedKey:
		return verbs.RemoteAccess
	default:
		return verbs.RemoteOperation
	}
}

// tagged returns DDP's form of a protection fault. An access-rights fault has none, because only RDMAP checks
// rights.
func (f fault) tagged() fault {
	switch f {
	case protectionKey:
		return taggedKey
	case protectionBounds:
		return taggedBounds
	default:
		return f
	}
}

// terminated returns the error for a Terminate from the peer.
func terminated(payload []byte) error {
	if len(payload) < terminateControlSize {
		return &verbs.WorkError{Status: verbs.RemoteOperation, Detail: "the peer ended the connection without a cause"}
	}
	cause := fault(binary.BigEndian.Uint16(payload))
	return &verbs.WorkError{Status: cause.status(), Detail: "the peer ended the connection over " + cause.String()}
}

// fail breaks the connection for a mistake made on this side.
func (q *queuePair) fail(status verbs.Status, format string, args ...any) {
	q.terminate(localCatastrophe, nil, &verbs.WorkError{Status: status, Detail: fmt.Sprintf(format, args...)})
}

// refuse breaks the connection over the segment that is being received.
func (q *queuePair) refuse(cause fault, format string, args ...any) {
	status := cause.status()
	if cause == untaggedTooLong {
		status = verbs.LocalLength
	}
	detail := fmt.Sprintf("the peer sent %s: %v", fmt.Sprintf(format, args...), cause)
	q.terminate(cause, q.in.quote[:q.in.quoted], &verbs.WorkError{Status: status, Detail: detail})
}

// abandon is terminate for a caller that does not hold the lock.
func (q *queuePair) abandon(cause fault, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.terminate(cause, nil, err)
}

// terminate breaks the connection and tells the peer why, quoting the headers of its segment.
func (q *queuePair) terminate(cause fault, quote []byte, err error) {
	if q.err != nil {
		return
	}
	if !q.maySend {
		q.stop(err)
		return
	}
	q.flush() // What came before the mistake still succeeds.
	q.stop(err)
	control := make([]byte, terminateControlSize)
	binary.BigEndian.PutUint16(control, uint16(cause))
	control[2] = flagIf(len(quote) > 0, quotesLength|quotesDDPHeader) | flagIf(len(quote) > untaggedHeaderSize, quotesReadRequest)
	q.queueSegment(&header{op: opTerminate, last: true, queue: terminateQueue, number: 1}, control, quote)
	q.flush()
}

// stop breaks the connection. From here on no registered memory is read or written.
func (q *queuePair) stop(err error) {
	if q.err == nil {
		q.err = err
		if q.conn != nil {
			q.conn.ReturnLoans()
		}
	}
}
