package arena

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AnyNode leaves the placement of memory to the kernel.
const AnyNode = -1

// Map returns size bytes of zeroed memory outside the Go heap, on the given NUMA node if it has
// room. A page costs nothing until it is touched.
func Map(size, node int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of buffers: %w", size, err)
	}
	// A child process must not share pages that a device writes to.
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	if node != AnyNode {
		prefer(memory, node)
	}
	return memory, nil
}

// prefer asks the kernel to place memory on a NUMA node. It ignores errors, because containers often forbid mbind,
// and the memory works on any node.
func prefer(memory []byte, node int) {
	const wordBits = 64
	mask := make([]uint64, node/wordBits+1)
	mask[node/wordBits] = 1 << (node % wordBits)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)),
		unix.MPOL_PREFERRED, uintptr(unsafe.Pointer(&mask[0])), uintptr(len(mask)*wordBits+1), 0)
}

// UseHugePages asks for transparent huge pages under memory from Map. The kernel may decline.
func UseHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }

// Unmap frees memory from Map.
func Unmap(memory []byte) error {
	if err := unix.Munmap(memory); err != nil {
		return fmt.Errorf("unmap buffers: %w", err)
	}
	return nil
}

// Offset returns where part begins in whole, and whether it lies wholly within it.
func Offset(whole, part []byte) (int, bool) {
	offset := uintptr(unsafe.Pointer(unsafe.SliceData(part))) - uintptr(unsafe.Pointer(unsafe.SliceData(whole)))
	return int(offset), len(part) <= len(whole) && offset <= uintptr(len(whole)-len(part))
}
