package iwarp

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goiser/goiser/verbs"
)

// Keys are unique across a device, so that one domain's or queue pair's never works on another.
//
//	region: 0 | remote (1 bit) | generation (10 bits, never 0) | slot (20 bits)
//	window: 1 | block (15 bits) | place in the block (8 bits) | the caller's 8 bits
const (
	windowBit      verbs.Key = 1 << 31
	remoteBit      verbs.Key = 1 << 30
	slotBits                 = 20
	slotMask                 = 1<<slotBits - 1
	maxGeneration            = 1<<10 - 1
	blockSize                = 1 << 8
	maxBlocks                = 1 << 15
	callerBitsMask           = 0xff
)

// device holds what connections share. The data path comes here only for a region that its queue
// pair has not cached. A queue pair's lock is taken before the device's, never after.
type device struct {
	limits verbs.Limits
	quirks Quirks

	mu         sync.Mutex
	slots      []slot
	freeSlots  numbers
	freeBlocks numbers
	windows    int
}

type slot struct {
	region     *region
	generation uint32
}

// numbers hands out small integers. It reuses the one that has been free longest, so that a stale key stays
// invalid for as long as possible.
type numbers struct {
	free []uint32
	next uint32
}

func (n *numbers) take(limit uint32) (number uint32, ok bool) {
	if len(n.free) > 0 {
		number, n.free = n.free[0], n.free[1:]
		return number, true
	}
	if n.next == limit {
		return 0, false
	}
	n.next++
	return n.next - 1, true
}

func (n *numbers) give(number uint32) { n.free = append(n.free, number) }

func (d *device) Name() string                     { return "builtin" }
func (d *device) Limits() verbs.Limits             { return d.limits }
func (d *device) NewDomain() (verbs.Domain, error) { return &domain{device: d}, nil }

// domain's counts are guarded by the device's lock.
type domain struct {
	device          *device
	regions, queues int
	closed          bool
}

var errDomainClosed = errors.New("the domain is closed")

func (d *domain) Register(memory []byte, access verbs.Access) (verbs.Region, error) {
	switch {
	case len(memory) == 0:
		return nil, errors.New("register memory: it is empty")
	case access&verbs.RemoteWrite != 0 && access&verbs.LocalWrite == 0:
		return nil, errors.New("register memory: RemoteWrite needs LocalWrite too")
	}
	r := &region{grant: grant{memory: memory, access: access}, domain: d}
	r.users = r.firstUser[:0]

	dev := d.device
	dev.mu.Lock()
	defer dev.mu.Unlock()
	if d.closed {
		return nil, fmt.Errorf("register memory: %w", errDomainClosed)
	}
	index, ok := dev.freeSlots.take(slotMask + 1)
	if !ok {
		return nil, fmt.Errorf("register memory: all %d regions are in use; close some", slotMask+1)
	}
	if int(index) == len(dev.slots) {
		dev.slots = append(dev.slots, slot{})
	}
	s := &dev.slots[index]
	s.region, s.generation = r, s.generation%maxGeneration+1
	r.key = verbs.Key(s.generation<<slotBits | index)
	d.regions++
	return r, nil
}

func (d *domain) Close() error {
	d.device.mu.Lock()
	defer d.device.mu.Unlock()
	if d.regions > 0 || d.queues > 0 {
		return fmt.Errorf("close a domain: close its %d regions and %d queue pairs first", d.regions, d.queues)
	}
	d.closed = true
	return nil
}

func (d *domain) join() error {
	d.device.mu.Lock()
	defer d.device.mu.Unlock()
	if d.closed {
		return errDomainClosed
	}
	d.queues++
	return nil
}

// leave forgets a closed queue pair and frees its windows.
func (d *domain) leave(q *queuePair) {
	dev := d.device
	dev.mu.Lock()
	defer dev.mu.Unlock()
	d.queues--
	for _, block := range q.blocks {
		dev.windows -= len(block.windows)
		dev.freeBlocks.give(block.number)
	}
	for _, s := range dev.slots {
		if r := s.region; r != nil && r.domain == d {
			r.users = slices.DeleteFunc(r.users, func(user *queuePair) bool { return user == q })
		}
	}
}

// lookUp finds the domain's region by its local key, and records q as a user that the region's Close must notify.
func (d *domain) lookUp(key verbs.Key, q *queuePair) *region {
	dev := d.device
	dev.mu.Lock()
	defer dev.mu.Unlock()
	index := int(key & slotMask)
	if index >= len(dev.slots) {
		return nil
	}
	r := dev.slots[index].region
	if r == nil || r.key != key || r.domain != d {
		return nil
	}
	if !slices.Contains(r.users, q) {
		r.users = append(r.users, q)
	}
	return r
}
