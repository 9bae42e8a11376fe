package lun

import (
	"bytes"
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

// Config describes a disk.
type Config struct {
	// Queue is that of the disk's volume. If the volume is missing, the disk says who it is, but is
	// not ready.
	Queue *ioq.Queue
	// BlockSize is 512, the default, or 4096. Bytes past the volume's last whole
	// block are not served.
	BlockSize int
	// PhysicalBlockSize, if not zero, replaces the volume's.
	PhysicalBlockSize int
	ReadOnly          bool
	Identity          Identity
	// IdentitySet says that the user chose Identity, so that it overrides one that
	// the backend has.
	IdentitySet bool
	// Anonymous is for a disk that has no backend and whose stored state cannot be read. It has no Identity, and
	// answers NOT READY when it is asked for that or for its reservations.
	Anonymous bool
	// ReservationFile keeps the persistent reservations that an initiator wants
	// to outlive a power loss. Without it, such a request is refused.
	ReservationFile string
	// Replaces, if set, is the disk as it was before its configuration changed. It must still be
	// open. The two are one logical unit, with the same reservations and mode pages.
	Replaces *Disk
	Logger   *zap.Logger
}

// Disk is a logical unit under one configuration. Its own fields never change, so a command keeps
// the block size that it was decoded with. Any number of nexuses can share it.
type Disk struct {
	*logicalUnit
	queue  *ioq.Queue
	volume *volume.Volume

	blockShift        int
	physicalBlockSize int
	anonymous         bool
	readOnly          bool
	identity          Identity
	commands          []*commandSpec // those of the table that this disk has
}

// logicalUnit is the state that initiators give a disk. It outlasts changes to the configuration.
type logicalUnit struct {
	reservationFile string
	log             *zap.Logger

	settings     atomic.Uint32
	reservations atomic.Pointer[reservations] // The value is replaced, and never changed.
	alua         atomic.Pointer[aluaState]    // So is this one.

	statistics statistics

	// These are for a shared backend.
	leave    func()
	observed []byte // The backend's record, as last seen.

	// changing serializes the commands that change the disk's state. It can be held across file I/O, so only
	// workers take it.
	changing sync.Mutex

	// mu guards what follows, and orders changes to settings, reservations, restrictions and epochs. It is never
	// held for long.
	mu             sync.Mutex
	disks          int                    // How many open Disks share this logical unit.
	itls           map[*itlNexus]struct{} // The I_T_L nexuses of all those Disks.
	unreadable     bool                   // Whether the shared reservations cannot be read, which makes the disk not ready.
	itlGone        sync.Cond
	reserve6Holder *Nexus // holds the reservation of RESERVE(6)
}

// setting is a switch that initiators can turn on, and a reset turns off.
type setting uint32

const (
	descriptorSense setting = 1 << iota
	softwareProtect
	writeThrough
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

// maxPhysicalExponent is the most that READ CAPACITY can report.
const maxPhysicalExponent = 15

// CheckPhysicalBlockSize refuses a size of physical block that a disk cannot have. Zero is the default.
func CheckPhysicalBlockSize(size, blockSize int) error {
	if size != 0 && (size < blockSize || size > blockSize<<maxPhysicalExponent || size&(size-1) != 0) {
		return fmt.Errorf("physical block size %d is not supported with blocks of %d bytes: use a power of two from %[2]d to %d",
			size, blockSize, blockSize<<maxPhysicalExponent)
	}
	return nil
}

// CheckReservationFile returns the error that Open would give for a file of reservations.
func CheckReservationFile(path string) error {
	_, err := loadReservations(path)
	return err
}

// Open returns the disk that config describes. It changes nothing that initiators can see. It may
// block, unless the disk replaces one on the same volume.
func Open(config Config) (*Disk, error) {
	v, blockSize := config.Queue.Volume(), cmp.Or(config.BlockSize, DefaultBlockSize)
	if err := cmp.Or(CheckBlockSize(blockSize), CheckPhysicalBlockSize(config.PhysicalBlockSize, blockSize)); err != nil {
		return nil, err
	}
	if !v.Missing() && v.Size() < int64(blockSize) {
		return nil, fmt.Errorf("a disk of %d bytes is smaller than one block: make it at least %d", v.Size(), blockSize)
	}
	if v.ID() != "" && !config.IdentitySet {
		config.Identity = identityOf(v.ID())
	}
	if err := config.Identity.validate(); err != nil && !config.Anonymous {
		return nil, err
	}
	d := &Disk{
		queue: config.Queue, volume: v, blockShift: bits.TrailingZeros(uint(blockSize)), readOnly: config.ReadOnly || v.Properties().ReadOnly,
		identity:          Identity{Serial: config.Identity.Serial, NAA: bytes.Clone(config.Identity.NAA)},
		physicalBlockSize: cmp.Or(config.PhysicalBlockSize, max(0, v.Properties().PhysicalBlockSize)), anonymous: config.Anonymous,
	}
	for i := range commandTable {
		if d.offers(&commandTable[i]) {
			d.commands = append(d.commands, &commandTable[i])
		}
	}
	if err := d.findUnit(config); err != nil {
		return nil, err
	}
	if !d.readOnly {
		v.AllowWrites()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.disks++
	return d, nil
}

// findUnit gives the disk the logical unit of the one that it replaces, or a new one. A shared
// backend keeps the reservations itself, so its unit never moves to or from another volume.
func (d *Disk) findUnit(config Config) error {
	if old := config.Replaces; old != nil && (old.volume == d.volume || !old.shared() && !d.shared()) {
		d.logicalUnit = old.logicalUnit
		return nil
	}
	stored, err := loadReservations(config.ReservationFile)
	if err != nil {
		return err
	}
	d.logicalUnit = &logicalUnit{reservationFile: config.ReservationFile, itls: map[*itlNexus]struct{}{}, log: cmp.Or(config.Logger, zap.NewNop())}
	d.itlGone.L = &d.mu
	d.reservations.Store(stored)
	d.alua.Store(&singlePortState)
	if d.shared() {
		return d.share()
	}
	return nil
}

// Identity returns the identity that initiators see.
func (d *Disk) Identity() Identity {
	return Identity{Serial: d.identity.Serial, NAA: bytes.Clone(d.identity.NAA)}
}

// Size returns the bytes that are served.
func (d *Disk) Size() int64 { return int64(d.blocks() << d.blockShift) }

// Resize gives the disk's volume a new size, and tells the initiators. It does not wait for commands
// that are running past a new end; the volume's Fence does. Without one whole block the disk is not ready.
func (d *Disk) Resize(bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.volume.Resize(bytes)
	d.raiseAll(attentionCapacityChanged, nil)
	d.updateRestrictions()
}

// Close waits until every nexus has let go of the disk, by SetDisks or Close, and no command that
// came through it can touch the volume. It leaves the volume open.
func (d *Disk) Close() {
	d.mu.Lock()
	for d.hasITLs() {
		d.itlGone.Wait()
	}
	d.disks--
	last := d.disks == 0
	d.mu.Unlock()
	d.volume.Fence() // An EXTENDED COPY that was sent to another disk may still be at work here.
	if last && d.leave != nil {
		_ = d.volume.Call(func() error { // A backend that has panicked is not called again.
			d.leave()
			return nil
		})
	}
}

// queues returns the disk's queue, and those of the logical unit's former volumes that still have
// commands.
func (d *Disk) queues() []*ioq.Queue {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := []*ioq.Queue{d.queue}
	for itl := range d.itls {
		if !slices.Contains(all, itl.disk.queue) {
			all = append(all, itl.disk.queue)
		}
	}
	return all
}

func (d *Disk) hasITLs() bool {
	for itl := range d.itls {
		if itl.disk == d {
			return true
		}
	}
	return false
}

func (d *Disk) blocks() uint64 { return uint64(d.volume.Size()) >> d.blockShift }

func (d *Disk) blockSize() int { return 1 << d.blockShift }

// blocksIn returns how many whole blocks fit in a number of bytes.
func (d *Disk) blocksIn(bytes int) uint32 { return uint32(bytes >> d.blockShift) }

// physicalExponent returns the log of the logical blocks in a physical one.
func (d *Disk) physicalExponent() int {
	return min(maxPhysicalExponent, bits.Len32(max(1, d.blocksIn(d.physicalBlockSize)))-1)
}

func (d *Disk) thin() bool { return d.volume.Thin() }

func (d *Disk) shared() bool { return d.volume.Shared() != nil }

func (d *Disk) unmapsToZeros() bool { return d.thin() && !d.volume.Properties().DiscardKeepsData }
