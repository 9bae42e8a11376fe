// Package keylock has a mutex for each key, such as a disk's name. A wait for one can be cancelled.
package keylock

import (
	"context"
	"sync"
)

// Set has a lock for each key, and takes memory only for those that are held. The zero value is ready. Any
// goroutine may call the function that unlocks a key.
type Set[K comparable] struct {
	mu   sync.Mutex
	held map[K]chan struct{} // Each channel is closed when its key is unlocked.
}

// Lock locks a key. If the key is locked already, it waits, and returns the error of ctx if that ends first.
func (s *Set[K]) Lock(ctx context.Context, key K) (unlock func(), err error) {
	for {
		unlock, released := s.acquire(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
}

// TryLock is Lock without the wait. It returns nil if the key is locked already.
func (s *Set[K]) TryLock(key K) (unlock func()) {
	unlock, _ = s.acquire(key)
	return unlock
}

// acquire locks a key, or returns the channel that tells when its holder has unlocked it.
func (s *Set[K]) acquire(key K) (unlock func(), released <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if other := s.held[key]; other != nil {
		return nil, other
	}
	if s.held == nil {
		s.held = map[K]chan struct{}{}
	}
	own := make(chan struct{})
	s.held[key] = own
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.held, key)
		close(own)
	}, nil
}
