package lun

import (
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
)

// path joins a nexus to a disk (an I_T_L nexus), and has their task set.
type path struct {
	nexus *Nexus
	disk  *Disk
	lun   uint16

	// Other nexuses change these.
	epoch      atomic.Uint32 // a step aborts every command in the task set
	closed     atomic.Uint32 // gates
	attentions atomic.Uint32

	// These belong to the owner of the nexus.
	oldest, newest *Command
	barriers       int32 // ORDERED and HEAD OF QUEUE commands
	dormant        int32

	// The disk's mu guards these.
	copies   map[byte]copyStatus // by list identifier
	stopped  bool                // by START STOP UNIT
	readOnly bool                // only the owner sets it
	removed  bool                // only the owner sets it
}

func (c *Command) isBarrier() bool {
	return c.Attribute == scsi.TaskOrdered || c.Attribute == scsi.TaskHeadOfQueue
}

func (p *path) enter(c *Command) {
	c.inTaskSet, c.older, c.newer = true, p.newest, nil
	if p.newest == nil {
		p.oldest = c
	} else {
		p.newest.newer = c
	}
	p.newest = c
	if c.isBarrier() {
		p.barriers++
	}
}

func (p *path) leave(c *Command) {
	c.inTaskSet = false
	if c.older == nil {
		p.oldest = c.newer
	} else {
		c.older.newer = c.newer
	}
	if c.newer == nil {
		p.newest = c.older
	} else {
		c.newer.older = c.older
	}
	if c.isBarrier() {
		p.barriers--
	}
	if p.dormant > 0 {
		p.advance()
	}
	if p.removed && p.oldest == nil {
		p.depart()
	}
}

// HeldBack reports whether task attributes make an admitted command wait for an older one.
func (c *Command) HeldBack() bool {
	if c.Attribute == scsi.TaskHeadOfQueue || c.Aborted() {
		return false
	}
	for older := c.older; older != nil; older = older.older {
		if c.Attribute == scsi.TaskOrdered || older.isBarrier() {
			return true
		}
	}
	return false
}

// advance runs the dormant commands that need wait no longer.
func (p *path) advance() {
	for c := p.oldest; c != nil; c = c.newer {
		if c.dormant && !c.HeldBack() {
			c.dormant = false
			p.dormant--
			if p.nexus.dispatch(c) {
				p.nexus.channel.Finish(&c.op)
			}
		}
	}
}

// drop aborts the task set on behalf of its own nexus.
func (p *path) drop() {
	for c := p.oldest; c != nil; c = c.newer {
		c.fate.Store(fateDropped)
	}
}

// abort aborts the task set from any goroutine. The caller holds the disk's mu.
func (p *path) abort() {
	p.epoch.Add(1)
	p.nexus.noteAborts()
}
