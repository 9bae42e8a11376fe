package iwarp

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

// regionCacheSize is how many regions a queue pair can reach without the device's lock.
const regionCacheSize = 256

// grant is the memory that a key opens: a region, or a window while it is bound.
type grant struct {
	memory []byte
	key    verbs.Key // A region's local key.
	access verbs.Access
}

// reach returns the size bytes at address, if the grant exists, holds them and gives the rights.
func (g *grant) reach(address uint64, size int, rights verbs.Access) ([]byte, fault) {
	if g == nil {
		return nil, protectionKey
	}
	if g.access&rights != rights {
		return nil, protectionRights
	}
	offset, length := address-verbs.Address(g.memory), uint64(len(g.memory))
	if offset > length || uint64(size) > length-offset {
		return nil, protectionBounds
	}
	return g.memory[offset:][:size], noFault
}

// region is registered memory. The data path uses it without locks or reference counts. Instead, Close locks each
// queue pair that has looked the region up, and removes the region from it.
type region struct {
	grant
	domain *domain

	users     []*queuePair  // Guarded by the device's lock.
	firstUser [1]*queuePair // Backs users, so that a region made for one command costs Poll no allocation.
}

func (r *region) LocalKey() verbs.Key  { return r.key }
func (r *region) RemoteKey() verbs.Key { return r.key | remoteBit }

func (r *region) Close() error {
	dev := r.domain.device
	if r.access&verbs.BindWindows != 0 {
		dev.mu.Lock()
		users := slices.Clone(r.users)
		dev.mu.Unlock()
		for _, q := range users {
			q.mu.Lock()
			bound := q.hasWindowOn(r)
			q.mu.Unlock()
			if bound {
				return errors.New("close a region: a window is bound to it; invalidate that or close its queue pair first")
			}
		}
	}

	dev.mu.Lock()
	index := uint32(r.key & slotMask)
	if dev.slots[index].region != r {
		dev.mu.Unlock()
		return nil
	}
	dev.slots[index].region = nil
	dev.freeSlots.give(index)
	r.domain.regions--
	users := r.users
	r.users = nil
	dev.mu.Unlock()

	for _, q := range users {
		q.revoke(r)
	}
	return nil
}

// revoke makes sure that the queue pair never touches r again. Any goroutine may call it.
func (q *queuePair) revoke(r *region) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.late.landIn(&r.grant)
	if cached := &q.regions[r.key%regionCacheSize]; *cached == r {
		*cached = nil
	}
	if q.err == nil && (q.servesPeerFrom(&r.grant) || q.sendsFrom(&r.grant) || q.hasWindowOn(r)) {
		q.fail(verbs.LocalProtection, "the region with key %#x was closed while in use", r.key)
		if q.conn != nil {
			_ = unix.Shutdown(q.conn.FD(), unix.SHUT_RD) // Wakes the owner; if it fails the socket has done so.
		}
	}
}

// localGrant resolves a region's local key, or returns nil.
func (q *queuePair) localGrant(key verbs.Key) *grant {
	cached := &q.regions[key%regionCacheSize]
	if *cached == nil || (*cached).key != key {
		r := q.domain.lookUp(key, q)
		if r == nil {
			return nil
		}
		*cached = r
	}
	return &(*cached).grant
}

// remoteGrant resolves a region's remote key or a bound window's key, or returns nil.
func (q *queuePair) remoteGrant(key verbs.Key) *grant {
	if key&(windowBit|remoteBit) == remoteBit {
		return q.localGrant(key &^ remoteBit)
	}
	if w := q.boundWindow(key); w != nil {
		return &w.grant
	}
	return nil
}

// sinkGrant resolves the key of a Read's sink, or returns nil. It also returns the right that the
// sink needs.
func (q *queuePair) sinkGrant(key verbs.Key) (*grant, verbs.Access) {
	if q.quirks.LocalSink {
		return q.localGrant(key), verbs.LocalWrite
	}
	return q.remoteGrant(key), verbs.RemoteWrite
}

// checkSpan returns the grant that covers a span of ours, or else breaks the connection. An empty
// span needs none.
func (q *queuePair) checkSpan(span *verbs.Span, rights verbs.Access) *grant {
	if len(span.Bytes) == 0 {
		return nil
	}
	g := q.localGrant(span.Key)
	if _, cause := g.reach(verbs.Address(span.Bytes), len(span.Bytes), rights); cause != noFault {
		q.fail(verbs.LocalProtection, "%d bytes with local key %#x: %v", len(span.Bytes), span.Key, cause)
	}
	return g
}
