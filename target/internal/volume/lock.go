package volume

import (
	"errors"
	"math"
	"math/bits"
	"slices"
	"sync"
)

var (
	// ErrWouldBlock says that TryLock would have had to wait.
	ErrWouldBlock = errors.New("the range is locked")
	// ErrOutOfRange says that the volume has shrunk since the operation was checked against its size.
	ErrOutOfRange = errors.New("the range is past the end of the volume")
)

// Range is a run of bytes.
type Range struct{ Offset, Length int64 }

// End returns the offset of the first byte after the range.
func (r Range) End() int64 { return r.Offset + r.Length }

// Owner is whoever a lock is taken for.
type Owner interface {
	// Check returns the reason why the owner may no longer touch the volume, or nil. Any goroutine
	// may call it, under a lock's mutex, so it must not block or take a mutex.
	Check() error
}

// Lock is an operation's right to a range. Readers share a range and a writer has it alone, so no
// operation sees half of another's write. An empty range conflicts with nothing, but Fence waits for
// it. Never wait for a lock while holding another that is not empty.
type Lock struct {
	Range
	Exclusive bool
	Owner     Owner
}

func (l *Lock) conflicts(other *Lock) bool {
	return l.Offset < other.End() && other.Offset < l.End() && (l.Exclusive || other.Exclusive)
}

// rangeLocks spreads the regions of a volume over shards, so that connections on different cores
// seldom touch the same mutex. A shard's mutex covers only its list.
type rangeLocks [shardCount]shard

const (
	shardCount  = 64 // A set of shards is a uint64.
	regionShift = 20
)

type shard struct {
	mu      sync.Mutex
	list    []*Lock // Oldest first. A lock is granted when no older one conflicts with it.
	changed sync.Cond
	initial [5]*Lock // Spares the list an allocation, and fills two cache lines.
}

func (r *rangeLocks) init() {
	for i := range r {
		s := &r[i]
		s.changed.L, s.list = &s.mu, s.initial[:0]
	}
}

// shards returns the set of shards that list the lock.
func (l *Lock) shards() uint64 {
	first, last := l.Offset>>regionShift, max(l.Offset, l.End()-1)>>regionShift
	if last-first >= shardCount-1 {
		return math.MaxUint64
	}
	return bits.RotateLeft64(1<<(last-first+1)-1, int(first%shardCount))
}

// check returns the reason why a lock's operation may not run.
func (v *Volume) check(l *Lock) error {
	if err := l.Owner.Check(); err != nil {
		return err
	}
	if l.End() > v.Size() {
		return ErrOutOfRange
	}
	return nil
}

// TryLock is Lock for a goroutine that must not wait.
func (v *Volume) TryLock(l *Lock) error { return v.acquire(l, false) }

// Lock waits for a range. If it returns nil, the operation may touch the range until Unlock.
func (v *Volume) Lock(l *Lock) error {
	for {
		if err := v.acquire(l, true); !errors.Is(err, ErrWouldBlock) {
			return err
		}
		if err := v.awaitRelease(l); err != nil {
			return err
		}
	}
}

// Unlock gives up a range.
func (v *Volume) Unlock(l *Lock) { v.locks.remove(l, l.shards()) }

// acquire lists the lock first, and only then checks the owner and the holds. Fence and Hold work in
// the opposite order, so either they find the lock, or the check here finds what they have changed.
// Taking shards in ascending order rules out deadlock.
func (v *Volume) acquire(l *Lock, wait bool) (err error) {
	all := l.shards()
	left := all
	for left != 0 && err == nil {
		s := &v.locks[bits.TrailingZeros64(left)]
		left &= left - 1
		s.mu.Lock()
		s.list = append(s.list, l)
		for err == nil && s.blocks(l) {
			if !wait {
				err = ErrWouldBlock
			} else if err = v.check(l); err == nil {
				s.changed.Wait()
			}
		}
		s.mu.Unlock()
	}
	if err == nil {
		err = v.check(l)
	}
	if err == nil && v.Held() {
		err = ErrWouldBlock
	}
	if err != nil {
		v.locks.remove(l, all&^left)
	}
	return err
}

// blocks reports whether anything ahead of l conflicts with it.
func (s *shard) blocks(l *Lock) bool {
	for _, other := range s.list {
		if other == l {
			break
		}
		if other.conflicts(l) {
			return true
		}
	}
	return false
}

func (r *rangeLocks) remove(l *Lock, shards uint64) {
	for ; shards != 0; shards &= shards - 1 {
		s := &r[bits.TrailingZeros64(shards)]
		s.mu.Lock()
		last := len(s.list) - 1
		if s.list[last] != l {
			i := slices.Index(s.list, l)
			copy(s.list[i:], s.list[i+1:])
		}
		s.list[last] = nil // A stale pointer would keep an ended session from being collected.
		s.list = s.list[:last]
		s.changed.Broadcast()
		s.mu.Unlock()
	}
}

// wake makes all who wait on a shard look again, and reports whether any lock matches.
func (r *rangeLocks) wake(match func(*Lock) bool) (found bool) {
	for i := range r {
		s := &r[i]
		s.mu.Lock()
		found = found || slices.ContainsFunc(s.list, match)
		s.changed.Broadcast()
		s.mu.Unlock()
	}
	return found
}

// await returns once each shard has been seen without a lock that matches.
func (r *rangeLocks) await(match func(*Lock) bool) {
	for i := range r {
		s := &r[i]
		s.mu.Lock()
		for slices.ContainsFunc(s.list, match) {
			s.changed.Wait()
		}
		s.mu.Unlock()
	}
}
