package iwarp

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/goiser/goiser/verbs"
)

// An FPDU is a length, a DDP segment, padding to a multiple of four, and a CRC field that is there
// even when unused. The header sizes here include the length.
const (
	lengthSize         = 2
	taggedHeaderSize   = lengthSize + 14
	untaggedHeaderSize = lengthSize + 18
	crcSize            = 4
	readRequestSize    = 28

	flagTagged   = 0x80
	flagLast     = 0x40
	ddpVersion   = 0x01
	ddpMask      = 0x03
	rdmapVersion = 0x40
	rdmapMask    = 0xc0
	opcodeMask   = 0x0f
)

// opcode is an RDMAP operation.
type opcode uint8

const (
	opWrite opcode = iota
	opReadRequest
	opReadResponse
	opSend
	opSendInvalidate
	opSendSolicited
	opSendSolicitedInvalidate
	opTerminate
)

func (op opcode) tagged() bool { return op == opWrite || op == opReadResponse }

func (op opcode) invalidates() bool { return op == opSendInvalidate || op == opSendSolicitedInvalidate }

func (op opcode) headerSize() int {
	if op.tagged() {
		return taggedHeaderSize
	}
	return untaggedHeaderSize
}

// The queues of untagged messages. Each numbers its messages from 1.
const (
	sendQueue uint32 = iota
	readQueue
	terminateQueue
	queueCount
)

func (op opcode) queue() uint32 {
	switch op {
	case opReadRequest:
		return readQueue
	case opTerminate:
		return terminateQueue
	default:
		return sendQueue
	}
}

// header is the DDP and RDMAP header of a segment.
type header struct {
	op     opcode
	last   bool
	key    verbs.Key // Tagged: the buffer's. Untagged: the one to invalidate.
	queue  uint32    // Untagged only.
	number uint32    // Untagged only.
	offset uint64    // Tagged: an address. Untagged: from the start of the message.
}

// encode fills out, which has the opcode's headerSize.
func (h *header) encode(out []byte, payloadSize int) {
	binary.BigEndian.PutUint16(out, uint16(len(out)-lengthSize+payloadSize))
	out[2] = flagIf(h.op.tagged(), flagTagged) | flagIf(h.last, flagLast) | ddpVersion
	out[3] = rdmapVersion | byte(h.op)
	binary.BigEndian.PutUint32(out[4:], uint32(h.key))
	if h.op.tagged() {
		binary.BigEndian.PutUint64(out[8:], h.offset)
		return
	}
	binary.BigEndian.PutUint32(out[8:], h.queue)
	binary.BigEndian.PutUint32(out[12:], h.number)
	binary.BigEndian.PutUint32(out[16:], uint32(h.offset))
}

// decode reads in, which has the size that its tagged flag calls for.
func (h *header) decode(in []byte) fault {
	tagged := len(in) == taggedHeaderSize
	h.op, h.last, h.key = opcode(in[3]&opcodeMask), in[2]&flagLast != 0, verbs.Key(binary.BigEndian.Uint32(in[4:]))
	switch {
	case in[2]&ddpMask != ddpVersion && tagged:
		return taggedVersion
	case in[2]&ddpMask != ddpVersion:
		return untaggedVersion
	case in[3]&rdmapMask != rdmapVersion:
		return operationVersion
	case h.op > opTerminate || h.op.tagged() != tagged:
		return operationOpcode
	case tagged:
		h.offset = binary.BigEndian.Uint64(in[8:])
		return noFault
	}
	h.queue, h.number = binary.BigEndian.Uint32(in[8:]), binary.BigEndian.Uint32(in[12:])
	h.offset = uint64(binary.BigEndian.Uint32(in[16:]))
	if h.queue != h.op.queue() {
		return untaggedQueue
	}
	return noFault
}

// trailerSize returns how much follows size bytes of header and payload.
func trailerSize(size int) int { return -size&3 + crcSize }

func checksum(sum uint32, data []byte) uint32 {
	return crc32.Update(sum, crc32.MakeTable(crc32.Castagnoli), data) // The table is made once.
}

// readRequest is the payload of an RDMA Read Request.
type readRequest struct {
	sink, source verbs.Remote
	size         uint32
}

func (r readRequest) encode(out []byte) {
	binary.BigEndian.PutUint32(out, uint32(r.sink.Key))
	binary.BigEndian.PutUint64(out[4:], r.sink.Address)
	binary.BigEndian.PutUint32(out[12:], r.size)
	binary.BigEndian.PutUint32(out[16:], uint32(r.source.Key))
	binary.BigEndian.PutUint64(out[20:], r.source.Address)
}

func decodeReadRequest(in []byte) readRequest {
	return readRequest{
		sink:   verbs.Remote{Key: verbs.Key(binary.BigEndian.Uint32(in)), Address: binary.BigEndian.Uint64(in[4:])},
		size:   binary.BigEndian.Uint32(in[12:]),
		source: verbs.Remote{Key: verbs.Key(binary.BigEndian.Uint32(in[16:])), Address: binary.BigEndian.Uint64(in[20:])},
	}
}
