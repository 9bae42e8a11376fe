package blockdev

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

// ErrInUse means that a device was not removed because something uses it.
var ErrInUse = errors.New("in use")

// udevTimeout is long enough for udev, which opens a device for a moment after each change.
const udevTimeout = 2 * time.Second

// whileUnused calls stop if nothing uses the device, and meanwhile keeps it from being mounted.
func whileUnused(path string, stop func() error) error {
	var claim int
	var why string
	err := block.RetryBusy(udevTimeout, func() (err error) {
		why = findUser(path)
		if why != "" {
			return unix.EBUSY
		}
		why = "it or a partition is mounted, or is part of swap, LVM or RAID"
		claim, err = unix.Open(path, unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
		return err
	})
	switch {
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("%s is %w: %s", path, ErrInUse, why)
	case err == nil:
		defer unix.Close(claim)
	case !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENXIO):
		return fmt.Errorf("open %s: %w", path, err)
	}
	return stop()
}

// findUser describes a user that has the device open without O_EXCL, such as a database on the raw device, or
// returns an empty string. It has to search, because the kernel does not show how many there are.
func findUser(path string) string {
	var numbers []uint64
	for _, dir := range withPartitions(path) {
		if number, err := block.Number(dir); err == nil {
			numbers = append(numbers, number)
		}
	}
	// Look only at devices: any other file may be on a filesystem that does not answer.
	isOurs := func(file, name string) bool {
		var stat unix.Stat_t
		return strings.HasPrefix(name, "/dev/") && unix.Stat(file, &stat) == nil &&
			stat.Mode&unix.S_IFMT == unix.S_IFBLK && slices.Contains(numbers, stat.Rdev)
	}
	loops, _ := filepath.Glob(block.SysDir("loop*"))
	for _, dir := range loops {
		if file := block.Attribute(dir, "loop/backing_file"); isOurs(file, file) {
			return "/dev/" + filepath.Base(dir) + " is set up on it"
		}
	}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, fd := range descriptors {
		if name, _ := os.Readlink(fd); isOurs(fd, name) {
			process := filepath.Dir(filepath.Dir(fd))
			return fmt.Sprintf("process %s (%q) has it open", filepath.Base(process), block.Attribute(process, "comm"))
		}
	}
	// I/O in flight shows that there is a user. Opening the device to learn more could wait for that I/O.
	if strings.Trim(block.Attribute(block.SysDir(path), "inflight"), " 0") != "" {
		return "I/O is waiting for the disk, from a mounted filesystem or a process that is closing it"
	}
	return ""
}

// withPartitions returns the folders in sysfs of a disk and its partitions.
func withPartitions(path string) []string {
	partitions, _ := filepath.Glob(filepath.Join(block.SysDir(path), filepath.Base(path)+"p*"))
	return append(partitions, block.SysDir(path))
}

// writeBack sends a device what the kernel has cached for it, and for filesystems on it.
func writeBack(path string) {
	for _, dir := range withPartitions(path) {
		if fd, err := unix.Open("/dev/"+filepath.Base(dir), unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.IoctlSetInt(fd, unix.BLKFLSBUF, 0) // The users of the data get the errors.
			_ = unix.Close(fd)
		}
	}
}
