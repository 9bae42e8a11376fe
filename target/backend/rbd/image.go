//go:build ceph

package rbd

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/target/backend"
)

// image is the I/O that a read-only backend and a gateway have in common.
type image struct {
	at          location
	id, cluster string
	objectSize  int64
	size        atomic.Int64
	fresh       func() bool // whether what was just read is surely not stale

	mu      sync.Mutex
	session *session // Nil while the gateway reconnects.
}

func open(at location) (backend.Backend, error) {
	b := new(gateway)
	b.at, b.fresh = at, func() bool { return at.ReadOnly || b.withinLease() }
	if err := withTimeout(b.connect, b.disconnect); err != nil {
		return nil, err
	}
	if at.ReadOnly {
		return &b.image, nil
	}
	b.stop, b.recheck = make(chan struct{}), make(chan struct{}, 1)
	return b, nil
}

func (m *image) connect() error {
	s, err := dial(m.at)
	if err != nil {
		return err
	}
	info, err := s.image.Stat()
	switch {
	case err != nil:
		s.close()
		return translate(err)
	case m.id == "":
		m.id, m.cluster, m.objectSize = s.id, s.cluster, int64(info.Obj_size)
	case m.id != s.id:
		s.close()
		return errors.New("another image has taken its name")
	}
	m.size.Store(int64(info.Size))
	s.aio = newAIO(s, m.fresh)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.session = s
	return nil
}

func (m *image) disconnect() {
	m.mu.Lock()
	s := m.session
	m.session = nil
	m.mu.Unlock()
	if s != nil {
		s.close()
	}
}

// enter returns the session, if there is one, and keeps it open until its users are Done.
func (m *image) enter() *session {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.session != nil {
		m.session.users.Add(1)
	}
	return m.session
}

// use keeps the session open during a call.
func (m *image) use(call func(*session) error) error {
	s := m.enter()
	if s == nil {
		return backend.ErrStandby
	}
	defer s.users.Done()
	return call(s)
}

func (m *image) ID() string  { return m.id }
func (m *image) Size() int64 { return m.size.Load() }

func (m *image) Properties() backend.Properties {
	const osdBlock = 4096
	return backend.Properties{
		ReadOnly: m.at.ReadOnly, Uncached: true, PhysicalBlockSize: osdBlock, AllocationUnit: osdBlock,
		FailureDomain: "ceph " + m.cluster,
	}
}

func (m *image) ReadAt(p []byte, off int64) (n int, err error) {
	err = m.use(func(s *session) error {
		n, err = s.image.ReadAt(p, off)
		return translate(err)
	})
	return n, err
}

func (m *image) WriteAt([]byte, int64) (int, error) { return 0, syscall.EROFS }

// Sync has nothing to wait for: there is no cache, and Ceph answers a write only
// once every replica has it on stable storage.
func (m *image) Sync() error { return nil }

func (m *image) Close() error {
	return withTimeout(func() error { m.disconnect(); return nil }, func() {})
}

// do runs I/O that only the active gateway may do.
func (g *gateway) do(call func(*session) error) error {
	if !g.active.Load() {
		return backend.ErrStandby
	}
	err := g.use(call)
	if errors.Is(err, backend.ErrStandby) || errors.Is(err, syscall.EROFS) { // EROFS means that librbd has seen the lock go.
		g.requestRecheck()
		return backend.ErrStandby
	}
	return err
}

func (g *gateway) ReadAt(p []byte, off int64) (n int, err error) {
	err = g.do(func(s *session) error {
		if n, err = s.image.ReadAt(p, off); err != nil {
			return translate(err)
		}
		return g.confirm(s)
	})
	if err != nil {
		return 0, err
	}
	return n, nil
}

func (g *gateway) WriteAt(p []byte, off int64) (int, error) {
	err := g.do(func(s *session) error {
		n, err := s.image.WriteAt(p, off)
		if n < 0 { // go-ceph calls every failure EPERM, and gives the real one as the count
			return fromCode(n)
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

func (g *gateway) WriteSame(block []byte, off, length int64) error {
	return g.do(func(s *session) error {
		_, err := s.image.WriteSame(uint64(off), uint64(length), block, rados.OpFlagNone)
		return translate(err)
	})
}

func (g *gateway) Discard(off, length int64) error {
	const most = 1 << 30 // librbd counts in an int
	return g.do(func(s *session) error {
		for end := off + length; off < end; off += most {
			if _, err := s.image.Discard(uint64(off), uint64(min(most, end-off))); err != nil {
				return translate(err)
			}
		}
		return nil
	})
}

// Allocation asks about a few objects at a time, since each takes a request.
func (g *gateway) Allocation(off int64) (allocated bool, length int64, err error) {
	const objects = 16
	limit := min(g.Size(), (off/g.objectSize+objects)*g.objectSize)
	start, end := limit, limit // the first run of data
	err = g.do(func(s *session) error {
		err := s.image.DiffIterate(librbd.DiffIterateConfig{
			Offset: uint64(off), Length: uint64(limit - off), IncludeParent: librbd.IncludeParent,
			Callback: func(at, n uint64, exists int, _ any) int {
				switch from, to := int64(at), int64(at+n); {
				case exists == 0 || to <= off:
				case from < start:
					start, end = from, to
				case from == end:
					end = to
				}
				return 0
			},
		})
		if err != nil {
			return translate(err)
		}
		return g.confirm(s)
	})
	if start > off {
		return false, start - off, err
	}
	return true, end - off, err
}
