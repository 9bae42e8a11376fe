package iwarp

import "slices"

// maxHeldBytes bounds the bytes held back for writes, and those for reads. Beyond it, data is placed early.
const maxHeldBytes = 16 << 20

// latePlacement holds incoming payloads back from their buffers, for [Quirks.LatePlacement]. On a
// nil pointer its methods do nothing, and payloads are placed as they arrive.
type latePlacement struct {
	// The segment that is arriving goes to scratch instead of to destination.
	scratch, destination []byte

	writes heldData // Of the peer's RDMA Writes and Sends.
	reads  heldData // Of the responses to our Reads.
}

// heldData is payloads in their order of arrival.
type heldData struct {
	bytes    []byte
	segments []heldSegment
}

type heldSegment struct {
	destination []byte
	target      *grant // What holds destination.
}

// divert returns where to put a segment that belongs in place.
func (l *latePlacement) divert(place []byte) []byte {
	if l == nil {
		return place
	}
	l.scratch, l.destination = slices.Grow(l.scratch[:0], len(place))[:len(place)], place
	return l.scratch
}

// holdsSegment reports whether a segment has been diverted and not yet kept.
func (l *latePlacement) holdsSegment() bool { return l != nil && len(l.destination) > 0 }

// keep holds the diverted segment, which has now arrived whole.
func (l *latePlacement) keep(op opcode, target *grant) {
	if !l.holdsSegment() {
		return
	}
	held := &l.writes
	if op == opReadResponse {
		held = &l.reads
	}
	if len(held.bytes) > maxHeldBytes {
		held.land()
	}
	held.bytes = append(held.bytes, l.scratch...)
	held.segments = append(held.segments, heldSegment{l.destination, target})
	l.destination = nil
}

func (l *latePlacement) landWrites() {
	if l != nil {
		l.writes.land()
	}
}

func (l *latePlacement) landReads() {
	if l != nil {
		l.reads.land()
	}
}

// landIn places the data that is held back for g, whose key is about to be invalidated.
func (l *latePlacement) landIn(g *grant) {
	if l == nil {
		return
	}
	for _, held := range []*heldData{&l.writes, &l.reads} {
		if slices.ContainsFunc(held.segments, func(s heldSegment) bool { return s.target == g }) {
			held.land()
		}
	}
}

func (h *heldData) land() {
	rest := h.bytes
	for _, s := range h.segments {
		rest = rest[copy(s.destination, rest):]
	}
	h.bytes, h.segments = h.bytes[:0], h.segments[:0]
}
