package transfer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/imagelock"
)

// lockSource locks a source, unless it is being copied onto itself and so is locked already. The
// destination is nil if it is remote.
func (l *local) lockSource(destination *local) error {
	if stat, err := l.Stat(); err == nil && destination != nil && isFile(destination.locked, stat) {
		return nil
	}
	return l.lock(imagelock.Read)
}

// lock locks a file or a block device that is read or written in place.
func (l *local) lock(access imagelock.Access) error {
	stat, err := l.Stat()
	if err != nil {
		return l.failed("examine", err)
	}
	if !stat.Mode().IsRegular() && stat.Mode().Type() != fs.ModeDevice {
		return nil
	}
	// Open the file again for the locks. On the caller's own descriptor they would outlast the copy.
	again, err := os.Open(fmt.Sprint("/proc/self/fd/", l.Fd()))
	switch {
	case err != nil && l.borrowed:
		return l.lockFailure(access, imagelock.Check(l.File, access))
	case err != nil:
		return l.lockFailure(access, imagelock.Lock(l.File, access))
	}
	l.locked = again
	return l.lockFailure(access, imagelock.Lock(again, access))
}

// lockReplaced locks the file that a destination is going to replace, if there is one. A server that
// had it open would go on writing to a file that has lost its name.
func (l *local) lockReplaced() error {
	stat, err := os.Stat(l.replaces)
	if err != nil || !stat.Mode().IsRegular() || isFile(l.locked, stat) {
		return nil //nolint:nilerr // If the path is at fault, creating or renaming the new file says how.
	}
	lock := imagelock.Lock
	file, err := os.OpenFile(l.replaces, os.O_RDWR, 0)
	if err != nil { // A file that cannot be read cannot be locked, but other programs' locks show.
		lock = imagelock.Check
		file, err = os.OpenFile(l.replaces, os.O_WRONLY, 0)
	}
	if errors.Is(err, syscall.ETXTBSY) { // Nobody can be writing a program that is running.
		return nil
	} else if err != nil {
		return l.failed("replace", err)
	}
	l.unlock()
	l.locked = file
	return l.lockFailure(imagelock.Write, lock(file, imagelock.Write))
}

func isFile(file *os.File, stat fs.FileInfo) bool {
	own, err := file.Stat() // It fails for a nil file.
	return err == nil && os.SameFile(own, stat)
}

// lockFailure lets a copy go on where the filesystem has no locks, since nobody else has one either.
// It also lets it read a file that is in use, which harms nobody.
func (l *local) lockFailure(access imagelock.Access, err error) error {
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, ErrInUse):
		l.log.Warn("copying without a lock, so make sure that nothing else uses the file", zap.String("file", l.name), zap.Error(err))
		return nil
	case access == imagelock.Read:
		l.unlock()
		l.log.Warn("another program has the source open for writing, so the copy is inconsistent if it writes meanwhile", zap.String("file", l.name))
		return nil
	}
	return fmt.Errorf("cannot write %s: %w by another program, such as iser-target or QEMU; copy to its URL, or stop that program", l.name, err)
}

func (l *local) unlock() {
	if l.locked != nil {
		_ = l.locked.Close()
		l.locked = nil
	}
}
