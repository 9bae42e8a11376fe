package manager

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/imagefile"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target"
)

// The functions in this file look at storage, and so may block. None writes to it or takes a lock.

// checkBeforeOpening refuses a store whose state cannot be read, and a new disk whose file is an image of another
// format. found is what its path leads to, or nil.
func checkBeforeOpening(wanted config.Store, found fs.FileInfo, stateDir string) error {
	if wanted.HasPath() && found == nil { // Opening it says why, and creating it replaces its state.
		return nil
	}
	isNew, err := target.IsNew(stateDir, wanted.Disk)
	// Probe only a new disk, because an initiator may have written any header to one that has been served. Never
	// probe a device, which may be a volume that still holds an earlier user's data.
	if err != nil || !isNew || wanted.Raw || found == nil || !found.Mode().IsRegular() {
		return err
	}
	file, err := storagefile.Open(wanted.Path, os.O_RDONLY, 0)
	if err != nil {
		return unusable(wanted, err)
	}
	defer file.Close()
	format, err := imagefile.Probe(file)
	if err != nil {
		return unusable(wanted, err)
	}
	if format == imagefile.Raw {
		return nil
	}
	return fmt.Errorf("cannot serve %q: it is a %s image, which the first write would ruin: convert it with `qemu-img convert -f %[2]s -O raw %s %s` "+
		`and serve the result, or insist with format = "raw" or --format raw`, wanted.Path, format, shellWord(wanted.Path), shellWord(wanted.Path+".raw"))
}

func shellWord(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func isDisk(found fs.FileInfo) bool {
	return found.Mode().IsRegular() || found.Mode().Type() == fs.ModeDevice
}

func unusable(wanted config.Store, err error) error {
	remedy := "check the path and its storage"
	switch {
	case errors.Is(err, fs.ErrPermission), errors.Is(err, unix.EROFS):
		remedy = "give this user access to it, or serve it read-only"
	case errors.Is(err, imagelock.ErrInUse):
		remedy = "unmount it, or stop the server, virtual machine or tool that has it (fuser -v shows which)"
	}
	return fmt.Errorf("cannot serve %q: %w: %s", wanted.Path, storagefile.WithoutPath(err), remedy)
}

// checkFolder returns why a store's file could not be created, or nil.
func checkFolder(wanted config.Store) error {
	if err := unix.Access(filepath.Dir(wanted.Path), unix.W_OK); err != nil {
		return creationError(wanted, err)
	}
	return nil
}

// checkStore checks a store without locking it. It returns what the path leads to, if anything, and any reason it can
// find why the store could not be served now. It does not contact Ceph.
func checkStore(wanted config.Store, stateDir string) (found fs.FileInfo, err error) {
	if !wanted.HasPath() {
		return nil, checkBeforeOpening(wanted, nil, stateDir)
	}
	found, err = os.Stat(wanted.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && wanted.Create:
		return nil, checkFolder(wanted)
	case errors.Is(err, fs.ErrNotExist):
		return nil, wanted.Missing()
	case err != nil:
		return nil, unusable(wanted, err)
	case !isDisk(found):
		return found, fmt.Errorf("%q cannot be served; name a file or a block device", wanted.Path)
	}
	if err := checkBeforeOpening(wanted, found, stateDir); err != nil {
		return found, err
	}
	return found, checkContents(wanted, found.Mode().IsRegular())
}

func checkContents(wanted config.Store, regular bool) error {
	flags := os.O_RDONLY
	if wanted.Direct {
		flags |= unix.O_DIRECT
	}
	file, err := storagefile.Open(wanted.Path, flags, 0)
	if errors.Is(err, unix.EINVAL) && wanted.Direct {
		return fmt.Errorf("cannot serve %q: its filesystem has no direct I/O: serve it through the page cache", wanted.Path)
	}
	if err != nil {
		return unusable(wanted, err)
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return unusable(wanted, err)
	}
	willGrow := regular && wanted.Size != 0 && !wanted.ReadOnly
	switch {
	case size == 0:
		return fmt.Errorf("cannot serve %q: it is empty: give it a size", wanted.Path)
	case size < int64(cmp.Or(wanted.Disk.BlockSize, smallestBlock)) && !willGrow:
		return fmt.Errorf("cannot serve %q: its %d bytes are less than one block: make it larger", wanted.Path, size)
	}
	if err := checkAccess(file, wanted.ReadOnly, regular); err != nil {
		return unusable(wanted, err)
	}
	return nil
}

const smallestBlock = 512

// checkAccess returns why a file that is open for reading could not be taken for a disk.
func checkAccess(file *os.File, readOnly, regular bool) error {
	access := imagelock.Read
	if !readOnly {
		access = imagelock.Write
		if err := unix.Access(file.Name(), unix.W_OK); err != nil {
			return err
		}
	}
	if err := imagelock.Check(file, access); errors.Is(err, imagelock.ErrInUse) {
		return err
	}
	if readOnly || regular {
		return nil
	}
	if protected, err := unix.IoctlGetUint32(int(file.Fd()), unix.BLKROGET); err == nil && protected != 0 {
		return unix.EROFS
	}
	// Only an exclusive opening shows that a device is mounted, or is part of another.
	exclusive, err := storagefile.Open(file.Name(), os.O_RDONLY|os.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return imagelock.ErrInUse
	}
	if err != nil {
		return err
	}
	return exclusive.Close()
}
