// Package iscsi is what both ends share of RFC 7143: the PDU codec, text keys and their negotiation,
// CHAP, the datamover interface, and the datamover for TCP.
package iscsi

import "encoding/binary"

// HeaderSize is the size of the basic header segment.
const HeaderSize = 48

// Header is a basic header segment in wire form. Its methods read and write fields in place.
type Header [HeaderSize]byte

// PDU is a received PDU. Its bytes belong to the datamover, and are valid only until Received returns.
type PDU struct {
	*Header
	AHS, Data []byte
}

// Field is the offset of a 32-bit field. The same offset has different names in different PDUs.
type Field int

// The 32-bit fields.
const (
	TaskTag        Field = 16 // Initiator Task Tag.
	TransferTag    Field = 20 // Target Transfer Tag.
	ExpectedLength Field = 20 // Command.
	ReferencedTag  Field = 20 // Task management request.
	CmdSN          Field = 24
	StatSN         Field = 24
	ExpStatSN      Field = 28
	ExpCmdSN       Field = 28
	MaxCmdSN       Field = 32
	RefCmdSN       Field = 32 // Task management request.
	DataSN         Field = 36 // Data-In and Data-Out.
	R2TSN          Field = 36
	ExpDataSN      Field = 36 // Response.
	BufferOffset   Field = 40
	Residual       Field = 44 // Response and Data-In.
	DesiredLength  Field = 44 // R2T.
)

const (
	immediateBit  = 0x40
	opcodeMask    = 0x3f
	functionMask  = 0x7f
	attributeMask = 0x07
	stageMask     = 0x03
)

// NewHeader returns a header with the fields that every PDU has.
func NewHeader(op Opcode, flags Flags, taskTag uint32) (h Header) {
	h[0], h[1] = byte(op), byte(flags)
	h.Set(TaskTag, taskTag)
	return h
}

// Get reads a 32-bit field.
func (h *Header) Get(f Field) uint32 { return binary.BigEndian.Uint32(h[f:]) }

// Set writes a 32-bit field.
func (h *Header) Set(f Field, value uint32) { binary.BigEndian.PutUint32(h[f:], value) }

// Opcode returns the type of the PDU.
func (h *Header) Opcode() Opcode { return Opcode(h[0] & opcodeMask) }

// Immediate reports whether the request is outside command ordering.
func (h *Header) Immediate() bool { return h[0]&immediateBit != 0 }

// SetImmediate takes the request out of command ordering.
func (h *Header) SetImmediate() { h[0] |= immediateBit }

// Has reports whether any of flags is set.
func (h *Header) Has(flags Flags) bool { return Flags(h[1])&flags != 0 }

// Flags returns the whole second byte.
func (h *Header) Flags() Flags { return Flags(h[1]) }

// Raise sets flags.
func (h *Header) Raise(flags Flags) { h[1] |= byte(flags) }

// AHSLength returns the size in bytes of the additional header segments.
func (h *Header) AHSLength() int { return 4 * int(h[4]) }

// DataLength returns the size of the data segment, without padding.
func (h *Header) DataLength() int { return int(h[5])<<16 | int(h[6])<<8 | int(h[7]) }

// SetDataLength writes the size of the data segment.
func (h *Header) SetDataLength(n int) { h[5], h[6], h[7] = byte(n>>16), byte(n>>8), byte(n) }

// LUN returns the logical unit number in its wire form.
func (h *Header) LUN() uint64 { return binary.BigEndian.Uint64(h[8:]) }

// SetLUN writes the logical unit number.
func (h *Header) SetLUN(lun uint64) { binary.BigEndian.PutUint64(h[8:], lun) }

// CDB returns a command's descriptor block.
func (h *Header) CDB() *[16]byte { return (*[16]byte)(h[32:]) }

// Attribute returns a command's task attribute.
func (h *Header) Attribute() byte { return h[1] & attributeMask }

// Function returns a task management request's function, or a logout request's reason.
func (h *Header) Function() byte { return h[1] & functionMask }

// Response returns the response code of a SCSI, task management or logout response, or a Reject's reason.
func (h *Header) Response() byte { return h[2] }

// SetResponse writes what Response reads.
func (h *Header) SetResponse(code byte) { h[2] = code }

// Status returns the SCSI status of a response or Data-In.
func (h *Header) Status() byte { return h[3] }

// SetStatus writes the SCSI status.
func (h *Header) SetStatus(status byte) { h[3] = status }

// Stages returns a login PDU's current and next stage.
func (h *Header) Stages() (current, next Stage) {
	return Stage(h[1] >> 2 & stageMask), Stage(h[1] & stageMask)
}

// StageFlags returns the flags of a login PDU that stays in a stage, or leaves it if next differs.
func StageFlags(current, next Stage) Flags {
	if current == next {
		return Flags(current << 2)
	}
	return Transit | Flags(current<<2|next)
}

// MinVersion returns the lowest version that a login request accepts. The only version is 0.
func (h *Header) MinVersion() byte { return h[3] }

// ISID returns the initiator's part of a login's session identifier.
func (h *Header) ISID() *[6]byte { return (*[6]byte)(h[8:]) }

// TSIH returns the target's part of a login's session identifier.
func (h *Header) TSIH() uint16 { return binary.BigEndian.Uint16(h[14:]) }

// SetTSIH writes what TSIH reads.
func (h *Header) SetTSIH(tsih uint16) { binary.BigEndian.PutUint16(h[14:], tsih) }

// CID returns the connection identifier of a login or logout request.
func (h *Header) CID() uint16 { return binary.BigEndian.Uint16(h[20:]) }

// LoginStatus returns a login response's status.
func (h *Header) LoginStatus() LoginStatus { return LoginStatus(binary.BigEndian.Uint16(h[36:])) }

// SetLoginStatus writes a login response's status.
func (h *Header) SetLoginStatus(s LoginStatus) { binary.BigEndian.PutUint16(h[36:], uint16(s)) }

// Event returns an asynchronous message's event.
func (h *Header) Event() byte { return h[36] }

// SetLogoutRequest makes an asynchronous message ask for a logout within the given seconds.
func (h *Header) SetLogoutRequest(seconds uint16) {
	h[36] = EventLogoutRequest
	binary.BigEndian.PutUint16(h[42:], seconds)
}

// Sequence is the target's numbering of a session. The datamover stamps it on each PDU as it leaves,
// so that numbers follow the order on the wire.
type Sequence struct {
	StatSN, ExpCmdSN, MaxCmdSN uint32
}

// Stamp numbers a PDU of the target's.
func (s *Sequence) Stamp(h *Header) {
	h.Set(ExpCmdSN, s.ExpCmdSN)
	h.Set(MaxCmdSN, s.MaxCmdSN)
	if h.Opcode() != OpDataIn || h.Has(HasStatus) {
		h.Set(StatSN, s.StatSN)
	}
	if h.AdvancesStatSN() {
		s.StatSN++
	}
}

// AdvancesStatSN reports whether a PDU of the target's uses up a status number.
func (h *Header) AdvancesStatSN() bool {
	switch h.Opcode() {
	case OpDataIn:
		return h.Has(HasStatus)
	case OpNOPIn:
		return h.Get(TaskTag) != NoTag
	case OpR2T:
		return false
	default:
		return true
	}
}
