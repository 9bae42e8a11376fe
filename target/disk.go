package target

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/target/internal/lun"
)

// disk is a logical unit under one entry of the configuration. Several targets and successive
// catalogs may share it.
type disk struct {
	*lun.Disk
	config  Disk
	storage *storage
}

// openDisk opens a disk, in place of another unless that is nil, and reports whether its storage is
// new. It may block, unless the two have the same backend.
func (s *Server) openDisk(config Disk, replaces *disk) (_ *disk, fresh bool, err error) {
	identity, err := s.identityOf(config)
	if err != nil {
		return nil, false, err
	}
	d := &disk{config: config}
	if d.storage, fresh, err = s.storage.acquire(config); err != nil {
		return nil, false, err
	}
	unit := lun.Config{
		Queue: d.storage.queue, BlockSize: config.BlockSize, ReadOnly: config.ReadOnly,
		Identity: identity, IdentitySet: config.Serial != "" || len(config.NAA) > 0,
		ReservationFile: s.statePath(config.Name, "reservations"), Logger: s.log,
	}
	if replaces != nil {
		unit.Replaces = replaces.Disk
	}
	if d.Disk, err = lun.Open(unit); err != nil {
		return nil, false, errors.Join(err, s.storage.release(d.storage))
	}
	return d, fresh, nil
}

// closeDisk waits until nothing that came through a disk can touch its storage. It accepts nil.
func (s *Server) closeDisk(d *disk) error {
	if d == nil {
		return nil
	}
	d.Close()
	return s.storage.release(d.storage)
}

func (s *Server) identityOf(config Disk) (identity lun.Identity, err error) {
	generated, known := s.identities.Load(config.Name)
	if !known {
		if identity, err = lun.LoadIdentity(s.statePath(config.Name, "identity")); err != nil {
			return identity, err
		}
		generated, _ = s.identities.LoadOrStore(config.Name, identity)
	}
	identity = generated.(lun.Identity)
	identity.Serial = cmp.Or(config.Serial, identity.Serial)
	if len(config.NAA) > 0 {
		identity.NAA = config.NAA
	}
	return identity, nil
}

// statePath returns where a kind of state is kept for a disk, or nothing without a state directory.
// The hash tells disks apart; the rest of the name is for people.
func (s *Server) statePath(name, kind string) string {
	if s.stateDir == nil {
		return ""
	}
	hash := sha256.Sum256([]byte(name))
	return filepath.Join(s.stateDir.Name(), "disks", fmt.Sprintf("%.32s-%x.%s.json", url.PathEscape(filepath.Base(name)), hash[:12], kind))
}

// lockStateDir opens a state directory, which is the caller's until it closes the file.
func lockStateDir(path string) (*os.File, error) {
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	var dir *os.File
	if err == nil {
		dir, err = os.Open(path)
	}
	if err == nil {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	if err == nil {
		return dir, nil
	}
	_ = dir.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("the state directory %q is in use by another server; stop that one, or give this one its own", path)
	}
	return nil, fmt.Errorf("open the state directory: %w; choose one that this user may write to", err)
}
