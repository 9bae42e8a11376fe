package verbs

import "unsafe"

// Domain is a protection domain: its keys work on its own queue pairs only. It is safe for
// concurrent use, and must be closed while an endpoint on its device is still open.
type Domain interface {
	// Register makes memory reachable by the device. The memory must be mapped, not Go heap, and
	// stay mapped until the region is closed.
	Register(memory []byte, access Access) (Region, error)
	// Close fails while the domain has regions or queue pairs.
	Close() error
}

// Region is registered memory.
type Region interface {
	LocalKey() Key
	RemoteKey() Key
	// Close invalidates both keys. It fails while a window is bound to the region.
	Close() error
}

// Window is a memory window, which a [Bind] opens onto part of a region. It is freed with the queue
// pair that made it.
//
// A type 2 window serves only that queue pair, and is closed by an [Invalidate] or by the peer's
// [Send]. A type 1 window serves every queue pair of the domain, and is closed only by an empty Bind.
type Window interface {
	// InitialKey returns the key that the first Bind derives its own from.
	InitialKey() Key
}

// Key names a region or a window. Zero is never a valid key.
type Key uint32

// Next returns the key for a window's next Bind. Only the low 8 bits belong to the caller.
func (k Key) Next() Key { return k&^0xff | (k+1)&0xff }

// Access is a set of rights. Local reading is always allowed.
type Access uint8

// The rights of a region or a window.
const (
	LocalWrite  Access = 1 << iota
	RemoteRead         // The peer may RDMA Read.
	RemoteWrite        // The peer may RDMA Write. The region needs LocalWrite too.
	BindWindows        // Windows may be bound to the region.
)

// Span is local memory, with the local key of the region that holds it.
type Span struct {
	Bytes []byte
	Key   Key
}

// Remote is a place in the peer's memory.
type Remote struct {
	Address uint64
	Key     Key
}

// Address returns the address by which a device and its peer know the first byte of memory.
func Address(memory []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
}
