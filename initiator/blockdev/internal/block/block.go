// Package block is what both front ends need to know of Linux block devices.
package block

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Geometry is what a device tells the kernel about its disk. Sizes are in bytes.
type Geometry struct {
	Size                         int64
	BlockSize, PhysicalBlockSize int
	ReadOnly, Rotational         bool
	// Discards says that space can be freed, in units of DiscardSize.
	Discards    bool
	DiscardSize int
	// Zeroes says that the target can write zeroes itself, and Holes that doing so frees space.
	Zeroes, Holes bool
}

// QueueLayout is how many requests a device can have in flight, and how large.
type QueueLayout struct {
	Queues, Depth, BufferSize int
}

// SysDir returns the folder in sysfs of the disk at path.
func SysDir(path string) string {
	return "/sys/block/" + filepath.Base(path)
}

// Attribute returns the text of a file in sysfs, or an empty string if the file has gone.
func Attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text))
}

// Number returns the device number of a folder of sysfs.
func Number(dir string) (uint64, error) {
	text, err := os.ReadFile(filepath.Join(dir, "dev"))
	if err != nil && !errors.Is(err, unix.ENODEV) { // That is the answer while a device is being removed.
		return 0, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return 0, fmt.Errorf("%s: %w", dir, fs.ErrNotExist)
	}
	return unix.Mkdev(major, minor), nil
}

// MakeNode makes the node of a new device where the kernel does not, as in a container.
func MakeNode(path, sysDir string, kind uint32) error {
	number, err := Number(sysDir)
	if err != nil {
		return err
	}
	if err := unix.Mknod(path, kind|0o600, int(number)); err != nil && unix.Access(path, unix.F_OK) != nil {
		return fmt.Errorf("make %s: %w", path, err)
	}
	return nil
}

// RetryBusy calls try until it fails with something other than EBUSY, or the timeout has passed.
func RetryBusy(timeout time.Duration, try func() error) error {
	for start, pause := time.Now(), time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err := try(); !errors.Is(err, unix.EBUSY) || time.Since(start) > timeout {
			return err
		}
		time.Sleep(pause)
	}
}
