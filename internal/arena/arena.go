// Package arena lends data buffers out of mapped memory that many connections share. Make an [Arena] from the
// memory of [Map], open an [Account] for each borrower, and use [Account.Get] and [Account.Put].
package arena

import (
	"sync"
	"sync/atomic"
)

// UnpinnedReserve is the reserve for an arena that no device pins. Its pages cost nothing until a
// stall makes somebody use them.
const UnpinnedReserve = 256 << 20

// Arena lends buffers to borrowers, each through an [Account]. When it runs short, it serves them in the order in
// which they asked. It has a common part and a reserve, which share.go explains.
type Arena struct {
	memory []byte
	short  atomic.Bool // Whether anyone waits; accounts then stop caching.

	mu              sync.Mutex
	common, reserve part
	disks           map[uint64]*diskShare
	domains         map[uint64]*domainShare
	waiting         []*domainShare
	queued          int  // How many accounts wait.
	retry           bool // Whether an exhausted part may now satisfy a waiting domain.
	retired         bool
}

// New returns an arena that lends out memory, and keeps the last reserve bytes as its reserve. Both lengths must
// be multiples of MaxBuffer. The caller keeps the memory mapped.
func New(memory []byte, reserve int) *Arena {
	pages, common := make([]page, len(memory)>>pageShift), len(memory)-reserve
	return &Arena{
		memory: memory, common: newPart(pages, 0, common), reserve: newPart(pages, common, len(memory)),
		disks: map[uint64]*diskShare{}, domains: map[uint64]*domainShare{},
	}
}

// Memory returns all that the arena lends.
func (a *Arena) Memory() []byte { return a.memory }

// Common returns the number of bytes outside the reserve.
func (a *Arena) Common() int { return int(a.reserve.start) << pageShift }

// Lent returns the number of bytes that accounts hold.
func (a *Arena) Lent() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.common.lent + a.reserve.lent
}

// Short reports whether any account waits for a buffer. An owner of several accounts should then call Trim on
// them.
func (a *Arena) Short() bool { return a.short.Load() }

// Retire unmaps the arena's memory, which came from [Map], once its last account is closed. It cannot unmap at
// once, because a disk may still hold buffers after their connection has ended.
func (a *Arena) Retire() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.retired = true
	return a.unmapIfUnused()
}

func (a *Arena) unmapIfUnused() error {
	if !a.retired || len(a.disks) > 0 {
		return nil
	}
	return Unmap(a.memory)
}
