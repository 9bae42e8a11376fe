package lun

import (
	"bytes"
	"cmp"
	"errors"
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
	Backend backend.Backend
	// BlockSize is 512, the default, or 4096. Bytes past the backend's last whole
	// block are not served.
	BlockSize int
	ReadOnly  bool
	Identity  Identity
	// ReservationFile keeps the persistent reservations that an initiator wants
	// to outlive a power loss. Without it, such a request is refused.
	ReservationFile string
	Logger          *zap.Logger
}

// Disk is a logical unit, which any number of nexuses can share.
type Disk struct {
	medium
	blockShift      int
	blocks          uint64
	properties      backend.Properties
	identity        Identity
	operations      []*operation // those of the table that this disk has
	reservationFile string

	settings     atomic.Uint32
	reservations atomic.Pointer[reservations] // replaced, never changed

	claims  claims
	workers workers

	// changing makes commands that change the disk's state take turns. It can be
	// held across file I/O, so only workers take it.
	changing sync.Mutex

	// mu guards what follows, and orders changes to settings, reservations, gates
	// and epochs. It is never held for long.
	mu       sync.Mutex
	paths    map[*path]struct{}
	reserver *Nexus // holds the reservation of RESERVE(6)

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

// Open returns the disk that config describes.
func Open(config Config) (*Disk, error) {
	blockSize := cmp.Or(config.BlockSize, 512)
	switch {
	case config.Backend == nil:
		return nil, errors.New("a disk has no backend: give it one")
	case blockSize != 512 && blockSize != 4096:
		return nil, fmt.Errorf("block size %d is not supported: use 512 or 4096", blockSize)
	case config.Backend.Size() < int64(blockSize):
		return nil, fmt.Errorf("a disk of %d bytes is smaller than one block: make it at least %d", config.Backend.Size(), blockSize)
	}
	if err := config.Identity.validate(); err != nil {
		return nil, err
	}
	stored, err := loadReservations(config.ReservationFile)
	if err != nil {
		return nil, err
	}
	d := &Disk{
		blockShift:      bits.TrailingZeros(uint(blockSize)),
		blocks:          uint64(config.Backend.Size() / int64(blockSize)),
		identity:        Identity{Serial: config.Identity.Serial, NAA: bytes.Clone(config.Identity.NAA)},
		reservationFile: config.ReservationFile,
		paths:           map[*path]struct{}{},
		log:             cmp.Or(config.Logger, zap.NewNop()),
	}
	d.reservations.Store(stored)
	if describer, ok := config.Backend.(backend.Describer); ok {
		d.properties = describer.Properties()
	}
	d.properties.ReadOnly = d.properties.ReadOnly || config.ReadOnly
	d.attach(config.Backend, d.properties)
	d.claims.init()
	d.workers.init()
	for i := range operations {
		if d.offers(&operations[i]) {
			d.operations = append(d.operations, &operations[i])
		}
	}
	return d, nil
}

// Close stops the workers and flushes the backend, which it leaves open. The
// disk's nexuses must be closed first.
func (d *Disk) Close() error {
	d.workers.stop()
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

// logFailure logs at most once a second: a dying disk fails every command.
func (d *Disk) logFailure(err error) {
	if now := time.Now().Unix(); d.lastLogged.Swap(now) != now {
		d.log.Error("storage failed", zap.String("serial", d.identity.Serial), zap.Error(err))
	}
}
