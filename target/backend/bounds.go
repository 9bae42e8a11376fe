package backend

import (
	"fmt"
	"syscall"
)

func within(off, length, size int64) bool {
	return off >= 0 && length >= 0 && length <= size-off
}

func outside(off, length, size int64) error {
	return fmt.Errorf("%d bytes at %d are outside a backend of %d: %w", length, off, size, syscall.EINVAL)
}

// aligned returns the part of a range that is made of whole units. If there is
// none, it returns an empty range at the end.
func aligned(off, length, unit int64) (start, end int64) {
	start, end = (off+unit-1)/unit*unit, (off+length)/unit*unit
	if start >= end {
		return off + length, off + length
	}
	return start, end
}
