package backend

import "errors"

// Identifier is a Backend that is the same storage wherever it is opened. Its
// disk's serial number and NAA derive from the ID.
type Identifier interface {
	// ID never changes, and no other storage has it.
	ID() string
}

// Repeater is a Backend that can write one block many times without being sent
// each copy.
type Repeater interface {
	// WriteSame fills a range, whose length is a multiple of the block's.
	WriteSame(block []byte, off, length int64) error
}

// ErrStandby is how a Shared backend refuses I/O while this server is not the
// active one.
var ErrStandby = errors.New("this server does not own the storage")

// Shared is a Backend that several servers open at once. At most one of them is
// active, and may do I/O. Together they keep a small record with the storage.
type Shared interface {
	// Join enrolls this server under a name that no other has. It calls observe before it returns, and then
	// whenever the view may have changed, until leave is called. Calls to observe run one at a time, and each
	// returns once no I/O that the view forbids is running.
	Join(name string, observe func(View)) (leave func(), err error)

	// TakeOver makes this server the active one. Once it returns nil, no write of
	// the server that was active can land.
	TakeOver() error

	// Update replaces the record atomically and durably, calling change again if
	// another server got in first. Once it returns nil, this server has observed
	// the new record, and no server does I/O without having observed it. The
	// others that are running get the note with it.
	Update(change func(record []byte) (next, note []byte, err error)) error
}

// View is what a server knows of a Shared backend.
type View struct {
	// Servers counts those that have joined. Each keeps its number, from 1 up.
	Servers int
	// Self is this server's number, and Active the active one's, or zero.
	Self, Active int
	// Size is the present length in bytes.
	Size int64
	// Record is empty until the first Update. Note is empty except in the call
	// that another server's Update causes.
	Record, Note []byte
}
