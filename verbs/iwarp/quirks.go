package iwarp

// Quirks make the provider behave in ways that some cards do, or that the verbs specification allows.
// They are for testing code that must be right on hardware, and some of them cost speed. For a card
// with no windows, no remote invalidation or a Read depth of 1, use [Options.Limits].
type Quirks struct {
	// SendsPassReads lets later requests complete while an unsignalled Read is still in flight, as on
	// Chelsio's cards.
	SendsPassReads bool
	// LatePlacement keeps incoming data out of its buffer until the completion that guarantees its arrival. For
	// the peer's RDMA Write, that is the completion of its next Send.
	LatePlacement bool
	// NoInline leaves the bytes of a Send or a Write unread until the Poll that completes it. Without
	// it, Post copies them or hands them to the kernel.
	NoInline bool
	// LocalSink makes a Read name its sink by a local key, as on InfiniBand and RoCE.
	LocalSink bool
	// Type1Windows adds memory windows of type 1.
	Type1Windows bool
}
