// Package pool keeps thin disks and their snapshots in a folder or a Ceph pool. Get a [Pool] from [Open]. A pool
// knows nothing of hosts or exports, and stores no records of its own.
//
// Every call goes to storage, so any can block for ever. Calls on different disks may run at once.
package pool

import (
	"errors"
	"syscall"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/backend"
)

// ErrNoSnapshots is the cause of a refusal by a pool that cannot share blocks. The error names the remedy.
var ErrNoSnapshots = errors.New("the pool cannot make snapshots")

// Image names a disk of a pool, or one of its snapshots. The caller has checked both names.
type Image struct {
	Disk string
	// Snapshot is empty for the disk itself.
	Snapshot string
}

// String returns DISK or DISK@SNAPSHOT.
func (i Image) String() string {
	if i.Snapshot == "" {
		return i.Disk
	}
	return i.Disk + "@" + i.Snapshot
}

// Open opens a pool. It fails if the folder or the Ceph pool is missing, and creates neither.
func Open(c config.Pool) (Pool, error) {
	if c.Kind == config.RBD {
		return openCeph(c)
	}
	return openFolder(c)
}

// Space is that of a pool's filesystem or Ceph pool, in bytes. Both are zero if the storage cannot say.
type Space struct {
	Allocated, Free int64
	// Snapshots says whether the pool can make snapshots and clones.
	Snapshots bool
	// Filesystem is the ID of a folder's filesystem, and empty for Ceph.
	Filesystem string
}

// fullBelow is the free space under which a large pool counts as full. A small pool counts as full when less than
// 1% of it is free.
const fullBelow = 8 << 20

// checkRoom refuses a new image in a pool that is full. A thin image takes no room, so the storage
// itself would accept it, and fail its first write.
func (s Space) checkRoom() error {
	if total := s.Allocated + s.Free; total > 0 && s.Free <= min(fullBelow, total/100) {
		return syscall.ENOSPC
	}
	return nil
}

// Pool is storage for disks. A change that returns nil survives a power cut.
//
// An image that is missing gives an error that wraps fs.ErrNotExist. One that is in the way gives
// fs.ErrExist, and is left as it is. A lack of room gives syscall.ENOSPC, and a size that the storage
// cannot have syscall.EFBIG. An image that another program uses gives backend.ErrInUse. If the pool
// itself has gone, Exists and Delete fail too, with an error that wraps none of these.
type Pool interface {
	// Exists reports whether anything has the image's name.
	Exists(Image) (bool, error)
	// Create makes a disk that reads as zeros. After an error or a crash, Delete removes what is left.
	Create(disk string, size int64) error
	// Clone makes a disk of at least the snapshot's size. As with Create, Delete cleans up after an error or a
	// crash. The clone outlives the snapshot and the snapshot's disk.
	Clone(disk string, from Image, size int64) error
	// Snapshot copies a disk that nobody is writing to. As with Create, Delete cleans up after an error or a
	// crash. open is the disk's backend if it is open, and otherwise nil. The caller holds I/O during the call, so
	// Snapshot does only what must happen at that instant. Call persist afterwards to make the snapshot durable.
	Snapshot(image Image, open backend.Backend) (persist func() error, err error)
	// Revert gives a disk that is not open the contents of its snapshot, and the given size, which is at
	// least the snapshot's. After an error or a crash it must be repeated before the disk is used.
	Revert(to Image, size int64) error
	// Grow makes a disk at least as large as size. The backend is as for Snapshot.
	Grow(disk string, size int64, open backend.Backend) error
	// Delete removes a snapshot, or a disk that has none, with all that an unfinished change to it has
	// left. It must not be open. It is no error if there is none.
	Delete(Image) error

	// Open returns a backend, which is read-only for a snapshot.
	Open(Image) (backend.Backend, error)
	// Allocated returns the bytes that an image takes, those that it shares included.
	Allocated(Image) (int64, error)
	Space() (Space, error)
	// Close must come after all other calls, and after all backends have been closed.
	Close() error
}
