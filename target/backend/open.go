package backend

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/imagefile"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/storagefile"
)

// FileOptions say how OpenFile opens a file.
type FileOptions struct {
	// ReadOnly opens the file for reading. Any number of readers may share a
	// file, but not with a writer.
	ReadOnly bool
	// CreateSize, if not zero, creates a missing file as a sparse one of so many
	// bytes. A file that exists keeps its size.
	CreateSize int64
	// Direct bypasses the page cache (O_DIRECT). Bytes past the last whole sector
	// of the file are then not served.
	Direct bool
	// NoFollow refuses a path whose last element is a symbolic link (O_NOFOLLOW).
	NoFollow bool
}

// ErrInUse is why OpenFile refuses what another server, another LUN or QEMU holds,
// or a device that is mounted.
var ErrInUse = imagelock.ErrInUse

// cacheBlockSize is the usual page: a smaller write makes the cache read first.
// It is fixed so that a disk keeps its geometry when it moves to another machine.
const cacheBlockSize = 4096

// OpenFile opens a regular file or a block device. Until Close it locks out other
// servers, iser-init and QEMU's programs, and it fails with ErrInUse if one was there first.
func OpenFile(path string, options FileOptions) (*File, error) {
	f, err := openFile(path, options)
	if err != nil {
		return nil, fmt.Errorf("cannot serve %q: %w%s", path, storagefile.WithoutPath(err), remedy(err))
	}
	return f, nil
}

func remedy(err error) string {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return ": check the path, or give a size to create the file in a directory that exists"
	case errors.Is(err, fs.ErrPermission), errors.Is(err, unix.EROFS):
		return ": give this user access to it, or serve it read-only"
	case errors.Is(err, ErrInUse):
		return ": unmount it, or stop the server, virtual machine or tool that has it (fuser -v shows which)"
	case errors.Is(err, imagelock.ErrNoLocks):
		return ": put it on a filesystem that has locks"
	case errors.Is(err, unix.EFBIG):
		return ": give a size that its filesystem can hold"
	}
	return ""
}

func openFile(path string, options FileOptions) (*File, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && options.CreateSize != 0 {
		if err := imagefile.Create(path, options.CreateSize, nil); err != nil {
			return nil, err
		}
		info, err = os.Stat(path)
	}
	if err != nil {
		return nil, err
	}
	flags := os.O_RDWR
	if options.ReadOnly {
		flags = os.O_RDONLY
	}
	switch kind := info.Mode().Type(); {
	case kind == fs.ModeDir:
		return nil, errors.New("it is a directory: name a file or a block device")
	case kind == fs.ModeDevice && !options.ReadOnly:
		flags |= os.O_EXCL
	case kind != fs.ModeDevice && !kind.IsRegular():
		return nil, errors.New("it is a pipe, a socket or a character device: name a file or a block device")
	}
	if options.Direct {
		flags |= unix.O_DIRECT
	}
	if options.NoFollow {
		flags |= unix.O_NOFOLLOW
	}
	file, err := storagefile.Open(path, flags, 0)
	switch {
	case errors.Is(err, unix.EBUSY):
		return nil, ErrInUse
	case errors.Is(err, unix.EINVAL) && options.Direct:
		return nil, errNoDirect
	case err != nil:
		return nil, err
	}
	f := &File{file: file, fd: file.Fd()}
	f.properties = Properties{ReadOnly: options.ReadOnly, Uncached: options.Direct, PhysicalBlockSize: cacheBlockSize}
	// A direct call waits for the device even with RWF_NOWAIT.
	f.refusesRead.Store(options.Direct)
	f.refusesWrite.Store(options.Direct || options.ReadOnly)
	if err := f.prepare(flags & unix.O_DIRECT); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *File) prepare(directFlag int) error {
	info, err := f.file.Stat()
	if err != nil {
		return err
	}
	if f.location, err = findLocation(f.file.Name()); err != nil {
		return err
	}
	f.properties.FailureDomain = f.location.failureDomain()
	access := imagelock.Write
	if f.properties.ReadOnly {
		access = imagelock.Read
	}
	if err := imagelock.Lock(f.file, access); err != nil {
		return err
	}
	if info.Mode().IsRegular() {
		err = f.prepareRegular()
	} else {
		err = f.prepareDevice()
	}
	if err == nil && directFlag != 0 {
		f.direct, err = newDirect(f.file, f.sectorSize)
	}
	switch {
	case err != nil:
		return err
	case f.Size() == 0 && f.sectorSize != 0:
		return errors.New("it is empty: attach the device to its storage, or give it a size")
	case f.Size() == 0:
		return errors.New("it is empty: give it a size with truncate -s, or remove it and have it created")
	case f.properties.ReadOnly:
		return nil
	}
	if f.durable, err = storagefile.Open(f.file.Name(), os.O_WRONLY|unix.O_DSYNC|directFlag, 0); err != nil {
		return err
	}
	again, err := f.durable.Stat()
	if err == nil && !os.SameFile(info, again) {
		return errors.New("it was replaced while being opened: try again")
	}
	return err
}

func (f *File) prepareRegular() error {
	fd := int(f.fd)
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(fd, &filesystem); err != nil {
		return err
	}
	if kind := uint32(filesystem.Type); kind == unix.TMPFS_MAGIC || kind == unix.RAMFS_MAGIC {
		f.inMemory, f.properties.SolidState = true, true
	}
	f.properties.AllocationUnit = int(filesystem.Bsize)
	if !f.properties.ReadOnly {
		// Punching a hole past the end tests whether the filesystem can, and touches no data.
		err := unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, f.Size(), 1)
		f.properties.FullyProvisioned = errors.Is(err, errors.ErrUnsupported)
	}
	return nil
}

func (f *File) prepareDevice() error {
	fd := int(f.fd)
	sectorSize, err := unix.IoctlGetUint32(fd, unix.BLKSSZGET)
	if err != nil {
		return err
	}
	f.sectorSize, f.properties.SectorSize = int64(sectorSize), int(sectorSize)
	if readOnly, err := unix.IoctlGetUint32(fd, unix.BLKROGET); err == nil && readOnly != 0 && !f.properties.ReadOnly {
		return unix.EROFS
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	limit := func(name string) int { return queueLimit(&stat, name) }
	f.properties.PhysicalBlockSize = max(cacheBlockSize, limit("physical_block_size"))
	f.properties.AllocationUnit = max(0, limit("discard_granularity"))
	f.properties.SolidState = limit("rotational") == 0
	f.properties.FullyProvisioned = limit("discard_max_bytes") <= 0
	// A plain discard may leave old data, and it is all that an LVM thin volume or a SATA SSD has.
	f.properties.DiscardKeepsData = !f.properties.FullyProvisioned && limit("write_zeroes_max_bytes") <= 0
	return nil
}

// queueLimit returns a limit of a block device, or -1 if sysfs does not have it.
func queueLimit(device *unix.Stat_t, name string) int {
	number := uint64(device.Rdev) //nolint:unconvert // It has 32 bits on MIPS.
	dir := fmt.Sprintf("/sys/dev/block/%d:%d/", unix.Major(number), unix.Minor(number))
	for _, queue := range []string{"queue/", "../queue/"} { // a partition uses its disk's
		text, _ := os.ReadFile(dir + queue + name)
		if n, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			return n
		}
	}
	return -1
}
