package lun

import (
	"encoding/hex"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/ioq"
)

// NexusConfig describes a session.
type NexusConfig struct {
	InitiatorName string
	ISID          [6]byte
	TargetName    string
	// Disks is this initiator's LUN map. No number is above scsi.MaxLUN.
	Disks map[uint16]*Disk
	// ReadOnly has the LUNs that this initiator may only read.
	ReadOnly map[uint16]bool
	// Wake tells the owner to call Collect. Any goroutine may call it, at any time. It must not
	// block, or call the nexus.
	Wake func()
	// Refused, if set, is called by the owner with each command that is refused, before that is done.
	Refused func(*Command, Refusal)
}

// Nexus is an I_T nexus: one session's view of its disks. One goroutine at a time owns it
// and calls its methods, none of which blocks.
type Nexus struct {
	id       nexusID
	itls     []*itlNexus     // In ascending order of LUN. The slice is replaced under mu, and never changed.
	leaving  []*itlNexus     // Those that have been removed, but have commands yet to come back.
	readOnly map[uint16]bool // by LUN

	channel   *ioq.Channel
	collected []*Command
	wake      func()
	refused   func(*Command, Refusal)
	aborts    atomic.Bool // commands have been aborted since the last Collect
	mu        sync.Mutex
}

// NewNexus returns a nexus with no unit attention pending.
func NewNexus(config NexusConfig) *Nexus {
	n := &Nexus{channel: ioq.NewChannel(config.Wake), wake: config.Wake, refused: config.Refused, id: nexusID{
		Initiator: strings.ToLower(config.InitiatorName),
		ISID:      hex.EncodeToString(config.ISID[:]),
		Target:    strings.ToLower(config.TargetName),
	}}
	n.SetAccess(config.Disks, config.ReadOnly)
	return n
}

// Admit takes in a command; commands come in the order that the initiator gave
// them. Unless it is done already, Start or Withdraw must follow.
func (n *Nexus) Admit(c *Command) (done bool) {
	itl := n.find(c.LUN)
	c.reset(n, itl)
	if err := c.decode(); err != nil {
		c.Direction = scsi.NoData
		c.finish(err)
		c.noteFailure()
		return true
	}
	if itl != nil {
		itl.enter(c)
	}
	return false
}

// Start runs an admitted command that has its Data. Unless it is done on
// return, it comes back from Collect.
func (n *Nexus) Start(c *Command) (done bool) {
	if itl := c.itl; itl != nil && itl.barriers > 0 && c.HeldBack() {
		c.dormant = true
		itl.dormant++
		return false
	}
	if !n.dispatch(c) {
		return false
	}
	c.retire()
	return true
}

// Withdraw ends an admitted command that was never started, or is between pieces. If it was aborted,
// it gets its Status, or is Silent.
func (n *Nexus) Withdraw(c *Command) { c.retire() }

// retire is the last step of every command that was admitted.
func (c *Command) retire() {
	if c.Aborted() {
		c.endWith(scsi.StatusTaskAborted)
		c.Silent = c.abortState.Load() == abortedByOwnNexus
	}
	if c.Status != scsi.StatusGood {
		c.noteFailure()
	}
	if c.inTaskSet {
		c.itl.leave(c)
	}
}

// Channel returns the nexus's channel. In each turn the owner has a runner run it, then calls the nexus's
// Collect, and last the channel's Submit, since Collect and Withdraw can start dormant commands.
func (n *Nexus) Channel() *ioq.Channel { return n.channel }

// Collect returns the commands that have finished, or that have finished a piece, in a slice
// that is valid until the next call. With aborts, commands of this nexus have been aborted
// since the last call: the owner withdraws those that it has not started.
func (n *Nexus) Collect() (done []*Command, aborts bool) {
	aborts = n.aborts.Load() && n.aborts.Swap(false)
	n.collected = n.collected[:0]
	for _, op := range n.channel.Collect() {
		c := (*Command)(op.Client.(*client))
		c.finish(op.Err)
		if !c.nextPiece() {
			c.retire()
		}
		n.collected = append(n.collected, c)
	}
	if aborts {
		n.interruptAborted()
	}
	return n.collected, aborts
}

// interruptAborted ends every aborted command that is only waiting: for an older command, a worker or a lock.
func (n *Nexus) interruptAborted() {
	n.channel.SubmitAll()
	for _, itl := range slices.Concat(n.itls, n.leaving) {
		if itl.oldest != nil {
			itl.startDormant()
			itl.disk.queue.Interrupt()
		}
		for c := itl.oldest; c != nil; c = c.newer {
			if v := c.copyingOn.Load(); v != nil {
				v.Interrupt()
			}
		}
	}
}

func (n *Nexus) noteAborts() {
	n.aborts.Store(true)
	n.wake()
}

// Close is the loss of the nexus. It aborts every command, and releases RESERVE(6). It does not
// wait. The owner withdraws the commands that it has not started, and calls Collect for as long
// as the channel is busy. Each disk is let go of as soon as its own commands are back.
func (n *Nexus) Close() {
	for _, itl := range slices.Concat(n.itls, n.leaving) {
		itl.abortOwnTasks()
	}
	n.SetDisks(nil)
	n.interruptAborted()
}
