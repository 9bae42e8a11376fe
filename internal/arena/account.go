package arena

// Account is one borrower's share of an arena. It keeps returned buffers for reuse, so a busy owner
// takes no lock. One goroutine at a time may use it.
type Account struct {
	arena        *Arena
	disk         *diskShare
	wake         func()
	quota        int
	lent, cached int // In bytes.
	cache        [orders][]int32

	// queued is true from when the account starts to wait for a buffer until it takes the granted buffer or gives
	// up. During that time the arena's lock guards the fields below.
	queued   bool
	admitted bool // Whether it has moved from its disk's queue to its domain's.
	wanted   int
	granted  int32
}

// Open returns an account that may hold quota bytes, which must be at least MaxBuffer. The arena calls wake, from
// any goroutine, when a Get that failed is worth repeating. wake must not block.
func (a *Arena) Open(owner Owner, quota int, wake func()) *Account {
	a.mu.Lock()
	defer a.mu.Unlock()
	return &Account{arena: a, disk: a.join(owner), quota: quota, wake: wake}
}

// Get lends a buffer of 1 to MaxBuffer bytes, which still holds old data. If it returns nil, call it again after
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
	} else {
		first = c.borrow(order)
		if first == none {
			return nil
		}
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
		if d := c.disk; d.waiting.Len()+d.domain.waiting.Len() == 0 && d.room >= sizeOf(order) {
			if first := a.take(d.domain, order); first != none {
				d.room -= sizeOf(order)
				a.serve(d)
				return first
			}
		}
		c.queued, c.admitted, c.wanted, c.granted = true, false, order, none
		c.disk.waiting.Push(c)
		a.queued++
		c.emptyCache()
	}
	a.serve(c.disk)
	c.queued = c.granted == none
	return c.granted
}

// Put takes back a buffer from Get. Its length may have changed, but not its start or capacity.
func (c *Account) Put(buffer []byte) {
	order := orderOf(cap(buffer))
	offset, ours := Offset(c.arena.memory, buffer[:cap(buffer)])
	c.lent -= sizeOf(order)
	if !ours || c.lent < 0 {
		panic("arena: a buffer was returned that is not on loan")
	}
	c.cache[order] = append(c.cache[order], int32(offset>>pageShift))
	c.cached += sizeOf(order)
	if c.arena.short.Load() {
		c.Trim()
	}
}

// Forfeit ends the loan of a buffer that a device may still write to. It is never lent again, and
// no longer counts against its disk or its domain.
func (c *Account) Forfeit(buffer []byte) {
	offset, _ := Offset(c.arena.memory, buffer[:cap(buffer)])
	c.lent -= cap(buffer)
	c.arena.mu.Lock()
	defer c.arena.mu.Unlock()
	c.arena.credit(c.disk, int32(offset>>pageShift), orderOf(cap(buffer)))
	c.arena.serve(c.disk)
}

// Lent returns the number of bytes on loan.
func (c *Account) Lent() int { return c.lent }

// Trim gives the buffers that were kept for reuse back to the arena. Call it before the owner sleeps.
func (c *Account) Trim() {
	if c.cached > 0 {
		c.arena.mu.Lock()
		defer c.arena.mu.Unlock()
		c.emptyCache()
		c.arena.serve(c.disk)
	}
}

// StopWaiting leaves the queue that the account joined when Get failed.
func (c *Account) StopWaiting() {
	if c.queued {
		c.arena.mu.Lock()
		defer c.arena.mu.Unlock()
		c.leaveQueue()
		c.arena.serve(c.disk)
	}
}

// Close ends the account. Every buffer must be back.
func (c *Account) Close() {
	if c.lent != 0 {
		panic("arena: an account was closed with buffers on loan")
	}
	c.StopWaiting()
	c.Trim()
	c.arena.mu.Lock()
	defer c.arena.mu.Unlock()
	c.arena.leave(c.disk)
	_ = c.arena.unmapIfUnused() // Memory from Map can always be unmapped.
}

func (c *Account) leaveQueue() {
	a, same := c.arena, func(other *Account) bool { return other == c }
	c.queued = false
	switch {
	case c.granted != none:
		a.give(c.disk, c.granted, c.wanted)
		return
	case c.admitted:
		c.disk.room += sizeOf(c.wanted)
		c.disk.domain.waiting.DeleteFunc(same)
		a.retry = true // Smaller loans may have waited behind this one.
	default:
		c.disk.waiting.DeleteFunc(same)
	}
	a.queued--
}

func (c *Account) emptyCache() {
	for order, buffers := range c.cache {
		for _, first := range buffers {
			c.arena.give(c.disk, first, order)
		}
		c.cache[order] = buffers[:0]
	}
	c.cached = 0
}
