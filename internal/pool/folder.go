package pool

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target/backend"
)

const (
	diskMode     = 0o600
	snapshotMode = 0o400
	// statBlock is the unit in which stat counts a file's blocks.
	statBlock = 512
)

// folder is a pool whose images are raw files, DISK.disk and DISK@SNAPSHOT.disk.
//
// It keeps no descriptor of the folder. So it sees a filesystem that is mounted there later, and does
// not keep one from being unmounted.
type folder struct {
	path   string
	direct bool
	probed atomic.Pointer[reflinkProbe]
}

func openFolder(c config.Pool) (Pool, error) {
	f := &folder{path: c.Path, direct: c.Direct}
	if err := f.checkPresent(); err != nil {
		return nil, err
	}
	return f, nil
}

// checkPresent does not wrap its cause, so that nobody takes a missing pool for a missing image.
func (f *folder) checkPresent() error {
	info, err := os.Stat(f.path)
	switch {
	case err != nil:
		return fmt.Errorf("the folder %q cannot be used (%s); create it, or mount its filesystem", f.path, storagefile.WithoutPath(err).Error())
	case !info.IsDir():
		return fmt.Errorf("%q is not a folder; name one for the pool", f.path)
	}
	return nil
}

// pathOf does not use filepath.Join, which would undo a .. that follows a link in the folder's path.
func (f *folder) pathOf(image Image) string { return f.path + "/" + image.String() + config.PoolSuffix }

// revertPath is where Revert prepares a disk's new file. No image's name starts with a dot.
func (f *folder) revertPath(disk string) string { return f.path + "/." + disk + ".revert" }

// explain says what failed and what to do. It accepts nil.
func (f *folder) explain(action string, image Image, err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		err = cmp.Or(f.checkPresent(), err)
	}
	return explain(action, f.pathOf(image), err)
}

func (f *folder) Exists(image Image) (bool, error) {
	_, err := os.Lstat(f.pathOf(image))
	if errors.Is(err, fs.ErrNotExist) {
		return false, f.checkPresent()
	}
	return err == nil, f.explain("look for", image, err)
}

func (f *folder) Create(disk string, size int64) error {
	image := Image{Disk: disk}
	return f.explain("create", image, f.add(image, func(file *os.File) error { return extend(file, size) }))
}

func (f *folder) Clone(disk string, from Image, size int64) error {
	source, err := openLocked(f.pathOf(from), imagelock.Read)
	if err != nil {
		return f.explain("clone", from, err)
	}
	defer source.Close()
	image := Image{Disk: disk}
	return f.explain("create", image, f.add(image, cloneOf(source, size)))
}

// add makes a disk's file, durably.
func (f *folder) add(image Image, fill func(*os.File) error) error {
	if err := f.checkRoom(); err != nil {
		return err
	}
	if err := createFile(f.pathOf(image), diskMode, fill); err != nil {
		return err
	}
	return syncPath(f.path)
}

func (f *folder) Snapshot(image Image, open backend.Backend) (persist func() error, err error) {
	disk := Image{Disk: image.Disk}
	source, err := f.openBeside(disk, open, imagelock.Read)
	if err != nil {
		return nil, f.explain("take a snapshot of", disk, err)
	}
	defer source.Close()
	path, deadline := f.pathOf(image), time.Now().Add(snapshotTimeout)
	if err = f.checkRoom(); err == nil {
		err = createFile(path, snapshotMode, func(file *os.File) error {
			if open == nil {
				return reflink(file, source)
			}
			return reflinkBy(deadline, file, source)
		})
	}
	if err != nil {
		return nil, f.explain("create", image, err)
	}
	return func() error { return f.explain("flush", image, cmp.Or(syncPath(path), syncPath(f.path))) }, nil
}

// Revert puts a new file in the place of the old one, so the disk is whole at every moment.
func (f *folder) Revert(to Image, size int64) error {
	source, err := openLocked(f.pathOf(to), imagelock.Read)
	if err != nil {
		return f.explain("revert to", to, err)
	}
	defer source.Close()
	return f.explain("revert", Image{Disk: to.Disk}, f.replace(to.Disk, cloneOf(source, size)))
}

func (f *folder) replace(disk string, fill func(*os.File) error) error {
	path, next := f.pathOf(Image{Disk: disk}), f.revertPath(disk)
	unlock, err := lockForRemoval(path)
	if err != nil {
		return err
	}
	defer unlock()
	if err := unlink(next); err != nil {
		return err
	}
	if err := createFile(next, diskMode, fill); err != nil {
		return err
	}
	if err := os.Rename(next, path); err != nil {
		return cmp.Or(err, unlink(next))
	}
	return syncPath(f.path)
}

func (f *folder) Grow(disk string, size int64, open backend.Backend) error {
	image := Image{Disk: disk}
	file, err := f.openBeside(image, open, imagelock.Write)
	if err == nil {
		defer file.Close()
		err = extend(file, size)
	}
	return f.explain("grow", image, err)
}

// openBeside opens a disk's file. It locks the file unless the disk is being served, in which case its backend
// holds the locks already.
func (f *folder) openBeside(disk Image, open backend.Backend, access imagelock.Access) (*os.File, error) {
	if open == nil {
		return openLocked(f.pathOf(disk), access)
	}
	// The path must still lead to the file that the hosts are writing to.
	if checker, ok := open.(backend.Checker); ok {
		if err := checker.Check(); err != nil {
			return nil, err
		}
	}
	return openRegular(f.pathOf(disk), access)
}

func (f *folder) Delete(image Image) error { return f.explain("delete", image, f.delete(image)) }

func (f *folder) delete(image Image) error {
	unlock, err := lockForRemoval(f.pathOf(image))
	if err != nil {
		return err
	}
	defer unlock()
	if image.Snapshot == "" {
		if err := unlink(f.revertPath(image.Disk)); err != nil {
			return err
		}
	}
	if err := unlink(f.pathOf(image)); err != nil {
		return err
	}
	// Flush even if there was no file, because an earlier call may have removed it and crashed before flushing.
	return syncPath(f.path)
}

func (f *folder) Open(image Image) (backend.Backend, error) {
	if _, err := statRegular(f.pathOf(image)); err != nil {
		return nil, f.explain("open", image, err)
	}
	file, err := backend.OpenFile(f.pathOf(image), backend.FileOptions{ReadOnly: image.Snapshot != "", Direct: f.direct, NoFollow: true})
	if err != nil {
		return nil, err
	}
	return file, nil
}

func (f *folder) Allocated(image Image) (int64, error) {
	stat, err := statRegular(f.pathOf(image))
	return stat.Blocks * statBlock, f.explain("measure", image, err)
}

func (f *folder) Space() (Space, error) {
	space, err := f.measure()
	if err == nil {
		space.Snapshots = f.hasReflinks()
	}
	return space, err
}

func (f *folder) measure() (Space, error) {
	var stat unix.Statfs_t
	if err := storagefile.RetryInterrupted(func() error { return unix.Statfs(f.path, &stat) }); err != nil {
		return Space{}, cmp.Or(f.checkPresent(), explain("measure", f.path, err))
	}
	unit := int64(stat.Frsize) //nolint:unconvert // It has 32 bits on some processors.
	id := fmt.Sprintf("%08x%08x", uint32(stat.Fsid.Val[0]), uint32(stat.Fsid.Val[1]))
	return Space{Allocated: int64(stat.Blocks-stat.Bfree) * unit, Free: int64(stat.Bavail) * unit, Filesystem: id}, nil
}

func (f *folder) checkRoom() error {
	space, err := f.measure()
	if err != nil {
		return err
	}
	return space.checkRoom()
}

func (f *folder) Close() error { return nil }
