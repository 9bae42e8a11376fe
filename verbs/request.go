package verbs

// Request is a work request for the send queue: a *[Send], *[Write], *[Read], *[Bind] or
// *[Invalidate]. The memory that it names belongs to the device until the request, or a later one
// on the same queue, has completed. A [Read] is the exception: only its own completion counts.
type Request interface {
	// Common returns the fields that every request has.
	Common() *Work
}

// Work is the part common to all requests.
type Work struct {
	// ID comes back in the completion. The two highest values are reserved for providers.
	ID uint64
	// Signal asks for a completion on success. A request holds its place in the send queue until
	// its own completion, or a later one, has been polled.
	Signal bool
}

// Common implements [Request].
func (w *Work) Common() *Work { return w }

// Send delivers Head followed by Tail into the peer's next receive.
type Send struct {
	Work
	Head Span
	Tail Span // May be empty.
	// Invalidate, if not zero, is a key of the peer's that becomes invalid when the message arrives.
	Invalidate Key
}

// Write is an RDMA Write.
type Write struct {
	Work
	From Span
	To   Remote
}

// Read is an RDMA Read. Signal every Read whose data matters: on some cards a later request
// completes while an unsignalled Read is still in flight.
//
// Where [Limits.RemoteSink] is set, To.Key is the remote key of a region or window that allows
// [RemoteWrite].
type Read struct {
	Work
	From Remote
	To   Span
}

// Bind is fast registration: it opens Bytes to the peer under Key. A type 2 window must be new or
// invalidated. A type 1 window loses its previous key, and stays closed if Bytes is empty.
type Bind struct {
	Work
	Window Window // Fixed once prepared.
	Region Region // Fixed once prepared.
	Bytes  []byte
	Access Access
	Key    Key // The Next of the window's previous key.
}

// Invalidate invalidates the key of a bound type 2 window. If the key is already invalid, the connection breaks.
type Invalidate struct {
	Work
	Key Key
}

// Receive is a buffer for one incoming Send. Receives are used in the order posted, and each
// gives a completion.
type Receive struct {
	ID uint64
	To Span
}
