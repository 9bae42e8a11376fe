package lun

import (
	"bytes"
	"cmp"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
)

// Config describes a disk.
type Config struct {
	// Backend is nil for a disk that says who it is, but is not ready.
	Backend backend.Backend
	// BlockSize is 512, the default, or 4096. Bytes past the backend's last whole
	// block are not served.
	BlockSize int
	ReadOnly  bool
	Identity  Identity
	// IdentitySet says that the user chose Identity, so that it overrides one that
	// the backend has.
	IdentitySet bool
	// ReservationFile keeps the persistent reservations that an initiator wants
	// to outlive a power loss. Without it, such a request is refused.
	ReservationFile string
	// Replaces, if set, is the disk as it was before its settings changed. Its persistent
	// reservations carry over, stored or not.
	Replaces *Disk
	Logger   *zap.Logger
}

// Disk is a logical unit, which any number of nexuses can share.
type Disk struct {
	medium
	blockShift      int
	properties      backend.Properties
	identity        Identity
	operations      []*operation // those of the table that this disk has
	reservationFile string

	blocks       atomic.Uint64
	settings     atomic.Uint32
	reservations atomic.Pointer[reservations] // replaced, never changed
	ports        atomic.Pointer[ports]        // likewise

	// These are for a shared backend.
	leave    func()
	observed []byte // its record, as last seen

	claims  claims
	workers workers
	pace    pace

	// changing makes commands that change the disk's state take turns. It can be
	// held across file I/O, so only workers take it.
	changing sync.Mutex

	// mu guards what follows, and orders changes to settings, reservations, gates
	// and epochs. It is never held for long.
	mu         sync.Mutex
	paths      map[*path]struct{}
	unreadable bool // the shared reservations are, so nobody may pass
	pathGone   sync.Cond
	reserver   *Nexus // holds the reservation of RESERVE(6)

	log        *zap.Logger
	lastLogged atomic.Int64 // Unix time
}

// setting is a switch that initiators can turn on, and a reset turns off.
type setting uint32

const (
	descriptorSense setting = 1 << iota
	softwareProtect
	writeThrough
	stopped
)

func (d *Disk) has(s setting) bool { return setting(d.settings.Load())&s != 0 }

// DefaultBlockSize is the size of a block unless the configuration says otherwise.
const DefaultBlockSize = 512

// CheckBlockSize refuses a size of block that a disk cannot have.
func CheckBlockSize(size int) error {
	if size != 512 && size != 4096 {
		return fmt.Errorf("block size %d is not supported: use 512 or 4096", size)
	}
	return nil
}

// Open returns the disk that config describes.
func Open(config Config) (*Disk, error) {
	blockSize := cmp.Or(config.BlockSize, DefaultBlockSize)
	if err := CheckBlockSize(blockSize); err != nil {
		return nil, err
	}
	if config.Backend != nil && config.Backend.Size() < int64(blockSize) {
		return nil, fmt.Errorf("a disk of %d bytes is smaller than one block: make it at least %d", config.Backend.Size(), blockSize)
	}
	if named, ok := config.Backend.(backend.Identifier); ok && !config.IdentitySet {
		config.Identity = identityOf(named.ID())
	}
	if err := config.Identity.validate(); err != nil {
		return nil, err
	}
	stored, err := loadReservations(config.ReservationFile)
	if err != nil {
		return nil, err
	}
	if config.Replaces != nil {
		stored = config.Replaces.reservations.Load()
	}
	d := &Disk{
		blockShift:      bits.TrailingZeros(uint(blockSize)),
		identity:        Identity{Serial: config.Identity.Serial, NAA: bytes.Clone(config.Identity.NAA)},
		reservationFile: config.ReservationFile,
		paths:           map[*path]struct{}{},
		log:             cmp.Or(config.Logger, zap.NewNop()),
	}
	d.pathGone.L = &d.mu
	d.reservations.Store(stored)
	d.ports.Store(&onlyPort)
	if describer, ok := config.Backend.(backend.Describer); ok {
		d.properties = describer.Properties()
	}
	d.properties.ReadOnly = d.properties.ReadOnly || config.ReadOnly
	d.attach(config.Backend, d.properties)
	d.claims.init()
	d.workers.init()
	if config.Backend != nil {
		d.Resize(config.Backend.Size())
	}
	for i := range operations {
		if d.offers(&operations[i]) {
			d.operations = append(d.operations, &operations[i])
		}
	}
	if d.shared != nil {
		if err := d.share(); err != nil {
			return nil, err
		}
	}
	return d, nil
}

// Identity returns the identity that initiators see.
func (d *Disk) Identity() Identity {
	return Identity{Serial: d.identity.Serial, NAA: bytes.Clone(d.identity.NAA)}
}

// Size returns the bytes that are served.
func (d *Disk) Size() int64 { return int64(d.blocks.Load() << d.blockShift) }

// Resize changes the size of a disk that has a backend, and tells the initiators.
// When it returns, no command is at work beyond the new end. Without one whole
// block the disk is not ready.
func (d *Disk) Resize(bytes int64) {
	if d.backend == nil {
		return
	}
	blocks := uint64(max(0, bytes)) >> d.blockShift
	d.mu.Lock()
	old := d.blocks.Swap(blocks)
	if blocks != old {
		d.raiseAll(attentionCapacityChanged, nil)
		d.setGates()
	}
	d.mu.Unlock()
	if blocks < old {
		d.claims.fence()
	}
}

// Close waits until every nexus has let go of the disk, by SetDisks or Close.
// Then it stops the workers and flushes the backend, which it leaves open.
func (d *Disk) Close() error {
	d.mu.Lock()
	for len(d.paths) > 0 {
		d.pathGone.Wait()
	}
	d.mu.Unlock()
	d.workers.stop()
	if d.leave != nil {
		d.leave()
	}
	if err := d.flusher.flush(); err != nil {
		return fmt.Errorf("cannot flush the disk with serial %q, so recent writes may be lost: check its storage: %w", d.identity.Serial, err)
	}
	return nil
}

func (d *Disk) blockSize() int { return 1 << d.blockShift }

// blocksIn returns how many whole blocks fit in a number of bytes.
func (d *Disk) blocksIn(bytes int) uint32 { return uint32(bytes >> d.blockShift) }

// physicalExponent returns the log of the logical blocks in a physical one.
func (d *Disk) physicalExponent() int {
	return min(15, bits.Len32(max(1, d.blocksIn(max(0, d.properties.PhysicalBlockSize))))-1)
}

func (d *Disk) thin() bool { return d.discarder != nil }

func (d *Disk) unmapsToZeros() bool { return d.thin() && !d.properties.DiscardKeepsData }

// logFailure logs at most once a second: a dying disk fails every command.
func (d *Disk) logFailure(err error) {
	if now := time.Now().Unix(); d.lastLogged.Swap(now) != now {
		d.log.Error("storage failed", zap.String("serial", d.identity.Serial), zap.Error(err))
	}
}
