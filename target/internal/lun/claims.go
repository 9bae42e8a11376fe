package lun

import (
	"math"
	"math/bits"
	"slices"
	"sync"

	"github.com/goiser/goiser/internal/scsi"
)

// claim is a command's right to some bytes of a disk. Readers share bytes, and
// a writer has them alone, so no command ever sees half of another. A command
// waits for a claim only while it has no other bytes claimed.
type claim struct {
	owner *Command
	path  *path // from the owner's nexus to the disk; not always the owner's own
	extent
	gates gate
}

// claim returns the claim that the command's operation needs on an extent.
func (c *Command) claim(e extent) claim { return claim{c, c.path, e, c.operation.gates} }

// claimNothing returns a claim that is in nobody's way, but that a fence waits for.
func (c *Command) claimNothing() claim { return c.claim(extent{}) }

func (cl *claim) conflicts(other *claim) bool {
	return cl.offset < other.end() && other.offset < cl.end() && (cl.gates|other.gates)&gateReadOnly != 0
}

// check returns the reason, if any, why the claim's owner may no longer go on.
func (cl *claim) check() error {
	if cl.owner.Aborted() {
		return errAborted
	}
	if err := cl.path.pass(cl.gates); err != nil {
		return err
	}
	if cl.end() > cl.path.disk.Size() { // it has shrunk
		return illegal(scsi.CodeLBAOutOfRange)
	}
	return nil
}

// during waits for the claim, and holds it while use runs.
func (cl claim) during(use func() error) error {
	claims := &cl.path.disk.claims
	shards := cl.shards()
	if !claims.acquire(&cl, shards) {
		return errAborted
	}
	defer claims.release(&cl, shards)
	if err := cl.check(); err != nil {
		return err
	}
	return use()
}

// claims is a disk's range lock. Regions of the disk take turns among shards, so
// that connections on different cores seldom touch the same one. A shard's mutex
// covers its list only, and is never held while a command runs.
type claims [shardCount]shard

const (
	shardCount  = 64 // a set of shards is a uint64
	regionShift = 20
)

type shard struct {
	mu      sync.Mutex
	list    []claim // oldest first; one is granted when no older one conflicts
	changed sync.Cond
	room    [4]claim // spares the list an allocation, and keeps mutexes a cache line apart
}

func (cs *claims) init() {
	for i := range cs {
		s := &cs[i]
		s.changed.L, s.list = &s.mu, s.room[:0]
	}
}

// shards returns the set of shards that hold the claim.
func (cl *claim) shards() uint64 {
	first, last := cl.offset>>regionShift, max(cl.offset, cl.end()-1)>>regionShift
	if last-first >= shardCount-1 {
		return math.MaxUint64
	}
	return bits.RotateLeft64(1<<(last-first+1)-1, int(first%shardCount))
}

// tryAcquire takes a claim if that needs no waiting.
func (cs *claims) tryAcquire(cl *claim, shards uint64) bool {
	for left := shards; left != 0; left &= left - 1 {
		s := &cs[bits.TrailingZeros64(left)]
		s.mu.Lock()
		if s.blocks(cl) {
			s.mu.Unlock()
			cs.release(cl, shards&^left)
			return false
		}
		s.list = append(s.list, *cl)
		s.mu.Unlock()
	}
	return true
}

// acquire waits for a claim, and gives up if its owner is aborted. Taking shards
// in ascending order rules out deadlock.
func (cs *claims) acquire(cl *claim, shards uint64) bool {
	for left := shards; left != 0; {
		s := &cs[bits.TrailingZeros64(left)]
		left &= left - 1
		s.mu.Lock()
		s.list = append(s.list, *cl)
		for s.blocks(cl) {
			if cl.owner.Aborted() {
				s.mu.Unlock()
				cs.release(cl, shards&^left)
				return false
			}
			s.changed.Wait()
		}
		s.mu.Unlock()
	}
	return true
}

// blocks reports whether anything ahead of cl conflicts with it.
func (s *shard) blocks(cl *claim) bool {
	for i := range s.list {
		switch other := &s.list[i]; {
		case *other == *cl:
			return false
		case other.conflicts(cl):
			return true
		}
	}
	return false
}

func (cs *claims) release(cl *claim, shards uint64) {
	for ; shards != 0; shards &= shards - 1 {
		s := &cs[bits.TrailingZeros64(shards)]
		s.mu.Lock()
		last := len(s.list) - 1
		if s.list[last] != *cl {
			i := slices.Index(s.list, *cl)
			copy(s.list[i:], s.list[i+1:])
		}
		s.list[last].owner, s.list[last].path = nil, nil // or they would keep a session alive
		s.list = s.list[:last]
		s.changed.Broadcast()
		s.mu.Unlock()
	}
}

func (s *shard) hasBarred() bool {
	return slices.ContainsFunc(s.list, func(cl claim) bool { return cl.check() != nil })
}

// interrupt makes aborted commands stop waiting for their claims. It reports
// whether a fence would have anything to wait for.
func (cs *claims) interrupt() (barred bool) {
	for i := range cs {
		s := &cs[i]
		s.mu.Lock()
		barred = barred || s.hasBarred()
		s.changed.Broadcast()
		s.mu.Unlock()
	}
	return barred
}

// fence waits until no command has a claim that is aborted or behind a closed
// gate. One that claims later finds that out before it touches the medium.
func (cs *claims) fence() {
	if !cs.interrupt() {
		return
	}
	for i := range cs {
		s := &cs[i]
		s.mu.Lock()
		for s.hasBarred() {
			s.changed.Wait()
		}
		s.mu.Unlock()
	}
}
