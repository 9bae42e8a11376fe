package node

import (
	"context"
	"sync"
)

// locks has a mutex for each key. The zero value is ready.
type locks struct {
	held sync.Map // From a key to a channel that is closed on unlocking.
}

func (l *locks) lock(ctx context.Context, key string) (unlock func(), err error) {
	ours := make(chan struct{})
	for {
		theirs, taken := l.held.LoadOrStore(key, ours)
		if !taken {
			return func() {
				l.held.Delete(key)
				close(ours)
			}, nil
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
