package inventory

import (
	"context"
	"sync"

	"github.com/goiser/goiser/target/api"
)

// lockName identifies the lock for a disk's or a host's name, whether or not an object has that name. A disk's
// lock also covers its snapshots and their exports. Lock disks first, in the order of their names, and then at
// most one host. Never hold a host's lock across a call into a pool.
type lockName struct{ kind, name string }

func diskLock(name string) lockName { return lockName{"disk", name} }

func hostLock(name string) lockName { return lockName{"host", name} }

// locks has a channel for each lock that is held, which is closed when that is released.
type locks struct {
	mu   sync.Mutex
	held map[lockName]chan struct{}
}

// lock waits for a lock until ctx ends. Any goroutine may unlock it.
func (l *locks) lock(ctx context.Context, name lockName) (unlock func(), err error) {
	for ctx.Err() == nil {
		unlock, released := l.acquire(name)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
	return nil, api.Unavailable.Errorf("an earlier change to the %s %q has not ended; check its storage, and ask again", name.kind, name.name)
}

// try returns nil if the lock is held.
func (l *locks) try(name lockName) (unlock func()) {
	unlock, _ = l.acquire(name)
	return unlock
}

func (l *locks) acquire(name lockName) (unlock func(), released <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if other := l.held[name]; other != nil {
		return nil, other
	}
	own := make(chan struct{})
	l.held[name] = own
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.held, name)
		close(own)
	}, nil
}
