package attach

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/statefile"
)

// Store is the attachments that are recorded in one state directory. Any number of goroutines and
// processes may use the same one.
type Store struct {
	dir string
}

// NewStore returns the attachments in the folder "attach" of a state directory, which need not exist yet.
func NewStore(stateDir string) Store {
	dir, _ := filepath.Abs(filepath.Join(stateDir, "attach"))
	return Store{dir}
}

// Attachment is a disk that is attached, or once was. One goroutine at a time may use it.
//
// It is stored as a folder with a record, the server's socket and its log. The server holds a lock on
// the folder for as long as it lives.
type Attachment struct {
	name, dir string
	record    record
	lock      *os.File
	// isNew says that no session has used the record yet.
	isNew bool
}

func (s Store) load(name string) (*Attachment, error) {
	a := &Attachment{name: name, dir: filepath.Join(s.dir, name)}
	return a, statefile.Load(a.recordPath(), recordVersion, &a.record)
}

// Open returns the attachment of this name. If there has never been one, the error is [fs.ErrNotExist].
func (s Store) Open(name string) (*Attachment, error) {
	if !ValidName(name) {
		return nil, fmt.Errorf("%q is not the name of an attachment: %w", name, fs.ErrNotExist)
	}
	a, err := s.load(name)
	if err != nil {
		return nil, err
	}
	return a, nil
}

// Find returns the attachment that has this name, this device, or a device that this path links to.
func (s Store) Find(what string) (*Attachment, error) {
	all, unreadable := s.loadAll()
	for _, a := range all {
		if what == a.name || filepath.Clean(what) == a.link() {
			return a, nil
		}
	}
	resolved, _ := filepath.EvalSymlinks(what)
	resolved, _ = filepath.Abs(cmp.Or(resolved, what))
	for _, a := range all {
		if path, _, err := blockdev.Find(a.record.Label); err != nil || path == resolved {
			return a, err
		}
	}
	if os.Geteuid() != 0 {
		return nil, fmt.Errorf("%q is not among this user's attachments; run as root", what)
	}
	return nil, cmp.Or(unreadable, fmt.Errorf("%q is not a disk that iser-init has attached; see iser-init list", what))
}

// loadAll returns the attachments that can be read, even with an error.
func (s Store) loadAll() (all []*Attachment, err error) {
	entries, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if a, failure := s.load(entry.Name()); failure == nil {
			all = append(all, a)
		} else if entry.IsDir() && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return all, err
}

// lockAttachment finds or makes the attachment for a disk. Unless another process has its lock,
// it is returned locked, and stored as wanted.
func (s Store) lockAttachment(name string, wanted record) (*Attachment, error) {
	store, err := lockDir(s.dir, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer store.Close()
	if name == "" {
		if name, err = s.nameFor(wanted); err != nil {
			return nil, err
		}
	}
	a, err := s.load(name)
	a.isNew = errors.Is(err, fs.ErrNotExist)
	if err != nil && !a.isNew {
		return nil, err
	}
	if locked, err := a.tryLock(); !locked {
		return a, err
	}
	if err := a.update(wanted); err != nil {
		_ = a.lock.Close()
		return nil, err
	}
	return a, nil
}

// nameFor returns the name that the disk has, or had, or else an unused one.
func (s Store) nameFor(wanted record) (name string, err error) {
	known, err := s.loadAll()
	if err != nil {
		return "", err
	}
	for _, a := range known {
		if a.record.InitiatorName != wanted.InitiatorName || !a.record.sameDisk(wanted.Disk) {
			continue
		}
		if path, _, err := blockdev.Find(a.record.Label); path != "" || err != nil {
			return a.name, err
		}
		name = cmp.Or(name, a.name)
	}
	if name != "" {
		return name, nil
	}
	base := fileName(cmp.Or(wanted.NAA, wanted.Serial, wanted.Target))
	name = base
	for n := 2; slices.ContainsFunc(known, func(a *Attachment) bool { return a.name == name }); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	return name, nil
}

func (a *Attachment) update(wanted record) error {
	wanted.Label = cmp.Or(a.record.Label, "goiser-"+strings.ToLower(rand.Text()))
	wanted.ISID = cmp.Or(wanted.ISID, a.record.ISID, formatISID(initiator.NewISID()))
	path, frontend, err := blockdev.Find(wanted.Label)
	switch {
	case err != nil:
		return err
	case frontend != blockdev.Ublk:
	case !a.record.sameDisk(wanted.Disk):
		return fmt.Errorf("%s waits for another disk, with the serial %q; attach that one, or detach %[1]s first", path, a.record.Serial)
	// Only a login with the same name and ISID ends the writes that the dead server left on the wire.
	case a.record.InitiatorName != wanted.InitiatorName || a.record.ISID != wanted.ISID || !a.record.keepsPaths(wanted.URLs):
		return fmt.Errorf("resuming %s takes its initiator name %s, its ISID %s and all its paths in order (%s); give those, or detach it first",
			path, a.record.InitiatorName, a.record.ISID, strings.Join(a.record.URLs, " "))
	}
	a.record = wanted
	return statefile.Save(a.recordPath(), recordVersion, wanted)
}

// forgetIfNew leaves nothing of a first attempt that failed. The caller has the lock.
func (a *Attachment) forgetIfNew() {
	if path, _, err := blockdev.Find(a.record.Label); !a.isNew || path != "" || err != nil {
		return
	}
	_ = a.remove()
}

// remove deletes the attachment's folder. The caller has its lock.
func (a *Attachment) remove() error {
	store, err := lockDir(filepath.Dir(a.dir), unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer store.Close()
	return os.RemoveAll(a.dir)
}

func (a *Attachment) tryLock() (locked bool, err error) {
	a.lock, err = lockDir(a.dir, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

func lockDir(path string, how int) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("%w; attachments need a writable state directory, which STATE_DIRECTORY names", err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}

func (a *Attachment) recordPath() string { return filepath.Join(a.dir, "record.json") }
func (a *Attachment) logPath() string    { return filepath.Join(a.dir, "log") }
