package regpool

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs"
)

// Strategy is how a command's buffer is opened to the peer.
type Strategy string

// The strategies.
const (
	// Window binds a memory window for each command. It is the default.
	Window Strategy = "window"
	// PerCommand registers and deregisters each buffer. It stands in on devices without windows.
	PerCommand Strategy = "per-command"
	// Static opens all buffers under one lasting key, and so trusts the peer with them.
	Static Strategy = "static"
)

// ParseStrategy reads a strategy's name, in any letter case. The empty name is the default.
func ParseStrategy(name string) (Strategy, error) {
	switch s := Strategy(strings.ToLower(name)); s {
	case "":
		return Window, nil
	case Window, PerCommand, Static:
		return s, nil
	}
	return "", fmt.Errorf("unknown registration strategy %q; use %s, %s or %s", name, Window, PerCommand, Static)
}

// Role is the end of a connection that a pool serves.
type Role int

// The roles.
const (
	Initiator Role = iota
	Target
)

const (
	// MessageSize is the size of every receive and of the largest send: iSER's header, iSCSI's,
	// and a login's data segment.
	MessageSize = 28 + iscsi.HeaderSize + iscsi.LoginSegment

	headerSize = 256 // The send buffer of an ordinary slot.
	minSpare   = 2
	minChunk   = 4096 // The largest disk block.

	// Bind, Send and a Data-Out. A local invalidation waits until those have completed.
	initiatorRequests = 3
	// Any of Write and Send, Bind and Read, Invalidate and Send.
	targetRequests = 2
)

// ErrDeviceTooSmall means that not even one command fits a device's limits.
var ErrDeviceTooSmall = errors.New("the RDMA device is too small")

// Needs is what a connection would like.
type Needs struct {
	Role     Role
	Commands int
	// Strategy is an initiator's choice.
	Strategy Strategy
	// LockedMemory is the most that the connection's receives and headers may pin. Zero is no limit.
	LockedMemory int
}

// Plan is what a connection gets.
type Plan struct {
	Role Role
	// Strategy is empty for a target that need not open its buffers. A target with Static must have
	// a domain and buffers that no other connection uses.
	Strategy Strategy
	// Commands is how many may be in flight, and Spare how many slots there are for other PDUs.
	Commands, Spare int
	// ShortOfMemory says that locked memory, not the device, cut Commands down.
	ShortOfMemory bool
	// RequestsPerCommand is the most send-queue entries that a slot holds at once.
	RequestsPerCommand int
	// Sends and Receives are the lengths of the work queues.
	Sends, Receives int
	// Unsolicited says whether data may follow a command unasked: an initiator can gather it, or a
	// target has a receive for one Data-Out per command.
	Unsolicited bool
	// Chunk is the most bytes that one key may open or one request may move. Larger I/O is cut up.
	Chunk int
}

// Slots returns the number of ordinary slots.
func (p Plan) Slots() int { return p.Commands + p.Spare }

// NewPlan fits a connection's needs to a device.
func NewPlan(limits verbs.Limits, needs Needs) (Plan, error) {
	p := Plan{Role: needs.Role, RequestsPerCommand: initiatorRequests, Chunk: limits.MaxTransfer / minChunk * minChunk}
	if needs.Role == Target {
		p.RequestsPerCommand = targetRequests
	}
	var err error
	if p.Strategy, err = strategyFor(limits, needs); err != nil {
		return Plan{}, err
	}
	if limits.MaxTransfer < MessageSize {
		return Plan{}, tooSmall(fmt.Sprintf("its largest message is %d bytes, and iSER needs %d", limits.MaxTransfer, MessageSize))
	}

	// Each queue keeps a place for teardown and one for the login's slot.
	const kept = 2
	wanted := min(max(needs.Commands, 1), iscsi.MaxCommands)
	slots := min(wanted+iscsi.SpareSlots, (limits.MaxRequests-kept)/p.RequestsPerCommand,
		(limits.MaxCompletions-2*kept)/(p.RequestsPerCommand+1))
	if p.Strategy == Window {
		slots = min(slots, limits.MaxWindows)
	}
	if slots <= minSpare {
		return Plan{}, tooSmall(fmt.Sprintf("one command needs %d work requests and %d completions, and it has %d and %d",
			(minSpare+1)*p.RequestsPerCommand+kept, (minSpare+1)*(p.RequestsPerCommand+1)+2*kept, limits.MaxRequests, limits.MaxCompletions))
	}
	if affordable := needs.LockedMemory / (MessageSize + headerSize); limits.PinsMemory && needs.LockedMemory > 0 && affordable < slots {
		// If even the smallest plan is too much, registering it fails with the remedy.
		slots, p.ShortOfMemory = max(affordable, minSpare+1), true
	}
	p.Spare = min(iscsi.SpareSlots, max(slots-wanted, slots/4, minSpare))
	p.Commands = slots - p.Spare
	p.Sends, p.Receives = slots*p.RequestsPerCommand+1, slots

	if needs.Role == Initiator {
		p.Unsolicited = limits.MaxSpans > 1
	} else if more := slots + p.Commands; !p.ShortOfMemory && more < limits.MaxRequests && p.Sends+more+kept <= limits.MaxCompletions {
		p.Unsolicited, p.Receives = true, more
	}
	return p, nil
}

func strategyFor(limits verbs.Limits, needs Needs) (Strategy, error) {
	hasWindows := limits.MaxWindows > minSpare
	if needs.Role == Initiator {
		strategy, err := ParseStrategy(string(needs.Strategy))
		if strategy == Window && !hasWindows {
			return PerCommand, nil
		}
		return strategy, err
	}
	switch {
	case !limits.RemoteSink:
		return "", nil
	case hasWindows:
		return Window, nil
	}
	return Static, nil
}

func tooSmall(why string) error {
	return fmt.Errorf("%w: %s; use another device, or iser+tcp://", ErrDeviceTooSmall, why)
}

// QueueConfig returns the sizes of the queue pair that the plan needs.
func (p Plan) QueueConfig() verbs.QueueConfig {
	return verbs.QueueConfig{Sends: p.Sends, Receives: p.Receives, Prepared: p.Slots()*preparedPerSlot + 1}
}
