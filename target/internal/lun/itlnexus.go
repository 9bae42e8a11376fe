package lun

import (
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
)

// itlNexus is an I_T_L nexus: one session's relation to one logical unit. It has their task set.
type itlNexus struct {
	nexus *Nexus
	disk  *Disk
	lun   uint16

	// Other nexuses change these.
	epoch        atomic.Uint32 // Incrementing it aborts every command in the task set.
	restrictions atomic.Uint32 // The restrictions that are in force.
	attentions   atomic.Uint32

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

func (itl *itlNexus) enter(c *Command) {
	c.inTaskSet, c.older, c.newer = true, itl.newest, nil
	if itl.newest == nil {
		itl.oldest = c
	} else {
		itl.newest.newer = c
	}
	itl.newest = c
	if c.isBarrier() {
		itl.barriers++
	}
}

func (itl *itlNexus) leave(c *Command) {
	c.inTaskSet = false
	if c.older == nil {
		itl.oldest = c.newer
	} else {
		c.older.newer = c.newer
	}
	if c.newer == nil {
		itl.newest = c.older
	} else {
		c.newer.older = c.older
	}
	if c.isBarrier() {
		itl.barriers--
	}
	if itl.dormant > 0 {
		itl.startDormant()
	}
	if itl.removed && itl.oldest == nil {
		itl.detach()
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

// startDormant runs the dormant commands that need wait no longer.
func (itl *itlNexus) startDormant() {
	for c := itl.oldest; c != nil; c = c.newer {
		if c.dormant && !c.HeldBack() {
			c.dormant = false
			itl.dormant--
			if itl.nexus.dispatch(c) {
				itl.nexus.channel.Finish(&c.op)
			}
		}
	}
}

// abortOwnTasks aborts the task set on behalf of its own nexus.
func (itl *itlNexus) abortOwnTasks() {
	for c := itl.oldest; c != nil; c = c.newer {
		c.abortState.Store(abortedByOwnNexus)
	}
}

// abort aborts the task set from any goroutine. The caller holds the disk's mu.
func (itl *itlNexus) abort() {
	itl.epoch.Add(1)
	itl.nexus.noteAborts()
}
