package backend

// Starter is a Backend that can run reads and writes asynchronously, with no goroutine waiting for
// each. It suits storage across a network, which needs many transfers in flight.
type Starter interface {
	// Start begins a transfer and returns true, or returns false, and ReadAt or WriteAt is called
	// instead. It must not wait for the storage, because a connection waits on it.
	//
	// After true, the backend must call t.Complete exactly once, from any goroutine. It may do so
	// before Start returns. The transfer and its Data are lent until that call.
	Start(t *Transfer) bool
}

// Transfer is a read or a write that a Starter is asked to run.
type Transfer struct {
	Write bool
	// Durable asks for a write to be on stable storage before it completes. A backend that cannot
	// promise this declines the transfer.
	Durable bool
	Data    []byte
	Offset  int64
	Completer
}

// Completer takes the outcome of a Transfer.
type Completer interface {
	// Complete ends the transfer, and does not block. A nil error says that all of Data was moved.
	// After any other, the target repeats the transfer with ReadAt or WriteAt, whose outcome stands.
	Complete(err error)
}
