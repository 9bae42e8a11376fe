package keylock

import (
	"context"
	"errors"
	"sync"
	"testing"
)

func TestALockedKeyHoldsUpOnlyThatKey(t *testing.T) {
	var locks Set[string]
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	unlock := locks.TryLock("a")
	if locks.TryLock("a") != nil {
		t.Error("a key was locked twice")
	}
	if _, err := locks.Lock(ended, "a"); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled wait gives %v", err)
	}
	if _, err := locks.Lock(ended, "b"); err != nil {
		t.Errorf("a free key gives %v", err)
	}
	unlock()
	if locks.TryLock("a") == nil {
		t.Error("a key stays locked")
	}
}

func TestEveryWaiterGetsTheLockInTurn(t *testing.T) {
	const waiters = 100
	var locks Set[string]
	var all sync.WaitGroup
	count := 0
	for range waiters {
		all.Go(func() {
			unlock, err := locks.Lock(t.Context(), "a")
			if err == nil {
				defer unlock()
				count++
			}
		})
	}
	all.Wait()
	if count != waiters || len(locks.held) != 0 {
		t.Errorf("%d of %d got the lock, and %d keys are still held", count, waiters, len(locks.held))
	}
}
