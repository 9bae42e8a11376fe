// Package arena lends data buffers out of mapped memory that many connections share.
package arena

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/goiser/goiser/internal/fifo"
)

const (
	pageShift = 12
	orders    = 9 // A buffer of order n is 2^n pages.

	// MaxBuffer is the largest loan. Every buffer is aligned to a page.
	MaxBuffer = 1 << (pageShift + orders - 1)

	none = -1
)

// Arena is a buddy allocator. Borrowers use it through an [Account] each, and are served in order
// when it runs short.
type Arena struct {
	memory []byte
	short  atomic.Bool // Whether anyone waits; accounts then stop caching.

	mu       sync.Mutex
	pages    []page
	free     [orders]int32 // Heads of the free lists.
	lent     int
	waiting  fifo.Queue[*Account]
	groups   map[string]*group
	heldBack int // How many accounts wait for their groups.
}

// page describes the free buffer that starts at it, if there is one.
type page struct {
	prev, next int32
	order      int8
	free       bool
}

// New lends out memory, whose length is a multiple of MaxBuffer. The caller keeps it mapped.
func New(memory []byte) *Arena {
	a := &Arena{memory: memory, pages: make([]page, len(memory)>>pageShift), groups: map[string]*group{}}
	for order := range a.free {
		a.free[order] = none
	}
	for end := len(memory); end >= MaxBuffer; end -= MaxBuffer {
		a.link(int32((end-MaxBuffer)>>pageShift), orders-1)
	}
	return a
}

// Memory returns all that the arena lends.
func (a *Arena) Memory() []byte { return a.memory }

// Lent returns the number of bytes that accounts hold.
func (a *Arena) Lent() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.lent
}

// Short reports whether anyone waits for a buffer. Owners of several accounts should then trim them.
func (a *Arena) Short() bool { return a.short.Load() }

func orderOf(size int) int { return bits.Len(uint(size-1) >> pageShift) }

func sizeOf(order int) int { return 1 << (pageShift + order) }

// take returns the first page of a free buffer, or none.
func (a *Arena) take(order int) int32 {
	for larger := order; larger < orders; larger++ {
		first := a.free[larger]
		if first == none {
			continue
		}
		a.unlink(first)
		for larger > order {
			larger--
			a.link(first+1<<larger, larger)
		}
		a.lent += sizeOf(order)
		return first
	}
	return none
}

func (a *Arena) give(first int32, order int) {
	a.lent -= sizeOf(order)
	for ; order < orders-1; order++ {
		buddy := first ^ 1<<order
		if p := a.pages[buddy]; !p.free || int(p.order) != order {
			break
		}
		a.unlink(buddy)
		first = min(first, buddy)
	}
	a.link(first, order)
}

// serve hands buffers to waiting accounts, strictly in order, so that large loans are not starved.
// The group is the one that has just changed.
func (a *Arena) serve(g *group) {
	for g.waiting.Len() > 0 && g.room >= sizeOf(g.waiting.Front().wanted) {
		account := g.waiting.Pop()
		g.room -= sizeOf(account.wanted)
		account.admitted = true
		a.heldBack--
		a.waiting.Push(account)
	}
	for a.waiting.Len() > 0 {
		account := a.waiting.Front()
		if account.granted = a.take(account.wanted); account.granted == none {
			break
		}
		a.waiting.Pop()
		account.wake()
	}
	a.short.Store(a.waiting.Len()+a.heldBack > 0)
}

func (a *Arena) link(first int32, order int) {
	next := a.free[order]
	a.pages[first] = page{prev: none, next: next, order: int8(order), free: true}
	if next != none {
		a.pages[next].prev = first
	}
	a.free[order] = first
}

func (a *Arena) unlink(first int32) {
	p := &a.pages[first]
	p.free = false
	if p.prev == none {
		a.free[p.order] = p.next
	} else {
		a.pages[p.prev].next = p.next
	}
	if p.next != none {
		a.pages[p.next].prev = p.prev
	}
}
