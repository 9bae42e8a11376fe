package inventory

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/backend"
)

// call is one call into a mock pool or one of its backends.
type call struct {
	pool, method string
	image        pool.Image
	// done says that the call has had its effect, and has yet to return.
	done bool
}

// mocks opens folder pools that copy in place of sharing blocks, and that show each call to a hook.
type mocks struct {
	hook  atomic.Pointer[func(call) error]
	space atomic.Pointer[pool.Space]
}

// intercept shows every call to a hook, before and after its effect. The hook's error becomes the call's.
func (m *mocks) intercept(hook func(call) error) { m.hook.Store(&hook) }

func (m *mocks) restore() { m.hook.Store(nil) }

// fail makes the calls that match fail.
func (m *mocks) fail(err error, matches func(call) bool) {
	m.intercept(func(c call) error {
		if matches(c) {
			return err
		}
		return nil
	})
}

// stall makes the calls that match wait until resume. waiting counts those that have come.
func (m *mocks) stall(t testing.TB, matches func(call) bool) (waiting *atomic.Int32, resume func()) {
	waiting, resumed := new(atomic.Int32), make(chan struct{})
	m.intercept(func(c call) error {
		if matches(c) {
			waiting.Add(1)
			<-resumed
		}
		return nil
	})
	resume = sync.OnceFunc(func() { close(resumed) })
	t.Cleanup(resume)
	return waiting, resume
}

func before(method string) func(call) bool {
	return func(c call) bool { return c.method == method && !c.done }
}

func after(method string) func(call) bool {
	return func(c call) bool { return c.method == method && c.done }
}

func (m *mocks) open(c config.Pool) (pool.Pool, error) {
	p := &mockPool{mocks: m, config: c}
	return p, p.around("OpenPool", pool.Image{}, func() (err error) {
		p.Pool, err = pool.Open(c)
		return err
	})
}

type mockPool struct {
	pool.Pool
	mocks  *mocks
	config config.Pool
}

func (p *mockPool) around(method string, image pool.Image, work func() error) error {
	show := func(done bool) error {
		if hook := p.mocks.hook.Load(); hook != nil {
			return (*hook)(call{p.config.Name, method, image, done})
		}
		return nil
	}
	if err := show(false); err != nil {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	return show(true)
}

// copy has a step in its middle, at which the new file is empty.
func (p *mockPool) copy(to, from pool.Image, size int64) error {
	pathOf := func(image pool.Image) string { return filepath.Join(p.config.Path, image.String()+config.PoolSuffix) }
	content, err := os.ReadFile(pathOf(from))
	if err != nil {
		return err
	}
	if err := p.around("empty", to, func() error { return os.WriteFile(pathOf(to), nil, 0o600) }); err != nil {
		return err
	}
	return errors.Join(os.WriteFile(pathOf(to), content, 0o600), os.Truncate(pathOf(to), max(size, int64(len(content)))))
}

func (p *mockPool) Exists(image pool.Image) (exists bool, err error) {
	err = p.around("Exists", image, func() (err error) {
		exists, err = p.Pool.Exists(image)
		return err
	})
	return exists, err
}

func (p *mockPool) Create(disk string, size int64) error {
	return p.around("Create", pool.Image{Disk: disk}, func() error { return p.Pool.Create(disk, size) })
}

func (p *mockPool) Clone(disk string, from pool.Image, size int64) error {
	return p.around("Clone", pool.Image{Disk: disk}, func() error { return p.copy(pool.Image{Disk: disk}, from, size) })
}

func (p *mockPool) Snapshot(image pool.Image, _ backend.Backend) (func() error, error) {
	persist := func() error { return p.around("persist", image, func() error { return nil }) }
	return persist, p.around("Snapshot", image, func() error { return p.copy(image, pool.Image{Disk: image.Disk}, 0) })
}

func (p *mockPool) Revert(to pool.Image, size int64) error {
	return p.around("Revert", to, func() error { return p.copy(pool.Image{Disk: to.Disk}, to, size) })
}

func (p *mockPool) Grow(disk string, size int64, open backend.Backend) error {
	return p.around("Grow", pool.Image{Disk: disk}, func() error { return p.Pool.Grow(disk, size, open) })
}

func (p *mockPool) Delete(image pool.Image) error {
	return p.around("Delete", image, func() error { return p.Pool.Delete(image) })
}

func (p *mockPool) Space() (pool.Space, error) {
	space := pool.Space{Allocated: mib, Free: 1 << 30, Snapshots: true}
	if set := p.mocks.space.Load(); set != nil {
		space = *set
	}
	return space, p.around("Space", pool.Image{}, func() error { return errOf(p.Pool.Space()) })
}

func (p *mockPool) Open(image pool.Image) (backend.Backend, error) {
	b := &mockBackend{pool: p, image: image}
	err := p.around("Open", image, func() (err error) {
		b.Backend, err = p.Pool.Open(image)
		return err
	})
	if err != nil && b.Backend != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, err
}

type mockBackend struct {
	backend.Backend
	pool  *mockPool
	image pool.Image
}

func (b *mockBackend) WriteAt(p []byte, off int64) (int, error) {
	return len(p), b.pool.around("WriteAt", b.image, func() error { return errOf(b.Backend.WriteAt(p, off)) })
}

func (b *mockBackend) Sync() error { return b.pool.around("Sync", b.image, b.Backend.Sync) }
