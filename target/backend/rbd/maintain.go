//go:build ceph

package rbd

import (
	"errors"
	"slices"
	"time"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/target/backend"
)

// This file has the calls that a pool makes on the backend of one of its disks. Only the holder of an image's
// lock can change the image, and the active gateway is that holder.

// CreateSnapshot takes an RBD snapshot, or fails with backend.ErrStandby.
func (g *gateway) CreateSnapshot(name string) error {
	return g.do(func(s *session) error {
		_, err := s.image.CreateSnapshot(name)
		return translate(err)
	})
}

// Grow makes the image at least so large, or fails with backend.ErrStandby. Size then has the new size.
func (g *gateway) Grow(size int64) error {
	return g.do(func(s *session) error {
		present, err := s.image.GetSize()
		if err == nil && present < uint64(size) {
			err = s.image.Resize(uint64(size))
		}
		if err != nil {
			return translate(err)
		}
		return g.refresh(s)
	})
}

// BreakAbandonedLock is called before Join. A server that crashes while it changes an image that it does not
// serve leaves a lock that belongs to no gateway, and gateways never break such a lock otherwise.
//
// As librbd does, it takes a holder for dead only once the cluster has dropped its watch, which is 30
// seconds after a crash. It waits a little for a live one, and then fails with backend.ErrInUse.
func (g *gateway) BreakAbandonedLock() error {
	const interval = 100 * time.Millisecond
	return g.use(func(s *session) error {
		for deadline := time.Now().Add(notifyTimeout); time.Now().Before(deadline); time.Sleep(interval) {
			if _, err := g.otherHolder(s); !errors.Is(err, errForeignHolder) {
				return err
			}
			if err := s.evictIfDead(); err != nil {
				return err
			}
		}
		return backend.ErrInUse
	})
}

func (s *session) evictIfDead() error {
	h, err := s.holder()
	if err != nil || h.client == 0 {
		return err
	}
	watchers, err := s.image.ListWatchers()
	if err != nil || slices.ContainsFunc(watchers, func(w librbd.ImageWatcher) bool { return uint64(w.Id) == h.client }) {
		return translate(err)
	}
	// One that has just closed the image has no watch either, but has given up the lock before that.
	if again, err := s.holder(); err != nil || again != h {
		return err
	}
	return s.evict(h)
}
