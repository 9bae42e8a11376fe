package migrate

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
)

// The other targets derive some of what initiators see, such as block sizes, from the storage and not from their
// configuration. An import reads the storage's metadata to do the same, and never opens the storage.

const (
	defaultBlockSize = 512
	// maxPhysicalExponent is the most that READ CAPACITY can report.
	maxPhysicalExponent = 15
)

// storageInfo describes a file or a block device. The zero value means that there is neither.
type storageInfo struct {
	isFile, isDevice bool
	// A file has these.
	size, preferredIO int64
	// A device has these, unless sysfs cannot be read.
	logicalBlock, physicalBlock int64
}

func statStorage(path string) storageInfo {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return storageInfo{}
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return storageInfo{isFile: true, size: stat.Size, preferredIO: int64(stat.Blksize)} //nolint:unconvert // It is narrower on arm64.
	case unix.S_IFBLK:
		return storageInfo{
			isDevice: true, logicalBlock: queueLimit(stat.Rdev, "logical_block_size"), physicalBlock: queueLimit(stat.Rdev, "physical_block_size"),
		}
	}
	return storageInfo{}
}

// queueLimit returns a limit of a block device, or zero. A partition has those of its whole disk.
func queueLimit(device uint64, name string) int64 {
	for _, queue := range []string{"queue", "../queue"} {
		if text, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/%s/%s", unix.Major(device), unix.Minor(device), queue, name)); err == nil {
			limit, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
			return limit
		}
	}
	return 0
}

// logicalBlockOf returns the block size that a disk will have, or zero if that is not a number.
func logicalBlockOf(disk config.Disk) int64 {
	if disk.BlockSize == "" {
		return defaultBlockSize
	}
	size, _ := strconv.ParseInt(strings.TrimSpace(disk.BlockSize), 10, 32)
	return max(size, 0)
}

// setPhysicalBlock sets the physical block size to the smallest power-of-two multiple of the logical block size
// that holds the given number of bytes. With zero bytes, the two sizes are the same.
func setPhysicalBlock(disk *config.Disk, bytes int64) {
	size := logicalBlockOf(*disk)
	for exponent := 0; size < bytes && exponent < maxPhysicalExponent; exponent++ {
		size *= 2
	}
	if size != 0 {
		disk.PhysicalBlockSize = fmt.Sprint(size)
	}
}

func (im *importer) noteUnknownPhysicalBlock(where, why string) {
	im.note("%s: its physical block size may change, as %s; set physical_block_size to what lsblk -t shows on an initiator", where, why)
}
