//go:build ceph

package pool

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"sync"
	"syscall"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/internal/cephconn"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/rbd"
)

const (
	// objectOrder gives the images objects of 4 MiB, as Ceph does by default.
	objectOrder = 22
	objectSize  = 1 << objectOrder
	// maxImageSize follows from the most objects that an object map can describe.
	maxImageSize = 256_000_000 * objectSize

	// Clones need layering, and gateways need the exclusive lock. With the object map, Delete and Allocated need
	// not send a request for each object of a thin disk.
	imageFeatures = librbd.FeatureLayering | librbd.FeatureExclusiveLock | librbd.FeatureObjectMap |
		librbd.FeatureFastDiff | librbd.FeatureDeepFlatten
	// With this format a snapshot needs no protection, and Ceph keeps a deleted one until its last clone goes.
	cloneFormat = 2
)

// cephPool is a pool whose disks are RBD images, DISK.disk, with RBD's own snapshots and clones. Ceph acknowledges
// a change only once it is durable.
type cephPool struct {
	config config.Pool
	link   cephLink

	sweeper      sync.WaitGroup
	stopSweeping context.CancelFunc
}

// gateway is what the backend of a writable RBD image offers to a pool.
type gateway interface {
	CreateSnapshot(name string) error
	Grow(size int64) error
	BreakAbandonedLock() error
}

func openCeph(c config.Pool) (Pool, error) {
	p := &cephPool{config: c, link: cephLink{config: c}}
	if err := p.link.use(p.link.checkAccess); err != nil {
		p.link.close()
		return nil, explain("open the Ceph pool", c.Path, err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	p.stopSweeping = cancel
	p.sweeper.Go(func() { p.keepSweeping(ctx) })
	return p, nil
}

func imageName(disk string) string { return disk + config.PoolSuffix }

// specOf returns the name that the rbd command has for an image.
func (p *cephPool) specOf(image Image) string {
	return p.config.Path + "/" + Image{imageName(image.Disk), image.Snapshot}.String()
}

// withImage opens an image for one call. Only a disk can be opened for writing.
func (p *cephPool) withImage(image Image, open func(*rados.IOContext, string, string) (*librbd.Image, error), call func(*librbd.Image) error) error {
	return p.link.use(func(_ *cephconn.Conn, pool *rados.IOContext) error {
		handle, err := open(pool, imageName(image.Disk), image.Snapshot)
		if err != nil {
			return err
		}
		defer handle.Close() // Nothing is cached, so a failure loses nothing.
		return call(handle)
	})
}

// change opens a disk for a call that takes its lock.
func (p *cephPool) change(disk string, call func(*librbd.Image) error) error {
	err := p.withImage(Image{Disk: disk}, librbd.OpenImage, call)
	if errors.Is(err, syscall.EROFS) { // The client that holds the lock refuses to release it.
		return backend.ErrInUse
	}
	return err
}

func (p *cephPool) Exists(image Image) (bool, error) {
	err := p.withImage(image, librbd.OpenImageReadOnly, func(*librbd.Image) error { return nil })
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, explain("look for", p.specOf(image), err)
}

func (p *cephPool) Create(disk string, size int64) error {
	return explain("create", p.specOf(Image{Disk: disk}), p.add(size, func(pool *rados.IOContext, options *librbd.ImageOptions) error {
		return librbd.CreateImage(pool, imageName(disk), uint64(size), options)
	}))
}

func (p *cephPool) Clone(disk string, from Image, size int64) error {
	err := p.add(size, func(pool *rados.IOContext, options *librbd.ImageOptions) error {
		if err := options.SetUint64(librbd.ImageOptionCloneFormat, cloneFormat); err != nil {
			return err
		}
		return librbd.CloneImage(pool, imageName(from.Disk), from.Snapshot, pool, imageName(disk), options)
	})
	if err != nil {
		return explain("clone "+from.String()+" as", p.specOf(Image{Disk: disk}), err)
	}
	return p.Grow(disk, size, nil)
}

// add checks that there is room for a disk, and then calls create.
func (p *cephPool) add(size int64, create func(*rados.IOContext, *librbd.ImageOptions) error) error {
	if size > maxImageSize {
		return syscall.EFBIG
	}
	options := librbd.NewRbdImageOptions()
	defer options.Destroy()
	err := cmp.Or(options.SetUint64(librbd.ImageOptionOrder, objectOrder), options.SetUint64(librbd.ImageOptionFeatures, imageFeatures), p.checkRoom())
	if err != nil {
		return err
	}
	return p.link.use(func(_ *cephconn.Conn, pool *rados.IOContext) error { return create(pool, options) })
}

func (p *cephPool) Snapshot(image Image, open backend.Backend) (persist func() error, err error) {
	if err = p.checkRoom(); err == nil {
		err = p.changeServed(image.Disk, open, func(g gateway) error { return g.CreateSnapshot(image.Snapshot) }, func(handle *librbd.Image) error {
			_, err := handle.CreateSnapshot(image.Snapshot)
			return err
		})
	}
	if err != nil {
		return nil, explain("create", p.specOf(image), err)
	}
	return func() error { return nil }, nil
}

// changeServed makes a change through the disk's backend if that has the lock, and otherwise directly.
func (p *cephPool) changeServed(disk string, open backend.Backend, served func(gateway) error, direct func(*librbd.Image) error) error {
	if g, ok := open.(gateway); ok {
		if err := served(g); !errors.Is(err, backend.ErrStandby) {
			return err
		}
	}
	return p.change(disk, direct)
}

func (p *cephPool) Revert(to Image, size int64) error {
	return explain("revert to", p.specOf(to), p.change(to.Disk, func(handle *librbd.Image) error {
		// This also gives the image the size that the snapshot has.
		if err := handle.GetSnapshot(to.Snapshot).Rollback(); err != nil {
			return err
		}
		return growImage(handle, size)
	}))
}

func (p *cephPool) Grow(disk string, size int64, open backend.Backend) error {
	var err error = syscall.EFBIG
	if size <= maxImageSize {
		err = p.changeServed(disk, open, func(g gateway) error { return g.Grow(size) }, func(handle *librbd.Image) error { return growImage(handle, size) })
	}
	return explain("grow", p.specOf(Image{Disk: disk}), err)
}

func growImage(handle *librbd.Image, size int64) error {
	present, err := handle.GetSize()
	if err != nil || present >= uint64(size) {
		return err
	}
	return handle.Resize(uint64(size))
}

func (p *cephPool) Delete(image Image) error {
	var err error
	if image.Snapshot != "" {
		err = p.change(image.Disk, func(handle *librbd.Image) error { return handle.GetSnapshot(image.Snapshot).Remove() })
	} else {
		// This also finishes a removal, and undoes a creation, that a crash has interrupted.
		err = p.link.use(func(_ *cephconn.Conn, pool *rados.IOContext) error {
			return librbd.RemoveImage(pool, imageName(image.Disk))
		})
	}
	switch {
	case errors.Is(err, syscall.ENOENT):
		return nil
	case errors.Is(err, syscall.ENOTEMPTY):
		err = errors.New("it has snapshots that were not made through this server; remove them with `rbd snap purge`")
	case errors.Is(err, syscall.EBUSY):
		err = backend.ErrInUse
	}
	return explain("delete", p.specOf(image), err)
}

func (p *cephPool) Open(image Image) (backend.Backend, error) {
	options := p.config.Ceph
	options.ReadOnly = image.Snapshot != ""
	b, err := rbd.Open(p.specOf(image), options)
	if errors.Is(err, rbd.ErrNoImage) {
		return nil, explain("open", p.specOf(image), fs.ErrNotExist)
	} else if err != nil {
		return nil, hideCause(err)
	}
	if g, ok := b.(gateway); ok {
		if err := g.BreakAbandonedLock(); err != nil {
			return nil, errors.Join(explain("open", p.specOf(image), err), b.Close())
		}
	}
	return b, nil
}

// Allocated counts whole objects, because the object map does not record how full each is.
func (p *cephPool) Allocated(image Image) (bytes int64, err error) {
	err = p.withImage(image, librbd.OpenImageReadOnly, func(handle *librbd.Image) error {
		size, err := handle.GetSize()
		if err != nil {
			return err
		}
		// A clone may report an object twice: once as its own, and once as its parent's.
		objects := make(map[uint64]struct{})
		err = handle.DiffIterate(librbd.DiffIterateConfig{
			Length: size, IncludeParent: librbd.IncludeParent, WholeObject: librbd.EnableWholeObject,
			Callback: func(offset, length uint64, exists int, _ any) int {
				for object := offset / objectSize; exists != 0 && object*objectSize < offset+length; object++ {
					objects[object] = struct{}{}
				}
				return 0
			},
		})
		bytes = min(int64(len(objects))*objectSize, int64(size))
		return err
	})
	return bytes, explain("measure", p.specOf(image), err)
}

func (p *cephPool) Space() (space Space, err error) {
	err = p.link.use(func(conn *cephconn.Conn, pool *rados.IOContext) (err error) {
		space, err = cephSpace(conn, pool.GetPoolID())
		return err
	})
	return space, explain("measure the Ceph pool", p.config.Path, err)
}

func (p *cephPool) checkRoom() error {
	space, err := p.Space()
	if err != nil {
		return nil // If the cluster cannot be used, the change itself reports that.
	}
	return space.checkRoom()
}

func (p *cephPool) Close() error {
	p.stopSweeping()
	p.sweeper.Wait()
	p.link.close()
	return nil
}
