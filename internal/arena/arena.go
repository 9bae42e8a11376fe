// Package arena lends data buffers out of mapped memory that many connections share.
package arena

import (
	"sync"
	"sync/atomic"
)

// UnpinnedReserve is the reserve for an arena that no device pins. Its pages cost nothing until a
// stall makes somebody use them.
const UnpinnedReserve = 256 << 20

// Arena lends buffers to borrowers, each through an [Account]. They are served in order when it
// runs short. It has a common part and a reserve, which share.go explains.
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

// New lends out memory, and keeps its last bytes as the reserve. Both lengths are multiples of
// MaxBuffer. The caller keeps the memory mapped.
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

// Short reports whether anyone waits for a buffer. Owners of several accounts should then trim them.
func (a *Arena) Short() bool { return a.short.Load() }

// Retire unmaps the arena's memory, which came from [Map], once its last account is closed. A disk
// may hold buffers for longer than the connection that they were mapped for.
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
