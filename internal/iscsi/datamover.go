package iscsi

import (
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/reactor"
)

// Slot names the datamover's resources for one exchange. Slots are small numbers, fit to index a
// table. A slot is in use from Reserve, or from the arrival of a request, until it is Released.
type Slot int

// NoSlot comes with the PDUs that an initiator receives.
const NoSlot Slot = -1

// An initiator's task tag, and a target's transfer tag, holds a slot in its low slotBits and a count of uses above
// them. A late PDU for an earlier task in the same slot therefore has another tag.
const slotBits = 12

// Tag returns the tag for one use of the slot.
func (s Slot) Tag(use uint32) uint32 { return use<<slotBits | uint32(s) }

// SlotOf returns the slot in a tag. A peer can send any tag, so check the result before using it as an index.
func SlotOf(tag uint32) Slot { return Slot(tag & (1<<slotBits - 1)) }

const (
	// MaxCommands is the most commands that a session may have in flight. Even with the spare slots, no slot's
	// number reaches the one in NoTag.
	MaxCommands = 1024
	// SpareSlots is how many slots a session has beyond its commands, for immediate PDUs.
	SpareSlots = 8
)

// Capacity is what a datamover can carry.
type Capacity struct {
	// Commands is how many may be in flight, and Spare how many slots there are besides.
	Commands, Spare int
	// Transfer is the most data in one command of an initiator's.
	Transfer int
}

// Mover carries one connection's PDUs and data (RFC 5047). One goroutine at a time may use it, and only Close may
// block. It calls its Events only from inside Poll and Flush.
//
// To end a slot is to say that nothing more will be sent for it. The mover calls Released once it has also
// finished with the slot's buffer.
type Mover interface {
	Capacity() Capacity
	// Wish adjusts the values that we offer at login to what the transport allows.
	Wish(*Wishes)
	// Enable starts the full feature phase. A target calls it before its last login response, and
	// an initiator after. The mover keeps params, and may lower its MaxSend.
	Enable(params *Params) error

	// Reserve takes a slot for a PDU of the given type, if one is free.
	Reserve(Opcode) (Slot, bool)
	// SendControl queues a copy of a PDU, and ends its slot.
	SendControl(slot Slot, h *Header, data []byte)
	// Release ends a slot with nothing more to send, and abandons its data transfer.
	Release(Slot)

	// Poll handles a batch of what has arrived, and reports whether there was anything.
	Poll() (bool, error)
	// Flush starts sending what is queued, and reports whether that caused any event.
	Flush() (bool, error)
	// Arm returns the descriptor and events to wait for. Call Poll once more before waiting.
	Arm() (reactor.Interest, error)
	// Trim frees what an idle connection does not need.
	Trim()
	// Close ends the connection. When it returns no buffer is in use, and no more events come.
	Close() error
}

// Events is the layer above a Mover.
type Events interface {
	// Received delivers a PDU. On a target each PDU comes with a slot, which the receiver must end. An error ends
	// the connection.
	Received(slot Slot, pdu PDU) error
	// Released says that an ended slot is free, and that neither the mover nor the peer can reach
	// its data buffer any more.
	Released(Slot)
}

// TargetMover is a target's datamover.
type TargetMover interface {
	Mover
	// Attach must come before any other call.
	Attach(TargetEvents, *Sequence)
	// Buffers returns the arena that data must come from, once a normal session is enabled.
	Buffers() *arena.Arena
	// GetData fetches data[have:] for a write command, whose first have bytes came as unsolicited data. Once that
	// has finished, another call fetches the bytes that follow.
	GetData(slot Slot, data []byte, have int)
	// PutData sends a command's data, if any, then its response with a copy of the sense segment,
	// and ends its slot.
	PutData(slot Slot, data []byte, response *Header, sense []byte)
}

// PieceSender is a [TargetMover] that can send a command's data in several calls, as all of ours can.
type PieceSender interface {
	// PutPiece sends the next part of a read's data, and PutData the last. The mover's events must be
	// [PieceEvents].
	PutPiece(slot Slot, data []byte)
}

// PieceEvents is the layer above a [PieceSender].
type PieceEvents interface {
	// PieceSent says that the data of PutPiece may be changed. It does not come once the slot has been ended.
	PieceSent(Slot)
}

// Recaller is a [TargetMover] whose peer can still access the buffer of GetData after DataReceived, until the slot
// is released. With other movers, the buffer is free as soon as DataReceived is called.
type Recaller interface {
	// Recall revokes the peer's access before the slot is ended. The mover's events must be [RecallEvents].
	Recall(Slot)
}

// RecallEvents is the layer above a [Recaller].
type RecallEvents interface {
	// Recalled says that the buffer may be lent to others. It does not come once the slot has been ended.
	Recalled(Slot)
}

// Relocator is a [TargetMover] whose PutData takes data from outside its arena too.
type Relocator interface {
	// Relocate copies the unsent part of such data to buffer, and sends it from there. Only one command's data may
	// be outside the arena at a time.
	Relocate(data, buffer []byte)
}

// TargetEvents is the layer above a TargetMover.
type TargetEvents interface {
	Events
	// DataReceived says that GetData has finished.
	DataReceived(Slot)
	// DataLost says that GetData has failed, because a DataSN was missing from the Data-Out PDUs.
	DataLost(Slot)
}

// Lender is a [TargetEvents] that can give a command its buffer before it has the whole PDU, so that long
// immediate data goes from the socket straight to its place.
type Lender interface {
	// LendEarly returns a buffer for the command's immediate data, or nil. If it returns one, the next call of
	// Received is for this command, with its data in that buffer.
	LendEarly(command *Header) []byte
}

// Backlogger is an [Events] that answers some requests only after Poll has returned.
type Backlogger interface {
	// Backlog returns how many bytes of data those answers will carry. Poll returns early once they and the queued
	// replies add up to a batch, so that the peer can start to work on it.
	Backlog() int
}

type noBacklog struct{}

func (noBacklog) Backlog() int { return 0 }

// BackloggerOf returns events if it is a Backlogger, and otherwise one with no backlog.
func BackloggerOf(events Events) Backlogger {
	if b, ok := events.(Backlogger); ok {
		return b
	}
	return noBacklog{}
}

// InitiatorMover is an initiator's datamover.
type InitiatorMover interface {
	Mover
	// Attach must come before any other call.
	Attach(Events)
	// SendCommand queues a command whose task tag is made from slot, and moves its data in the
	// direction that its flags name. It sets the final flag and the data length. The status comes
	// as a Response or a Data-In; the caller then ends the slot with Release.
	SendCommand(slot Slot, h *Header, data []byte) error
}
