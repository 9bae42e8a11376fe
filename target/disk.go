package target

import (
	"cmp"
	"errors"
	"io/fs"

	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/target/internal/lun"
	"github.com/goiser/goiser/target/internal/throttle"
)

// disk is a logical unit under one entry of the configuration. Several targets and successive
// catalogs may share it.
type disk struct {
	*lun.Disk
	config   Disk
	defaults lun.Defaults // Zero if its stored state could not be read.
	storage  *storage
	limiter  *throttle.Limiter // It has the limit in force, which may be newer than config's. A replacement disk takes it over.
	// fault is why it could not be opened as configured, in which case config has no backend. That
	// needs Config.AllowDegraded.
	fault error
	added bool // Whether it is from SetDisk, and not from a configuration.
}

func (d *disk) defaultBlockSize() int { return cmp.Or(d.defaults.BlockSize, lun.DefaultBlockSize) }

func (d *disk) blockSize() int { return cmp.Or(d.config.BlockSize, d.defaultBlockSize()) }

// matches reports whether an entry describes the disk as it is.
func (d *disk) matches(entry Disk) bool { return d.config.sameAs(entry, d.defaultBlockSize()) }

// openOrDegrade is openDisk. Where the configuration allows it, a disk that cannot be opened is opened
// without its backend instead, and if need be without its state.
func (r *reload) openOrDegrade(entry Disk, replaces *disk) (d *disk, fresh bool, err error) {
	d, fresh, fault := r.openDisk(entry, replaces)
	wasDown := r.old.isInitial() || replaces != nil && replaces.config.Backend == nil
	if fault == nil || !r.next.config.AllowDegraded || !wasDown {
		return d, fresh, fault
	}
	entry.Backend = nil
	if d, fresh, err = r.openDisk(entry, replaces); err != nil {
		d = &disk{config: entry}
		if d.storage, fresh, err = r.storage.acquire(entry); err == nil {
			err = r.openUnit(d, lun.Config{Anonymous: true})
		}
	}
	if err != nil {
		return nil, false, err
	}
	d.fault = fault
	return d, fresh, nil
}

// openDisk opens a disk, and reports whether its storage is new. The disk replaces another unless replaces is
// nil. It may block, unless the two have the same backend.
func (s *Server) openDisk(config Disk, replaces *disk) (_ *disk, fresh bool, err error) {
	found, stored, err := s.defaultsOf(config, replaces)
	if err != nil {
		return nil, false, err
	}
	d := &disk{config: config, defaults: found}
	unit := lun.Config{
		Identity: found.Identity, IdentitySet: config.hasIdentity(),
		ReservationFile: s.statePath(config.Name, diskstate.Reservations),
	}
	unit.Identity.Serial = cmp.Or(config.Serial, found.Serial)
	if len(config.NAA) > 0 {
		unit.Identity.NAA = config.NAA
	}
	// With another stored identity it is a new disk under the old name, and inherits no reservations.
	if replaces != nil && replaces.defaults.Serial == found.Serial {
		unit.Replaces = replaces.Disk
	}
	if d.storage, fresh, err = s.storage.acquire(config); err != nil {
		return nil, false, err
	}
	if config.Backend != nil && found.BlockSize == 0 {
		d.defaults.BlockSize, stored = config.firstBlockSize(d.storage.queue.Volume().Properties().SectorSize), false
	}
	if err := s.openUnit(d, unit); err != nil {
		return nil, false, err
	}
	if !stored {
		if err := d.defaults.Save(s.statePath(config.Name, diskstate.Identity)); err != nil {
			return nil, false, errors.Join(err, s.closeDisk(d))
		}
	}
	return d, fresh, nil
}

// openUnit opens the logical unit of a disk that has its storage. If that fails, it releases the storage.
func (s *Server) openUnit(d *disk, unit lun.Config) (err error) {
	unit.Queue, unit.BlockSize, unit.ReadOnly, unit.Logger = d.storage.queue, d.blockSize(), d.config.ReadOnly, s.log
	if d.config.Backend != nil {
		unit.PhysicalBlockSize = d.config.PhysicalBlockSize
	}
	if d.Disk, err = lun.Open(unit); err != nil {
		return errors.Join(err, s.storage.release(d.storage))
	}
	return nil
}

// closeDisk waits until nothing that came through a disk can touch its storage. It accepts nil.
func (s *Server) closeDisk(d *disk) error {
	if d == nil {
		return nil
	}
	d.Close()
	return s.storage.release(d.storage)
}

// defaultsOf returns a disk's defaults, and whether they need no saving.
func (s *Server) defaultsOf(config Disk, replaces *disk) (_ lun.Defaults, stored bool, err error) {
	switch {
	case s.stateDir == nil:
		// Without stored state, a new disk looks like one that initiators already know, so it gets the default
		// block size.
		generated := lun.NewDefaults()
		generated.BlockSize = lun.DefaultBlockSize
		kept, _ := s.identities.LoadOrStore(config.Name, generated)
		return kept.(lun.Defaults), true, nil
	case replaces != nil && config.Backend != nil && same(replaces.config.Backend, config.Backend):
		return replaces.defaults, true, nil
	}
	found, err := lun.LoadDefaults(s.statePath(config.Name, diskstate.Identity))
	if errors.Is(err, fs.ErrNotExist) {
		return lun.NewDefaults(), false, nil
	}
	return found, true, err
}

func (d Disk) hasIdentity() bool { return d.Serial != "" || len(d.NAA) > 0 }

// firstBlockSize returns the block size to store for a disk that gets a backend for the first time.
func (d Disk) firstBlockSize(sectorSize int) int {
	const large = 4096 // A device with sectors of any size above 512 bytes gets these blocks.
	// Initiators may know a disk with a configured identity from another server.
	if sectorSize <= lun.DefaultBlockSize || d.hasIdentity() || cmp.Or(d.BlockSize, d.PhysicalBlockSize, large) < large {
		return lun.DefaultBlockSize
	}
	return large
}

// IsNew reports whether a disk, which needs a Name, has no configured identity and has never had a
// backend on a server with this state directory. It changes nothing. It fails if such a server could
// not read the disk's identity or its reservations.
func IsNew(stateDir string, d Disk) (bool, error) {
	if err := lun.CheckReservationFile(diskstate.Path(stateDir, d.Name, diskstate.Reservations)); err != nil {
		return false, err
	}
	found, err := lun.LoadDefaults(diskstate.Path(stateDir, d.Name, diskstate.Identity))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	return found.BlockSize == 0 && !d.hasIdentity(), nil
}

// statePath returns where a kind of state is kept for a disk, or nothing without a state directory.
func (s *Server) statePath(name string, kind diskstate.Kind) string {
	if s.stateDir == nil {
		return ""
	}
	return diskstate.Path(s.stateDir.Name(), name, kind)
}
