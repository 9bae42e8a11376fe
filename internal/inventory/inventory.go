// Package inventory keeps the disks, snapshots, hosts and exports of the management API. It stores them in
// the state directory, makes their storage in pools, and has the server serve them.
//
// A change locks the names that it concerns (locks.go), runs on a goroutine of its own (change.go), and
// takes effect with one write or rename of a record (store.go). What a crash or a fault has left
// unfinished is finished by the next change to that disk, or by its pool's watcher (repair.go).
//
// Every method that serves the API returns nil or an [*api.Error].
package inventory

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/keylock"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// FileDisks gives access to the disks that the configuration file lists.
type FileDisks interface {
	// Fault returns why a disk has no storage, or nil.
	Fault(name string) error
	// Reopen closes a disk's storage, if that is open, and opens it again.
	Reopen(ctx context.Context, name string) error
}

// Options are what an inventory depends on.
type Options struct {
	Logger    *zap.Logger
	FileDisks FileDisks
	// OpenPool is pool.Open, unless a test wants faults.
	OpenPool func(config.Pool) (pool.Pool, error)
}

// Inventory is the management API's objects. It is safe for concurrent use.
type Inventory struct {
	log       *zap.Logger
	fileDisks FileDisks
	openPool  func(config.Pool) (pool.Pool, error)
	locks     keylock.Set[lockName]

	// Start sets these.
	server *target.Server
	store  *store
	// unreadable has the error of each record that is damaged or too new. Its name cannot be used.
	unreadable map[recordID]error

	ctx  context.Context // It ends at Stop.
	stop context.CancelCauseFunc
	// running counts the changes in progress. begin adds to it under mu, so that Stop cannot miss one.
	running sync.WaitGroup
	// restored counts the images that the watchers have tried in their first round. While it grows, a start knows
	// that storage is answering.
	restored atomic.Int64

	// mu guards what follows, and the objects in it. Once Start has read the records, it is never held across a
	// call that can block.
	mu         sync.Mutex
	started    bool
	file       fileObjects
	nextFile   *fileObjects // What a reload in progress will make file, or nil.
	pools      map[string]*poolState
	families   map[string]*family // By the disk's name.
	imageCount int
	hosts      map[string]*hostRecord // Each is replaced, never changed.
	initiators map[string]string      // From a folded initiator name to the name of its host.
	exports    exportIndex
	freed      freedLUNs
}

// New returns an inventory that refuses every change until Start.
func New(options Options) *Inventory {
	inv := &Inventory{
		log: options.Logger, fileDisks: options.FileDisks, openPool: options.OpenPool,
		pools: map[string]*poolState{}, families: map[string]*family{}, hosts: map[string]*hostRecord{}, initiators: map[string]string{},
		exports: newExportIndex(), freed: newFreedLUNs(), unreadable: map[recordID]error{},
	}
	inv.ctx, inv.stop = context.WithCancelCause(context.Background())
	return inv
}

// stopTimeout is how long a stop waits for changes in progress. The next start finishes any that take longer.
const stopTimeout = 3 * time.Second

var errStopping = api.Unavailable.Errorf("the server is stopping; ask again once it has started")

// Stop ends the changes. After it no record is written, so the server may give up the state directory.
func (inv *Inventory) Stop() {
	inv.mu.Lock()
	inv.stop(errStopping)
	inv.mu.Unlock()
	waitAtMost(stopTimeout, inv.running.Wait)
	if inv.store != nil {
		inv.store.close()
	}
}

// Close closes the disks and the pools. Call it after Stop, once the server has closed. It skips a disk whose
// change is still running, and waits at most stopTimeout for that disk's pool.
func (inv *Inventory) Close() error {
	inv.mu.Lock()
	var images []*image
	for _, f := range inv.families {
		images = append(images, f.images()...)
	}
	var conns []*poolConn
	for _, p := range inv.pools {
		if p.conn != nil {
			conns = append(conns, p.conn)
		}
	}
	inv.mu.Unlock()

	errs := make([]error, len(images))
	var closing sync.WaitGroup
	for i, img := range images {
		if unlock := inv.locks.TryLock(diskLock(img.id.Disk)); unlock != nil {
			if open := img.open; open != nil {
				img.open = nil
				closing.Go(func() { errs[i] = open.close() })
			}
			unlock()
		}
	}
	closing.Wait()
	waitAtMost(stopTimeout, func() {
		for _, conn := range conns {
			<-conn.closed
		}
	})
	return errors.Join(errs...)
}

// waitAtMost runs a function, and leaves it running if it takes longer than timeout.
func waitAtMost(timeout time.Duration, work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
	case <-time.After(timeout):
	}
}
