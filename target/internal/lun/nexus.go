package lun

import (
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/wait"
)

// NexusConfig describes a session.
type NexusConfig struct {
	InitiatorName string
	ISID          [6]byte
	TargetName    string
	// Disks is this initiator's LUN map. No number is above scsi.MaxLUN.
	Disks map[uint16]*Disk
	// Wake tells the owner to call Collect. Any goroutine may call it, the owner's
	// too, until Close. It must not block, or call the nexus.
	Wake func()
	// Watches says that the owner also wakes for AppendInterests, so that there can be flights.
	Watches bool
	// Relieve, if set, says that the owner calls Sprint. It starts a new owner in
	// place of one that has stalled there, on the terms of Wake.
	Relieve func()
}

// Nexus is an I_T nexus: one session's view of its disks. One goroutine owns it
// and calls its methods, none of which blocks but Close and Sprint.
type Nexus struct {
	port    port
	paths   []*path // by LUN, ascending; replaced under mu, never changed
	leaving []*path // out of the map, but with commands yet to come back

	batches   []*path // those with something to submit
	away      int     // commands that Collect is yet to return, but for dormant ones
	collected []*Command
	flights   flights
	watches   bool
	sprint    sprint
	relieve   func()

	news     atomic.Bool // Collect has something to do
	mu       sync.Mutex
	wake     func()
	finished queue
	aborts   bool
}

// NewNexus returns a nexus with no unit attention pending.
func NewNexus(config NexusConfig) *Nexus {
	n := &Nexus{wake: config.Wake, watches: config.Watches, relieve: config.Relieve, port: port{
		Initiator: strings.ToLower(config.InitiatorName),
		ISID:      hex.EncodeToString(config.ISID[:]),
		Target:    strings.ToLower(config.TargetName),
	}}
	n.SetDisks(config.Disks)
	return n
}

// Admit takes in a command; commands come in the order that the initiator gave
// them. Unless it is done already, Start or Withdraw must follow.
func (n *Nexus) Admit(c *Command) (done bool) {
	p := n.find(c.LUN)
	c.reset(n, p)
	if err := c.decode(); err != nil {
		c.Direction = scsi.NoData
		c.finish(err)
		return true
	}
	if p != nil {
		p.enter(c)
	}
	return false
}

// Start runs an admitted command that has its Data. Unless it is done on
// return, it comes back from Collect.
func (n *Nexus) Start(c *Command) (done bool) {
	if p := c.path; p != nil && p.barriers > 0 && c.heldBack() {
		c.dormant = true
		p.dormant++
		return false
	}
	if !n.dispatch(c) {
		return false
	}
	c.retire()
	return true
}

// dispatch runs a command inline if it can, and else sends it away.
func (n *Nexus) dispatch(c *Command) (done bool) {
	if c.operation.try != nil || c.Aborted() {
		if err := c.execute(c.operation.try); err == nil || !errors.Is(err, errWouldBlock) {
			c.finish(err)
			return true
		}
	}
	n.away++
	if n.relieve != nil && c.isBufferedWrite() {
		n.sprint.waiting.push(c)
	} else if !n.watches || !n.flights.launch(c) {
		n.batch(c)
	}
	return false
}

func (n *Nexus) batch(c *Command) {
	if c.path.batch.empty() {
		n.batches = append(n.batches, c.path)
	}
	c.path.batch.push(c)
}

// execute calls one of the operation's handlers, if the command may still run.
func (c *Command) execute(handler func(*Command) error) error {
	if c.Aborted() {
		return errAborted
	}
	if c.path != nil {
		if err := c.path.pass(c.operation.gates); err != nil {
			return err
		}
	}
	return handler(c)
}

// Withdraw ends an admitted command that was never started. If it was aborted,
// it gets its Status, or is Silent.
func (n *Nexus) Withdraw(c *Command) { c.retire() }

// retire is the last step of every command that was admitted.
func (c *Command) retire() {
	if c.Aborted() {
		c.endWith(scsi.StatusTaskAborted)
		c.Silent = c.fate.Load() == fateDropped
	}
	if c.inTaskSet {
		c.path.leave(c)
	}
}

// Submit hands the commands that could not run inline to their disks' workers.
// The owner calls it last in each turn: Collect and Withdraw can add to it too.
func (n *Nexus) Submit() {
	for _, p := range n.batches {
		p.disk.workers.submit(p.batch.take())
	}
	n.batches = n.batches[:0]
	n.flights.submit()
}

// AwaitsWorkers reports whether other goroutines have commands of this nexus.
func (n *Nexus) AwaitsWorkers() bool { return n.away > n.flights.count() }

// Collect returns the commands that have finished, in a slice that is valid
// until the next call. With aborts, commands of this nexus have been aborted
// since the last call: the owner withdraws those that it has not started.
func (n *Nexus) Collect() (done []*Command, aborts bool) {
	finished := n.landAll()
	if n.news.Load() {
		n.mu.Lock()
		finished.join(n.finished.take())
		aborts, n.aborts = n.aborts, false
		n.news.Store(false)
		n.mu.Unlock()
	}

	n.collected = n.collected[:0]
	for c := finished.pop(); c != nil; c = finished.pop() {
		n.away--
		c.retire()
		n.collected = append(n.collected, c)
	}
	if aborts {
		n.recallAborted()
	}
	return n.collected, aborts
}

// recallAborted gets back every aborted command that is only waiting.
func (n *Nexus) recallAborted() {
	for c := n.sprint.waiting.pop(); c != nil; c = n.sprint.waiting.pop() {
		n.batch(c)
	}
	n.Submit()
	for _, p := range slices.Concat(n.paths, n.leaving) {
		if p.oldest != nil {
			p.advance()
			p.disk.workers.sweep()
			p.disk.claims.interrupt()
		}
	}
}

// deliver returns a finished command to its nexus.
func (c *Command) deliver() {
	n := c.nexus
	n.mu.Lock()
	n.finished.push(c)
	n.announce()
	n.mu.Unlock()
}

func (n *Nexus) noteAborts() {
	n.mu.Lock()
	n.aborts = true
	n.announce()
	n.mu.Unlock()
}

// announce wakes the owner. The caller holds mu, so no wake can outlive Close.
func (n *Nexus) announce() {
	if !n.news.Swap(true) {
		n.wake()
	}
}

// Close is the loss of the nexus. It aborts every command, and waits until nothing
// else has any of them, or their buffers. Then it releases RESERVE(6).
func (n *Nexus) Close() {
	woken := make(chan struct{}, 1)
	n.mu.Lock()
	n.wake = func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	}
	n.mu.Unlock()

	for _, p := range n.paths {
		p.drop()
	}
	n.recallAborted()
	for n.Collect(); n.away > 0; n.Collect() {
		if n.Submit(); n.flights.count() > 0 {
			wait.Block(n.AppendInterests(nil))
		} else {
			<-woken
		}
	}
	n.Trim()
	for _, p := range slices.Concat(n.paths, n.leaving) {
		p.release()
	}
	n.paths, n.leaving = nil, nil
}
