package arena

import "math"

// Account is one borrower's share of an arena. It keeps returned buffers for reuse, so a busy owner
// takes no lock. One goroutine at a time may use it.
type Account struct {
	arena        *Arena
	group        *group
	wake         func()
	quota        int
	lent, cached int // In bytes.
	cache        [orders][]int32

	// queued is set from joining the group's queue until the grant is taken or given up. Meanwhile
	// the arena's lock guards the rest.
	queued   bool
	admitted bool // Whether the group has let it on to the arena's queue.
	wanted   int
	granted  int32
}

// Open returns an account that may hold quota bytes, at least MaxBuffer. Any goroutine may call wake,
// which must not block, to say that a Get that failed is worth repeating.
func (a *Arena) Open(quota int, wake func()) *Account {
	return &Account{arena: a, group: &group{room: math.MaxInt}, quota: quota, wake: wake}
}

// Get lends a buffer of 1 to MaxBuffer bytes, with stale contents. If it returns nil, repeat it after
// the next Put or wake-up, or else call StopWaiting.
func (c *Account) Get(size int) []byte {
	order := orderOf(size)
	if c.lent+sizeOf(order) > c.quota {
		return nil
	}
	var first int32
	if n := len(c.cache[order]); n > 0 && !c.queued && !c.arena.short.Load() {
		first, c.cache[order] = c.cache[order][n-1], c.cache[order][:n-1]
		c.cached -= sizeOf(order)
	} else if first = c.borrow(order); first == none {
		return nil
	}
	c.lent += sizeOf(order)
	start := int(first) << pageShift
	return c.arena.memory[start : start+size : start+sizeOf(order)]
}

func (c *Account) borrow(order int) int32 {
	a := c.arena
	a.mu.Lock()
	defer a.mu.Unlock()
	if c.queued && c.wanted != order {
		c.leaveQueue()
	}
	if !c.queued {
		if c.lent+c.cached+sizeOf(order) > c.quota {
			c.emptyCache()
		}
		if g := c.group; a.waiting.Len()+g.waiting.Len() == 0 && g.room >= sizeOf(order) {
			if first := a.take(order); first != none {
				g.room -= sizeOf(order)
				return first
			}
		}
		c.queued, c.admitted, c.wanted, c.granted = true, false, order, none
		c.group.waiting.Push(c)
		a.heldBack++
		c.emptyCache()
	}
	a.serve(c.group)
	c.queued = c.granted == none
	return c.granted
}

// Put takes back a buffer from Get. Its length may have changed, but not its start or capacity.
func (c *Account) Put(buffer []byte) {
	order := orderOf(cap(buffer))
	offset, ours := Offset(c.arena.memory, buffer[:cap(buffer)])
	if c.lent -= sizeOf(order); !ours || c.lent < 0 {
		panic("arena: a buffer was returned that is not on loan")
	}
	c.cache[order] = append(c.cache[order], int32(offset>>pageShift))
	c.cached += sizeOf(order)
	if c.arena.short.Load() {
		c.Trim()
	}
}

// Trim returns the buffers kept for reuse. Call it before sleeping.
func (c *Account) Trim() {
	if c.cached > 0 {
		c.arena.mu.Lock()
		defer c.arena.mu.Unlock()
		c.emptyCache()
		c.arena.serve(c.group)
	}
}

// StopWaiting gives up the place that a failed Get took.
func (c *Account) StopWaiting() {
	if c.queued {
		c.arena.mu.Lock()
		defer c.arena.mu.Unlock()
		c.leaveQueue()
		c.arena.serve(c.group)
	}
}

// Close ends the account. Every buffer must be back.
func (c *Account) Close() {
	if c.lent != 0 {
		panic("arena: an account was closed with buffers on loan")
	}
	c.StopWaiting()
	c.Trim()
	c.arena.leave(c.group)
}

func (c *Account) leaveQueue() {
	c.queued = false
	same := func(other *Account) bool { return other == c }
	if !c.admitted {
		c.group.waiting.DeleteFunc(same)
		c.arena.heldBack--
		return
	}
	if c.group.room += sizeOf(c.wanted); c.granted != none {
		c.arena.give(c.granted, c.wanted)
	} else {
		c.arena.waiting.DeleteFunc(same)
	}
}

func (c *Account) emptyCache() {
	for order, buffers := range c.cache {
		for _, first := range buffers {
			c.arena.give(first, order)
		}
		c.cache[order] = buffers[:0]
	}
	c.group.room += c.cached
	c.cached = 0
}
