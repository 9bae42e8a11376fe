package transfer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/imagelock"
)

// local is a file, a block device or a stream, read or written from its current offset.
type local struct {
	*os.File
	name     string
	base     int64
	size     int64 // From base; unknownSize for a stream, and for a file that can grow.
	stream   bool
	borrowed bool // The file is the caller's, and stays open.

	// replacement is set for a destination that takes the name in replaces only once it is complete.
	replacement *renameio.PendingFile
	replaces    string
	// locked is open only to hold the locks, on this file or on the one that it replaces.
	locked *os.File
	log    *zap.Logger
}

// newLocal returns an end that is yet to be opened. Close it even if the opening fails.
func newLocal(e End, log *zap.Logger) *local {
	return &local{File: e.file, name: e.name, size: unknownSize, borrowed: e.file != nil, log: log}
}

func (l *local) openSource() (err error) {
	if !l.borrowed {
		if l.File, err = os.Open(l.name); err != nil {
			return fmt.Errorf("cannot read the source: %w", err)
		}
	}
	return l.measure()
}

// measure finds out what kind of file this is, and how much of it is left.
func (l *local) measure() error {
	stat, err := l.Stat()
	if err != nil {
		return l.failed("examine", err)
	}
	l.size = stat.Size()
	switch {
	case stat.IsDir():
		return fmt.Errorf("%s is a folder; name a file or a block device", l.name)
	case stat.Mode().IsRegular() && l.size > 0, stat.Mode().Type() == fs.ModeDevice:
		l.base, err = l.Seek(0, io.SeekCurrent)
		if err == nil && l.size == 0 {
			l.size, err = l.Seek(0, io.SeekEnd)
		}
		l.size = max(l.size-l.base, 0)
	default: // Files in /proc claim to be empty.
		l.size, l.stream = unknownSize, true
	}
	return err
}

// openDestination leaves what is at the path as it is, until something is written to a device or
// a file is committed.
func (l *local) openDestination() error {
	if l.borrowed {
		l.stream = true
		return l.lock(imagelock.Write)
	}
	stat, err := os.Stat(l.name)
	switch {
	case errors.Is(err, fs.ErrNotExist) || err == nil && stat.Mode().IsRegular():
		return l.openReplacement(stat)
	case err != nil:
		return fmt.Errorf("cannot write the destination: %w", err)
	case stat.IsDir():
		return fmt.Errorf("%s is a folder; name a file in it", l.name)
	}
	flags := os.O_WRONLY
	if stat.Mode().Type() == fs.ModeDevice {
		flags = os.O_RDWR | os.O_EXCL
	}
	l.File, err = os.OpenFile(l.name, flags, 0)
	if errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%s is mounted or otherwise in use; release it first", l.name)
	} else if err != nil {
		return fmt.Errorf("cannot write the destination: %w", err)
	}
	if err := l.measure(); err != nil {
		return err
	}
	return l.lock(imagelock.Write)
}

func (l *local) openReplacement(old fs.FileInfo) error {
	path, err := filepath.EvalSymlinks(l.name)
	switch _, dangling := os.Readlink(l.name); {
	case old != nil && err != nil:
		return err
	case old != nil && unix.Access(path, unix.W_OK) != nil:
		return fmt.Errorf("%s is write-protected; remove it, or name another file", l.name)
	case old == nil && dangling == nil:
		return fmt.Errorf("%s is a link to nothing; name the file itself", l.name)
	case old == nil:
		path = l.name
	}
	if dir, _ := filepath.Abs(filepath.Dir(path)); dir == "/dev" {
		return fmt.Errorf("there is no device %s; check the name", l.name)
	}
	l.replaces = path
	if err := l.lockReplaced(); err != nil {
		return err
	}
	l.replacement, err = renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)),
		renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return fmt.Errorf("cannot create %s: %w; name a file in a folder that you can write to", l.name, errors.Unwrap(err))
	}
	l.File = l.replacement.File
	if old != nil {
		owner := old.Sys().(*syscall.Stat_t)
		_ = l.Chown(int(owner.Uid), int(owner.Gid)) // Only root may give a file away.
	}
	return nil
}

// flush makes what was written durable, and drops it from the cache so that reading it back
// reaches the medium.
func (l *local) flush(length int64) error {
	if l.stream {
		return nil
	}
	if l.replacement != nil {
		if err := l.Truncate(length); err != nil {
			return l.failed("write", err)
		}
	}
	if err := l.Sync(); err != nil {
		return l.failed("flush", err)
	}
	_ = unix.Fadvise(int(l.Fd()), 0, length, unix.FADV_DONTNEED) // Only advice.
	return nil
}

func (l *local) commit() error {
	if l.replacement == nil {
		return nil
	}
	// A server may have created the file since the copy began.
	if err := l.lockReplaced(); err != nil {
		return err
	}
	if err := l.replacement.CloseAtomicallyReplace(); err != nil {
		return l.failed("replace", err)
	}
	// The new name is durable only once its folder is.
	dir, err := os.Open(filepath.Dir(l.Name()))
	if err == nil {
		defer dir.Close()
		err = dir.Sync()
	}
	if err != nil {
		return l.failed("flush the folder of", err)
	}
	return nil
}

func (l *local) close() {
	if l.replacement != nil {
		_ = l.replacement.Cleanup()
	} else if l.File != nil && !l.borrowed {
		_ = l.Close()
	}
	l.unlock()
}

// failed names the file as the user did, not by its temporary name.
func (l *local) failed(action string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot %s %s: %w", action, l.name, err)
}
