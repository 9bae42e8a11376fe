package arena

import "math/bits"

const (
	pageShift = 12
	orders    = 9 // A buffer of order n is 2^n pages.

	// MaxBuffer is the largest loan. Every buffer is aligned to a page.
	MaxBuffer = 1 << (pageShift + orders - 1)

	none = -1
)

// part is a buddy allocator for a run of an arena's pages.
type part struct {
	start     int32
	pages     []page        // Of the whole arena.
	free      [orders]int32 // Heads of the free lists.
	lent      int
	exhausted bool // Whether a request for a buffer has failed, and is waiting.
}

// page describes the free buffer that starts at it, if there is one.
type page struct {
	prev, next int32
	order      int8
	free       bool
}

func orderOf(size int) int { return bits.Len(uint(size-1) >> pageShift) }

func sizeOf(order int) int { return 1 << (pageShift + order) }

// newPart returns an allocator for the bytes from start to end, which are both multiples of MaxBuffer.
func newPart(pages []page, start, end int) part {
	p := part{start: int32(start >> pageShift), pages: pages}
	for order := range p.free {
		p.free[order] = none
	}
	for ; end > start; end -= MaxBuffer {
		p.link(int32((end-MaxBuffer)>>pageShift), orders-1)
	}
	return p
}

// takeWithin returns the first page of a free buffer and subtracts its size from room, or returns none.
func (p *part) takeWithin(room *int, order int) int32 {
	if p.exhausted || *room < sizeOf(order) {
		return none
	}
	for larger := order; larger < orders; larger++ {
		first := p.free[larger]
		if first == none {
			continue
		}
		p.unlink(first)
		for larger > order {
			larger--
			p.link(first+1<<larger, larger)
		}
		p.lent += sizeOf(order)
		*room -= sizeOf(order)
		return first
	}
	p.exhausted = true
	return none
}

func (p *part) give(first int32, order int) {
	p.lent -= sizeOf(order)
	for ; order < orders-1; order++ {
		buddy := first ^ 1<<order
		if other := p.pages[buddy]; !other.free || int(other.order) != order {
			break
		}
		p.unlink(buddy)
		first = min(first, buddy)
	}
	p.link(first, order)
}

func (p *part) link(first int32, order int) {
	next := p.free[order]
	p.pages[first] = page{prev: none, next: next, order: int8(order), free: true}
	if next != none {
		p.pages[next].prev = first
	}
	p.free[order] = first
}

func (p *part) unlink(first int32) {
	head := &p.pages[first]
	head.free = false
	if head.prev == none {
		p.free[head.order] = head.next
	} else {
		p.pages[head.prev].next = head.next
	}
	if head.next != none {
		p.pages[head.next].prev = head.prev
	}
}
