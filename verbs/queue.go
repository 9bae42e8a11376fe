package verbs

import (
	"fmt"
	"iter"
	"time"
)

// QueueConfig sizes a queue pair and its completion queue.
type QueueConfig struct {
	// Sends and Receives are the lengths of the work queues. Each must be less than
	// [Limits.MaxRequests], and their sum at least two less than [Limits.MaxCompletions]: teardown
	// keeps a place in both.
	Sends, Receives int
	// Prepared is how many requests all calls to [QueuePair.Prepare] may add up to.
	Prepared int
	// Timestamps makes completions carry a time.
	Timestamps bool
	// Type1Windows makes [QueuePair.NewWindow] allocate windows of type 1 instead of type 2.
	Type1Windows bool
	// AnyReceive lets a message land in any posted receive, and not only the oldest. A provider in
	// software then uses the newest, whose memory is still in the cache.
	AnyReceive bool
	// PollsOnWake promises that the owner, once woken, calls Poll before it next calls Arm. A provider on a socket
	// then need not read in Arm, because the descriptor reports any input. That saves a system call.
	PollsOnWake bool
	// GrowQueues lets a provider in software take memory for its queues as they fill. Post and Poll
	// then allocate when a queue is longer than it has ever been.
	GrowQueues bool
}

// Chain names requests that [QueuePair.Prepare] has linked.
type Chain uint32

// QueuePair is a reliable connection with its own completion queue. One goroutine at a time may
// use it. A provider may make progress only inside its methods, so the owner keeps polling while
// it expects the peer to reach its memory. Post, Poll and Arm never block, and allocate only
// under [QueueConfig.GrowQueues].
type QueuePair interface {
	// NewWindow allocates a memory window.
	NewWindow() (Window, error)
	// Prepare builds the provider's linked form of requests, which run in the order given. The
	// caller keeps the requests and patches their fields between posts. A request may be part of
	// several chains.
	Prepare(requests ...Request) (Chain, error)
	// Post queues the receives and then the chains, reading the requests' fields now. A chain may
	// appear once per call. After an error the queue pair is good only for Close.
	Post(receives []Receive, chains []Chain) error
	// Poll takes a batch of completions, valid until the next Poll; see [Completions]. Once the
	// connection is broken and its successful completions are taken, Poll returns the cause. That
	// is a *[WorkError] if a request or the peer's access failed. Flushed requests are not reported.
	Poll() ([]Completion, error)
	// Arm asks for a wake-up on the next completion or failure. Those already queued do not count:
	// poll again before sleeping.
	Arm() (Wakeup, error)
	// Clock says where timestamps come from.
	Clock() Clock
	// Close disconnects, waits for a bounded time until the device has let go of all memory, and
	// frees the windows and the queues.
	Close() error
}

// Wakeup says what to sleep on, with poll(2) or epoll. Waking early is harmless.
type Wakeup struct {
	// FD is the same for the life of a queue pair. The owner wakes when it is readable.
	FD int
	// Writable asks to wake when FD is writable, too.
	Writable bool
	// Socket says that Poll costs a system call, where on a device only Arm does. An owner of many
	// queue pairs then does better to arm at once than to keep polling.
	Socket bool
}

// Completion reports a request or receive that succeeded. Each queue completes in order.
type Completion struct {
	ID uint64
	// Time is on the queue pair's [Clock], and zero without timestamps.
	Time time.Duration
	// Length is the size of a received message.
	Length uint32
	// Invalidated is the key that a received Send with Invalidate has invalidated, or zero.
	Invalidated Key
}

// Completions iterates over one batch of qp's completions. A broken connection yields its cause.
// What is left of the batch is lost if the loop ends early.
func Completions(qp QueuePair) iter.Seq2[*Completion, error] {
	return func(yield func(*Completion, error) bool) {
		batch, err := qp.Poll()
		if err != nil {
			yield(nil, err)
			return
		}
		for i := range batch {
			if !yield(&batch[i], nil) {
				return
			}
		}
	}
}

// Clock is the source of completion timestamps.
type Clock string

// The clocks.
const (
	NoClock       Clock = ""
	SoftwareClock Clock = "software" // CLOCK_MONOTONIC, read when the provider sees the completion.
	DeviceClock   Clock = "device"   // The adapter's clock, converted to the scale of CLOCK_MONOTONIC.
)

// Status is the kind of failure that broke a connection.
type Status string

// The statuses that both providers can report. A device may report others, by its own names.
const (
	LocalProtection Status = "local protection error"
	LocalLength     Status = "local length error"
	BindFailed      Status = "memory window bind error"
	RemoteAccess    Status = "remote access error"
	RemoteInvalid   Status = "remote invalid request error"
	RemoteOperation Status = "remote operation error"
	NoReceive       Status = "receiver not ready"
)

// WorkError is a failure of a request, of a receive, or of the peer's access to our memory.
type WorkError struct {
	Status Status
	Detail string
}

// Error implements error.
func (e *WorkError) Error() string {
	return fmt.Sprintf("RDMA %s: %s", e.Status, e.Detail)
}
