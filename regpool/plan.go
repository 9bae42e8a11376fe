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
	// Window binds a type 2 memory window for each command. It is the default.
	Window Strategy = "window"
	// Type1Window binds a type 1 memory window for each command, and unbinds it afterwards. It is the fallback for
	// devices that have only that type.
	Type1Window Strategy = "type1-window"
	// PerCommand registers and deregisters each buffer. It is the fallback for devices without windows.
	PerCommand Strategy = "per-command"
	// Static opens all buffers under one lasting key, and so trusts the peer with them.
	Static Strategy = "static"
)

// ParseStrategy reads a strategy's name, in any letter case. The empty name is the default.
func ParseStrategy(name string) (Strategy, error) {
	switch s := Strategy(strings.ToLower(name)); s {
	case "":
		return Window, nil
	case Window, Type1Window, PerCommand, Static:
		return s, nil
	}
	return "", fmt.Errorf("unknown registration strategy %q; use %s, %s, %s or %s", name, Window, Type1Window, PerCommand, Static)
}

func (s Strategy) bindsWindows() bool { return s == Window || s == Type1Window }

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

	// An initiator's slot posts at most a Bind, a Send and a Data-Out at once. It posts a local invalidation only
	// after those have completed.
	initiatorRequests = 3
	// A target's slot posts one pair at a time: Write and Send, Bind and Read, or Invalidate and Send.
	targetRequests = 2
)

// ErrDeviceTooSmall means that a device lacks something that the connection needs, or that not even
// one command fits its limits.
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
	// Unsolicited says whether unsolicited data can be used. For an initiator, the device can gather a header and
	// data in one Send. For a target, there is a receive for one Data-Out per command.
	Unsolicited bool
	// Chunk is the most bytes that one key may open or one request may move. Larger I/O is cut up.
	Chunk int
	// RemoteInvalidation says whether this end supports Send with Invalidate for a command's key. It is used only
	// if both ends do.
	RemoteInvalidation bool
}

// Slots returns the number of ordinary slots.
func (p Plan) Slots() int { return p.Commands + p.Spare }

// PlanFor is [NewPlan] for a device, which it also checks for the operations that the role needs. Its
// errors name the device.
func PlanFor(device verbs.Device, needs Needs) (Plan, error) {
	limits := device.Limits()
	plan, err := NewPlan(limits, needs)
	switch {
	case err != nil:
	case limits.MaxSpans < 1:
		err = lacks("takes no scatter/gather entry in a work request" + deviceRemedy)
	case needs.Role == Target && limits.MaxReadsOut < 1:
		err = lacks("cannot issue RDMA Reads, by which a target fetches the data of writes" + deviceRemedy)
	case needs.Role == Initiator && limits.MaxReadsIn < 1:
		err = lacks("cannot answer RDMA Reads, by which a target fetches the data of writes" + deviceRemedy)
	default:
		return plan, nil
	}
	return Plan{}, fmt.Errorf("%s: %w", device.Name(), err)
}

// NewPlan fits a connection's needs to a device's limits.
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

	// Each queue reserves one entry for teardown and one for the login's slot.
	const kept = 2
	wanted := min(max(needs.Commands, 1), iscsi.MaxCommands)
	slots := min(wanted+iscsi.SpareSlots, (limits.MaxRequests-kept)/p.RequestsPerCommand,
		(limits.MaxCompletions-2*kept)/(p.RequestsPerCommand+1))
	switch p.Strategy {
	case Window:
		slots = min(slots, limits.MaxWindows)
	case Type1Window:
		slots = min(slots, limits.MaxType1Windows)
	}
	if slots <= minSpare {
		return Plan{}, tooSmall(fmt.Sprintf("one command needs %d work requests and %d completions, and it has %d and %d",
			(minSpare+1)*p.RequestsPerCommand+kept, (minSpare+1)*(p.RequestsPerCommand+1)+2*kept, limits.MaxRequests, limits.MaxCompletions))
	}
	if affordable := needs.LockedMemory / (MessageSize + headerSize); limits.PinsMemory && needs.LockedMemory > 0 && affordable < slots {
		// If even the smallest plan does not fit, registration fails later with an error that says what to do.
		slots, p.ShortOfMemory = max(affordable, minSpare+1), true
	}
	p.Spare = min(iscsi.SpareSlots, max(slots-wanted, slots/4, minSpare))
	p.Commands = slots - p.Spare
	p.Sends, p.Receives = slots*p.RequestsPerCommand+1, slots

	// A device need not have Send with Invalidate unless it has type 2 windows, and bnxt_re's driver
	// accepts one but posts an invalid opcode.
	invalidates := limits.MaxWindows > 0 && !limits.NoRemoteInvalidation
	p.RemoteInvalidation = invalidates && (needs.Role == Target || p.Strategy == Window)

	if needs.Role == Initiator {
		p.Unsolicited = limits.MaxSpans > 1
	} else if more := slots + p.Commands; !p.ShortOfMemory && more < limits.MaxRequests && p.Sends+more+kept <= limits.MaxCompletions {
		p.Unsolicited, p.Receives = true, more
	}
	return p, nil
}

func strategyFor(limits verbs.Limits, needs Needs) (Strategy, error) {
	hasType2, hasType1 := limits.MaxWindows > minSpare, limits.MaxType1Windows > minSpare
	if needs.Role == Target {
		switch {
		case !limits.RemoteSink:
			return "", nil
		case hasType2:
			return Window, nil
		}
		// A type 1 window would be open to every session in the domain that a target's sessions share.
		return Static, nil
	}
	strategy, err := ParseStrategy(string(needs.Strategy))
	switch {
	case strategy == Type1Window && !hasType1:
		return "", lacks("has no type 1 memory windows; use the default registration strategy")
	case strategy != Window || hasType2:
		return strategy, err
	case hasType1:
		return Type1Window, nil
	}
	return PerCommand, nil
}

const deviceRemedy = "; use another device, or iser+tcp://"

func tooSmall(why string) error { return fmt.Errorf("%w: %s%s", ErrDeviceTooSmall, why, deviceRemedy) }

// lacks is the [ErrDeviceTooSmall] of a device that is without some feature.
type lacks string

func (l lacks) Error() string { return "the RDMA device " + string(l) }
func (lacks) Unwrap() error   { return ErrDeviceTooSmall }

// QueueConfig returns the sizes of the queue pair that the plan needs.
func (p Plan) QueueConfig() verbs.QueueConfig {
	return verbs.QueueConfig{
		Sends: p.Sends, Receives: p.Receives, Prepared: p.Slots()*preparedPerSlot + 1,
		Type1Windows: p.Strategy == Type1Window,
	}
}
