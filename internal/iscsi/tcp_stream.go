package iscsi

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/socket"
)

const (
	// tcpSegment is the largest data segment that we take on TCP.
	tcpSegment = 256 << 10
	digestSize = 4
	// Poll returns after turnPDUs, or once turnBytes are waiting to be sent, so that the peer can work on those
	// replies while we handle the remaining requests.
	turnPDUs  = 64
	turnBytes = 64 << 10
)

// tcpRole is the part of the TCP datamover that differs between the ends.
type tcpRole interface {
	// place returns the buffer into which a PDU's payload is read, or nil to discard the payload. It returns false
	// for a PDU that is to be passed whole to deliver instead.
	place(h *Header) (payload []byte, isData bool, err error)
	// placed is called after place, once the whole payload has arrived and its digest has been checked.
	placed(h *Header, payload []byte) error
	// deliver hands over any other PDU, or returns false to be asked again when a slot is free.
	deliver(pdu PDU) (bool, error)
}

// tcpStream frames PDUs on a socket, and holds each slot until the kernel has taken its bytes.
type tcpStream struct {
	socket *socket.Conn
	role   tcpRole
	events Events
	above  Backlogger
	params *Params
	crc    *crc32.Table

	capacity Capacity
	free     []Slot
	made     Slot // Slots from here on have never been used.
	ending   fifo.Queue[markedSlot]
	stalled  bool // Whether input waits for a slot.
	armed    bool // Whether the next Poll may skip reading the socket, because epoll will report any input.

	incoming incomingData
}

// markedSlot is a slot that waits until the output has been sent up to a mark.
type markedSlot struct {
	slot Slot
	mark socket.Mark
}

// incomingData is a data PDU whose header has been consumed.
type incomingData struct {
	active  bool
	header  Header
	payload []byte // Nil if it is being dropped.
	have    int
}

func (s *tcpStream) init(conn *socket.Conn, role tcpRole, commands int) {
	params := LoginParams()
	s.socket, s.role, s.params, s.above = conn, role, &params, noBacklog{}
	s.capacity = Capacity{Commands: commands, Spare: SpareSlots, Transfer: maxLength}
}

func (s *tcpStream) Capacity() Capacity { return s.capacity }

func (s *tcpStream) Wish(w *Wishes) {
	w[InitialR2T] = No
	w[MaxRecvDataSegmentLength] = tcpSegment
}

func (s *tcpStream) Enable(params *Params) error {
	s.params = params
	if params.HeaderDigest || params.DataDigest {
		s.crc = crc32.MakeTable(crc32.Castagnoli)
	}
	return nil
}

func (s *tcpStream) Reserve(Opcode) (Slot, bool) {
	if n := len(s.free); n > 0 {
		slot := s.free[n-1]
		s.free = s.free[:n-1]
		return slot, true
	}
	if int(s.made) == s.capacity.Commands+s.capacity.Spare {
		return NoSlot, false
	}
	s.made++
	return s.made - 1, true
}

// end frees a slot once all that is queued now has been sent.
func (s *tcpStream) end(slot Slot) { s.ending.Push(markedSlot{slot, s.socket.Queued()}) }

func padding(length int) int { return -length & 3 }

// send queues a PDU. Lent data must stay unchanged until its slot is released.
func (s *tcpStream) send(h *Header, data []byte, lent bool) {
	h.SetDataLength(len(data))
	wire := s.socket.Append(HeaderSize)
	*(*Header)(wire) = *h
	digests := h.Opcode() != OpLoginResponse
	if s.params.HeaderDigest && digests {
		binary.LittleEndian.PutUint32(s.socket.Append(digestSize), crc32.Checksum(wire, s.crc))
	}
	if len(data) == 0 {
		return
	}
	payload := data
	if lent {
		s.socket.Lend(data)
	} else {
		payload = s.socket.Append(len(data))
		copy(payload, data)
	}
	pad := s.socket.Append(padding(len(data)))
	if s.params.DataDigest && digests {
		binary.LittleEndian.PutUint32(s.socket.Append(digestSize), s.dataDigest(payload, pad))
	}
}

func (s *tcpStream) dataDigest(payload, pad []byte) uint32 {
	return crc32.Update(crc32.Checksum(payload, s.crc), s.crc, pad)
}

func (s *tcpStream) Flush() (released bool, err error) {
	if err := s.socket.Flush(); err != nil {
		return false, err
	}
	for s.ending.Len() > 0 && s.ending.Front().mark <= s.socket.Sent() {
		slot := s.ending.Pop().slot
		s.free = append(s.free, slot)
		s.events.Released(slot)
		released = true
	}
	return released, nil
}

func (s *tcpStream) Poll() (progress bool, err error) {
	limit := s.socket.Unsent() + turnBytes
	mayRead := !s.armed
	s.armed = false
	for range turnPDUs {
		// Read from the socket only until there is progress, so that replies go out before more is read.
		stepped, err := s.step(mayRead && !progress)
		if err == nil && !stepped && mayRead && !progress && !s.stalled && !s.awaitsPayload() {
			mayRead = false
			progress, err = s.socket.Fill()
			if progress {
				continue
			}
		}
		progress = progress || stepped
		if err != nil || !stepped || s.socket.Unsent()+s.above.Backlog() >= limit {
			return progress, err
		}
	}
	return progress, nil
}

// awaitsPayload reports whether the next bytes from the socket go straight to their place.
func (s *tcpStream) awaitsPayload() bool { return s.incoming.have < len(s.incoming.payload) }

// step consumes one PDU, or part of a data PDU, and reports whether it did.
func (s *tcpStream) step(mayRead bool) (bool, error) {
	if s.incoming.active {
		return s.continueData(mayRead)
	}
	input := s.socket.Peek()
	if len(input) < HeaderSize {
		return false, nil
	}
	h := (*Header)(input)
	headerEnd := HeaderSize + h.AHSLength()
	dataStart := headerEnd
	if s.params.HeaderDigest {
		dataStart += digestSize
		if len(input) < dataStart {
			return false, nil
		}
		if binary.LittleEndian.Uint32(input[headerEnd:]) != crc32.Checksum(input[:headerEnd], s.crc) {
			return false, Violation("wrong header digest; check the network path")
		}
	}
	length := h.DataLength()
	if length > s.params.MaxReceive {
		return false, Violation("a data segment of %d bytes is over the limit of %d", length, s.params.MaxReceive)
	}
	if len(input) < dataStart {
		return false, nil
	}

	payload, isData, err := s.role.place(h)
	if err != nil {
		return false, err
	}
	if isData {
		s.incoming = incomingData{active: true, header: *h, payload: payload}
		s.socket.Consume(dataStart)
		s.socket.Expect(length)
		_, err := s.continueData(false)
		return true, err
	}

	dataEnd := dataStart + length
	end := dataEnd + s.trailerSize(length)
	if len(input) < end {
		return false, nil
	}
	if err := s.checkTrailer(input[dataStart:dataEnd], input[dataEnd:end]); err != nil {
		return false, err
	}
	delivered, err := s.role.deliver(PDU{Header: h, AHS: input[HeaderSize:headerEnd], Data: input[dataStart:dataEnd]})
	s.stalled = !delivered
	if delivered {
		s.socket.Consume(end)
	}
	return delivered, err
}

func (s *tcpStream) continueData(mayRead bool) (progress bool, err error) {
	in := &s.incoming
	length := in.header.DataLength()
	if in.have < length {
		var n int
		if in.payload == nil {
			n = min(length-in.have, len(s.socket.Peek()))
			s.socket.Consume(n)
		} else if mayRead || len(s.socket.Peek()) > 0 {
			n, err = s.socket.ReadInto(in.payload[in.have:])
		}
		in.have += n
		progress = n > 0
		if err != nil || in.have < length {
			return progress, err
		}
	}
	size := s.trailerSize(length)
	if len(s.socket.Peek()) < size {
		return progress, nil
	}
	trailer := s.socket.Peek()[:size]
	s.socket.Consume(size)
	in.active = false
	if in.payload == nil {
		return true, nil
	}
	if err := s.checkTrailer(in.payload, trailer); err != nil {
		return true, err
	}
	return true, s.role.placed(&in.header, in.payload)
}

// dropIncoming stops placing a data PDU if its tag in the given field names slot.
func (s *tcpStream) dropIncoming(slot Slot, field Field) {
	if h := &s.incoming.header; s.incoming.active && h.Opcode() != OpCommand && SlotOf(h.Get(field)) == slot {
		s.incoming.payload = nil
	}
}

func (s *tcpStream) trailerSize(length int) int {
	if s.params.DataDigest && length > 0 {
		return padding(length) + digestSize
	}
	return padding(length)
}

func (s *tcpStream) checkTrailer(payload, trailer []byte) error {
	pad := padding(len(payload))
	if len(trailer) > pad && binary.LittleEndian.Uint32(trailer[pad:]) != s.dataDigest(payload, trailer[:pad]) {
		return Violation("wrong data digest; check the network path")
	}
	return nil
}

func (s *tcpStream) Arm() (reactor.Interest, error) {
	s.armed = true
	return reactor.Interest{FD: s.socket.FD(), Readable: !s.stalled, Writable: s.socket.Unsent() > 0}, nil
}

func (s *tcpStream) Trim() { s.socket.Trim() }

func (s *tcpStream) Close() error { return s.socket.Close() }

// entry returns a slot's place in a table that grows with the slots in use.
func entry[T any](table *[]T, slot Slot) *T {
	if missing := int(slot) + 1 - len(*table); missing > 0 {
		*table = append(*table, make([]T, missing)...)
	}
	return &(*table)[slot]
}
