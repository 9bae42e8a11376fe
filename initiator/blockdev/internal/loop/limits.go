package loop

import (
	"math/bits"
	"strconv"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

const (
	// sectorSize is the alignment that a loop device asks of buffers, whatever its block size.
	sectorSize = 512
	// usualMaxPages is the most pages in one FUSE request. From Linux 6.13 a sysctl can change it.
	usualMaxPages = 256
)

// maxPages returns how many pages, or parts of pages, the kernel lets one FUSE request have.
func maxPages() int {
	if pages, err := strconv.Atoi(block.Attribute("/proc/sys/fs/fuse", "max_pages_limit")); err == nil {
		return min(pages, usualMaxPages)
	}
	return usualMaxPages
}

// requestSize returns the most bytes to allow in one FUSE request, such that every request is whole blocks.
// FUSE cuts a request short at that size, or when the request has as many pages as it may. Only the first kind
// of cut is sure to fall between blocks. Each page may carry as little as one sector, so with larger blocks
// the size must be no more than one sector for each page.
func requestSize(bufferSize, blockSize, pages int) int {
	if blockSize == sectorSize {
		return bufferSize
	}
	reached := sectorSize << (bits.Len(uint(pages)) - 1)
	return min(bufferSize, max(reached, blockSize))
}
