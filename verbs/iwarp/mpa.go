package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

// The MPA request and reply: a key, flags, a revision, a length, and private data.
const (
	requestKey = "MPA ID Req Frame"
	replyKey   = "MPA ID Rep Frame"

	frameHeaderSize = len(requestKey) + 4
	maxPrivateData  = 512

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10 // From revision 2 on.

	firstRevision    = 1
	enhancedRevision = 2
)

// With flagEnhanced, private data starts with a word that holds IRD, ORD and these flags.
const (
	enhancedSize = 4
	depthMask    = 0x3fff

	peerToPeer   mode = 1 << 31
	readyBySend  mode = 1 << 30
	readyByWrite mode = 1 << 15
	readyByRead  mode = 1 << 14
	modeMask          = peerToPeer | readyBySend | readyByWrite | readyByRead
)

// mode says whether the connecting side opens with an empty ready-to-receive message, and which.
type mode uint32

// choose answers a request's mode. An empty Write costs least, and is the counter-proposal to a
// peer that names nothing.
func (m mode) choose() mode {
	if m&peerToPeer == 0 {
		return 0
	}
	for _, ready := range []mode{readyByWrite, readyByRead, readyBySend} {
		if m&ready != 0 {
			return peerToPeer | ready
		}
	}
	return peerToPeer | readyByWrite
}

var errNotMPA = errors.New("not a valid MPA frame")

// frame is an MPA request or reply.
type frame struct {
	revision             uint8
	markers, crc, reject bool
	private              []byte

	enhanced          bool // Whether the fields below are on the wire.
	readsIn, readsOut int
	mode              mode
}

func (f *frame) encode(key string) []byte {
	flags := flagIf(f.markers, flagMarkers) | flagIf(f.crc, flagCRC) | flagIf(f.reject, flagReject) | flagIf(f.enhanced, flagEnhanced)
	out := append([]byte(key), flags, f.revision, 0, 0)
	if f.enhanced {
		out = binary.BigEndian.AppendUint32(out, uint32(f.mode)|uint32(f.readsIn<<16|f.readsOut))
	}
	out = append(out, f.private...)
	binary.BigEndian.PutUint16(out[frameHeaderSize-2:], uint16(len(out)-frameHeaderSize))
	return out
}

func flagIf(set bool, flag byte) byte {
	if set {
		return flag
	}
	return 0
}

// readFrame reads one frame and no byte more. It gives up at the first byte that is not key's.
func readFrame(r io.Reader, key string) (*frame, error) {
	header := make([]byte, frameHeaderSize)
	for have := 0; have < len(header); {
		n, err := io.ReadAtLeast(r, header[have:], 1)
		if err != nil {
			return nil, err
		}
		have += n
		if start := string(header[:min(have, len(key))]); !strings.HasPrefix(key, start) {
			return nil, fmt.Errorf("%w: it starts with %q", errNotMPA, start)
		}
	}
	flags, length := header[len(key)], int(binary.BigEndian.Uint16(header[frameHeaderSize-2:]))
	f := &frame{revision: header[len(key)+1], markers: flags&flagMarkers != 0, crc: flags&flagCRC != 0, reject: flags&flagReject != 0}
	// Linux leaves flagEnhanced set in a rejection that has no private data.
	f.enhanced = flags&flagEnhanced != 0 && f.revision >= enhancedRevision && (!f.reject || length >= enhancedSize)
	if length > maxPrivateData || f.enhanced && length < enhancedSize {
		return nil, fmt.Errorf("%w: it claims %d bytes of private data", errNotMPA, length)
	}
	f.private = make([]byte, length)
	if _, err := io.ReadFull(r, f.private); err != nil {
		return nil, err
	}
	if f.enhanced {
		word := binary.BigEndian.Uint32(f.private)
		f.readsIn, f.readsOut, f.mode = int(word>>16&depthMask), int(word&depthMask), mode(word)&modeMask
		f.private = f.private[enhancedSize:]
	}
	return f, nil
}

// unsupported says what the frame asks for that this provider lacks, if anything.
func (f *frame) unsupported() error {
	switch {
	case f.revision < firstRevision || f.revision > enhancedRevision:
		return fmt.Errorf("the peer speaks MPA revision %d; set it to 1 or 2", f.revision)
	case f.markers:
		return errors.New("the peer demands MPA markers; turn them off there")
	}
	return nil
}
