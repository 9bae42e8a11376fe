package initiator

import "time"

// Op is what a [Request] does.
type Op uint8

// The operations.
const (
	// OpRead fills Data from Offset.
	OpRead Op = iota
	// OpWrite stores Data at Offset.
	OpWrite
	// OpFlush makes durable every write that finished before it was submitted.
	OpFlush
	// OpDiscard lets the disk forget Length bytes at Offset, which may then read as anything. It fails
	// with [errors.ErrUnsupported] unless [Info.Thin].
	OpDiscard
	// OpWriteZeroes makes Length bytes at Offset read as zeros. It works on every disk.
	OpWriteZeroes
	// OpCommand sends Command.
	OpCommand
)

// Request is one operation on a [Queue], of any length. Offsets and lengths are whole blocks. It
// belongs to the queue from Submit until Poll or Wait returns it, and may then be used again.
// Requests that are in the queue together may run in any order.
type Request struct {
	Op     Op
	Offset int64
	// Data lies within [Queue.Memory].
	Data   []byte
	Length int64
	// FUA makes a write, discard or zeroing durable before it finishes.
	FUA bool
	// KeepAllocated keeps zeroing from freeing the space.
	KeepAllocated bool
	// Command's buffer lies within [Queue.Memory].
	Command Command
	// Tag is the caller's.
	Tag int

	// Err is the outcome. After an error any part of a write may have been stored.
	Err error
	// Transferred is how many bytes a Command moved.
	Transferred int
	Times

	progress
	session *session      // If this is set, no other session may send the request.
	done    chan struct{} // If this is set, it is signalled, and Poll and Wait do not return the request.
}

// progress is what the queue knows of a request that it is working on.
type progress struct {
	tasks      int    // How many of its parts have not ended.
	flushAfter bool   // Whether a flush must stand in for FUA.
	abandoned  func() // Set if its caller has given up on it, and called when it ends.
}

// Command is a SCSI command, with at most one of In and Out.
type Command struct {
	// CDB has 6 to 16 bytes.
	CDB []byte
	// In receives the disk's data.
	In []byte
	// Out is sent to the disk.
	Out []byte
}

// Times are readings of CLOCK_MONOTONIC, taken if [Options.Timestamps] is set.
type Times struct {
	// Submitted is the call of Submit, and Sent is when the first command went to the transport.
	Submitted, Sent time.Duration
	// Completed is when the last status arrived, by [Info.Clock], and Polled is when the request was
	// handed back.
	Completed, Polled time.Duration
}

// mutates reports whether the request may change the disk.
func (r *Request) mutates() bool {
	switch r.Op {
	case OpWrite, OpDiscard, OpWriteZeroes:
		return true
	case OpCommand:
		return len(r.Command.Out) > 0
	}
	return false
}
