// Package backend defines the storage behind a disk: bytes at offsets.
//
// File, Memory and Null are ready to use. To serve anything else, implement
// Backend, and whichever of the optional interfaces the storage can honour;
// they decide what the disk advertises.
package backend

import "io"

// Backend is storage that is read and written at byte offsets. Its methods, and those of the optional
// interfaces, are called from many goroutines at once. The target never runs a write beside another call on the
// same bytes, and stays within Size.
//
// A buffer is lent until the call returns: it must not be kept, nor used by
// anything that outlives the call. It may be memory outside the Go heap.
//
// Errors that wrap syscall.ENOSPC, EDQUOT or EROFS reach the initiator as such;
// any other is a medium error. So is a short read or write. A panic fails the
// backend's disk, and the backend is not called again.
type Backend interface {
	io.ReaderAt
	io.WriterAt

	// Size returns the length in bytes. The target asks when it opens the disk,
	// and again at each reload.
	Size() int64

	// Sync makes durable every change that returned before Sync was called.
	// Once it has failed, the disk fails every later flush without asking again.
	Sync() error

	// Close releases the storage. No other call is running, or follows.
	Close() error
}

// TryReader is a Backend that can read without waiting for a device, which
// spares the command a trip to another goroutine.
type TryReader interface {
	// TryReadAt fills p and returns true, or returns false, for whatever reason,
	// and ReadAt is called instead. It should not block: many sessions wait on
	// it, and after a few milliseconds the disk's reads go to workers instead.
	TryReadAt(p []byte, off int64) bool
}

// TryWriter is a Backend that can write without waiting for a device.
type TryWriter interface {
	// TryWriteAt writes p and returns true, or returns false, perhaps after
	// writing a part, and WriteAt is called instead. It should not block.
	TryWriteAt(p []byte, off int64) bool
}

// DurableWriter is a Backend that can make one write durable for less than a
// Sync costs.
type DurableWriter interface {
	// WriteDurableAt is WriteAt, but returns only when p is durable. If it learns
	// that other writes were lost, the next Sync must still report that.
	WriteDurableAt(p []byte, off int64) (int, error)
}

// Discarder is a Backend that can give space back. Its disk is thin provisioned.
type Discarder interface {
	// Discard frees what it can of a range. All of the range then reads as zeros,
	// however it is aligned, unless Properties say otherwise. After
	// errors.ErrUnsupported the target writes zeros.
	Discard(off, length int64) error
}

// Zeroer is a Backend that can zero a range faster than by writing to it.
type Zeroer interface {
	// WriteZeroes zeroes a range and keeps its space. After
	// errors.ErrUnsupported the target writes zeros.
	WriteZeroes(off, length int64) error
}

// Mapper is a Backend that knows where its holes are.
type Mapper interface {
	// Allocation describes the run of bytes that starts at off; its length is at
	// least 1. Bytes that are not allocated read as zeros.
	Allocation(off int64) (allocated bool, length int64, err error)
}

// Checker is a Backend that can tell when its storage is no longer what was configured.
type Checker interface {
	// Check is called every few seconds. While it returns an error, the disk's
	// health is "failed", with that error as the reason. I/O goes on.
	Check() error
}

// Describer is a Backend whose Properties are not all the defaults.
type Describer interface {
	// Properties is called once, when the disk is opened.
	Properties() Properties
}

// Properties describe a Backend. The zero value of each field is the default.
type Properties struct {
	// ReadOnly makes the disk write protected.
	ReadOnly bool
	// FullyProvisioned says that this Discarder cannot free space after all.
	FullyProvisioned bool
	// DiscardKeepsData says that a discarded range may read as anything. The disk
	// then promises no zeros, and never discards in order to zero.
	DiscardKeepsData bool
	// Uncached says that every write waits for a device, so that writes are worth
	// running side by side however quick each is.
	Uncached bool
	// SolidState says that seeks are known to be free.
	SolidState bool
	// SectorSize is the logical block size of the device behind the backend. A disk
	// takes it when it is first served, unless its configuration gives another.
	SectorSize int
	// PhysicalBlockSize is the smallest write that needs no read first, a power
	// of two.
	PhysicalBlockSize int
	// AllocationUnit is the smallest range that Discard can free.
	AllocationUnit int
	// FailureDomain names the filesystem, device or cluster that the backend is on.
	// Backends with the same name stall together, so they share one bound on threads
	// and buffers. A backend without a name is a domain of its own.
	FailureDomain string
}
