//go:build rdma && cgo

package ibv

// #cgo LDFLAGS: -libverbs -lrdmacm -ldl
// #include "shim.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

// warnedLockLimit is the limit on locked memory at which libibverbs starts to write to stderr.
const warnedLockLimit = 32 << 10

type provider struct {
	polling Polling // The user's choice.

	mu      sync.Mutex // Also guards each device's users.
	devices map[*C.struct_ibv_device]*device
}

func newProvider(polling Polling) (verbs.Provider, error) {
	// The first two checks keep libibverbs from being started where it would print warnings.
	if found, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*"); len(found) == 0 {
		return nil, fmt.Errorf("%w on this machine: fit an RDMA card, or run `rdma link add NAME type rxe netdev IFACE`", verbs.ErrNoDevice)
	}
	if limit := arena.LockLimit(); limit <= warnedLockLimit && os.Geteuid() != 0 {
		return nil, fmt.Errorf("%w for RDMA: the limit is %d KiB; %s", verbs.ErrLockedMemory, limit>>10, lockRemedy)
	}
	var count C.int
	discovering(func() {
		if list := C.ibv_get_device_list(&count); list != nil {
			C.ibv_free_device_list(list)
		}
	})
	if count == 0 {
		return nil, fmt.Errorf("%w can be opened: run `apt install ibverbs-providers`, and check access to /dev/infiniband", verbs.ErrNoDevice)
	}
	return &provider{polling: polling, devices: make(map[*C.struct_ibv_device]*device)}, nil
}

// discovering runs a call in which the libraries may find new devices, on any thread but the main one. librdmacm
// 44 sorts devices by the low 32 bits of the distance between their addresses, and loses a working device for good
// if the list changes while two are far apart. The main thread's C heap is far from those of the others.
func discovering(call func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() != unix.Getpid() {
		call()
		return
	}
	var elsewhere sync.WaitGroup
	elsewhere.Go(call)
	elsewhere.Wait()
}

// acquire returns the device that id is bound to, for the caller to release.
func (p *provider) acquire(id *C.struct_rdma_cm_id) (*device, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.devices[id.verbs.device]
	if d == nil {
		var err error
		if d, err = openDevice(p, id.verbs.device, id.port_num); err != nil {
			return nil, err
		}
		p.devices[id.verbs.device] = d
	}
	d.users++
	return d, nil
}

// retain adds a user to a device, unless it has been closed.
func (p *provider) retain(d *device) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d.users == 0 {
		return false
	}
	d.users++
	return true
}

func (p *provider) release(d *device) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d.users--
	if d.users == 0 {
		delete(p.devices, d.context.device)
		d.close()
	}
}

// check turns the result of a call that returns an errno, or -1 with errno set, into an error.
func check(result C.int, errno error) error {
	switch result {
	case 0:
		return nil
	case -1:
		return reason(errno)
	default:
		return unix.Errno(max(result, -result))
	}
}

// reason is the error of a failed call. Some drivers fail without setting errno.
func reason(errno error) error {
	return cmp.Or(errno, error(unix.EIO))
}

// freed is check for calls that destroy something. It accepts EIO, which means that the object was destroyed with
// its device.
func freed(what string, result C.int) error {
	if result == 0 || result == C.int(unix.EIO) {
		return nil
	}
	return fmt.Errorf("free %s: %w", what, check(result, nil))
}
