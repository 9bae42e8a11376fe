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

// disk is an open logical unit, which several targets and successive catalogs may share.
type disk struct {
	*lun.Disk
	config Disk
}

// openDisk opens a disk, in place of another unless that is nil.
func (s *Server) openDisk(config Disk, replaces *lun.Disk) (*disk, error) {
	identity, err := s.identityOf(config)
	if err != nil {
		return nil, err
	}
	opened, err := lun.Open(lun.Config{
		Backend: config.Backend, BlockSize: config.BlockSize, ReadOnly: config.ReadOnly,
		Identity: identity, IdentitySet: config.Serial != "" || len(config.NAA) > 0,
		ReservationFile: s.statePath(config.Name, "reservations"), Replaces: replaces, Logger: s.log,
	})
	if err != nil {
		return nil, err
	}
	return &disk{Disk: opened, config: config}, nil
}

func (s *Server) identityOf(config Disk) (identity lun.Identity, err error) {
	identity, known := s.identities[config.Name]
	if !known {
		if identity, err = lun.LoadIdentity(s.statePath(config.Name, "identity")); err != nil {
			return identity, err
		}
		s.identities[config.Name] = identity
	}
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
