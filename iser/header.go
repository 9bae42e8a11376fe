package iser

import (
	"encoding/binary"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs"
)

const (
	headerSize = 28
	// headersSize is where a PDU's data starts: after iSER's header and iSCSI's.
	headersSize = headerSize + iscsi.HeaderSize

	// The first byte is an opcode and flags.
	opcodeMask    = 0xf0
	opControl     = 0x10
	opHello       = 0x20
	opHelloReply  = 0x30
	hasWriteKey   = 0x08
	hasReadKey    = 0x04
	helloVersions = 0xaa // The highest and the current version, 10 each.

	writeKeyOffset = 4
	readKeyOffset  = 16
	helloOffset    = 2 // Of a Hello's IRD and a HelloReply's ORD.
)

// The flags in the first of the four bytes of private data.
const (
	noZeroBasedAddresses = 0x80
	noRemoteInvalidation = 0x40
)

// header is the iSER header. A key of zero is absent.
type header struct {
	// write is where the target fetches a write's solicited bytes; it addresses the first of them.
	write verbs.Remote
	// read is where the target puts a read's bytes.
	read verbs.Remote
}

// put writes both headers of a control message.
func (h header) put(message []byte, pdu *iscsi.Header, dataLength int) {
	clear(message[:headerSize])
	message[0] = opControl
	if h.write.Key != 0 {
		message[0] |= hasWriteKey
		putRemote(message[writeKeyOffset:], h.write)
	}
	if h.read.Key != 0 {
		message[0] |= hasReadKey
		putRemote(message[readKeyOffset:], h.read)
	}
	placed := (*iscsi.Header)(message[headerSize:])
	*placed = *pdu
	placed.SetDataLength(dataLength)
}

func putRemote(field []byte, remote verbs.Remote) {
	binary.BigEndian.PutUint32(field, uint32(remote.Key))
	binary.BigEndian.PutUint64(field[4:], remote.Address)
}

func parseRemote(field []byte) verbs.Remote {
	return verbs.Remote{Key: verbs.Key(binary.BigEndian.Uint32(field)), Address: binary.BigEndian.Uint64(field[4:])}
}

// parse decodes a control message. The PDU points into it.
func parse(message []byte) (h header, pdu iscsi.PDU, err error) {
	if len(message) < headersSize || message[0]&opcodeMask != opControl {
		return h, pdu, iscsi.Violation("a message of %d bytes is not an iSER control PDU", len(message))
	}
	if message[0]&hasWriteKey != 0 {
		h.write = parseRemote(message[writeKeyOffset:])
	}
	if message[0]&hasReadKey != 0 {
		h.read = parseRemote(message[readKeyOffset:])
	}
	pdu.Header = (*iscsi.Header)(message[headerSize:])
	rest := message[headersSize:]
	if len(rest) == 0 && pdu.Opcode() == iscsi.OpCommand && h.write.Key != 0 {
		// libiscsi 1.19 declares immediate data, sends none, and offers the whole buffer instead.
		pdu.SetDataLength(0)
	}
	ahs, length := pdu.AHSLength(), pdu.DataLength()
	if ahs+length > len(rest) {
		return h, pdu, iscsi.Violation("a PDU declares %d bytes after its header, and has %d", ahs+length, len(rest))
	}
	pdu.AHS, pdu.Data = rest[:ahs], rest[ahs:ahs+length]
	return h, pdu, nil
}

func isHello(message []byte) bool {
	return len(message) >= headerSize && message[0]&opcodeMask == opHello
}

func putHelloReply(message []byte, reads int) {
	clear(message[:headerSize])
	message[0], message[1] = opHelloReply, helloVersions
	binary.BigEndian.PutUint16(message[helloOffset:], uint16(reads))
}

func privateData(invalidation bool) []byte {
	if invalidation {
		return []byte{noZeroBasedAddresses, 0, 0, 0}
	}
	return []byte{noZeroBasedAddresses | noRemoteInvalidation, 0, 0, 0}
}

// offersInvalidation reports whether a peer's private data offers remote invalidation. A peer that sent none,
// which reads as zeros, does not offer it.
func offersInvalidation(private []byte) bool {
	return len(private) > 0 && private[0]&(noZeroBasedAddresses|noRemoteInvalidation) == noZeroBasedAddresses
}
