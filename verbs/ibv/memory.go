//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/goiser/goiser/verbs"
)

type domain struct {
	device *device

	mu sync.RWMutex // Keeps Close from freeing pd under a call that uses it.
	pd *C.struct_ibv_pd
}

func (d *domain) Register(memory []byte, access verbs.Access) (verbs.Region, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	switch {
	case d.pd == nil:
		return nil, fmt.Errorf("register memory: %w", net.ErrClosed)
	case len(memory) == 0:
		return nil, errors.New("register memory: it is empty")
	}
	mr, err := C.shim_reg_mr(d.pd, C.uintptr_t(verbs.Address(memory)), C.size_t(len(memory)), accessFlags(access))
	if mr == nil {
		return nil, pinError("register memory with "+d.device.name, len(memory), reason(err))
	}
	return &region{domain: d, mr: mr, local: verbs.Key(mr.lkey), remote: verbs.Key(mr.rkey)}, nil
}

func (d *domain) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.pd == nil {
		return nil
	}
	if err := freed("a protection domain", C.ibv_dealloc_pd(d.pd)); err != nil {
		return fmt.Errorf("%w; close its queue pairs and regions first", err)
	}
	d.pd = nil
	d.device.provider.release(d.device)
	return nil
}

type region struct {
	domain        *domain
	mr            *C.struct_ibv_mr
	local, remote verbs.Key
}

func (r *region) LocalKey() verbs.Key  { return r.local }
func (r *region) RemoteKey() verbs.Key { return r.remote }

func (r *region) Close() error {
	if r.mr == nil {
		return nil
	}
	if err := freed("a memory region", C.ibv_dereg_mr(r.mr)); err != nil {
		return fmt.Errorf("%w; invalidate its windows first", err)
	}
	r.mr = nil
	return nil
}

type window struct {
	owner   *queuePair
	mw      *C.struct_ibv_mw
	initial verbs.Key
	key     verbs.Key // That of the latest Bind.
	round   uint64    // The queue pair's round in which that Bind was posted.
}

func (w *window) InitialKey() verbs.Key { return w.initial }

func accessFlags(access verbs.Access) C.uint {
	var flags C.uint
	if access&verbs.LocalWrite != 0 {
		flags |= C.IBV_ACCESS_LOCAL_WRITE
	}
	if access&verbs.RemoteRead != 0 {
		flags |= C.IBV_ACCESS_REMOTE_READ
	}
	if access&verbs.RemoteWrite != 0 {
		flags |= C.IBV_ACCESS_REMOTE_WRITE
	}
	if access&verbs.BindWindows != 0 {
		flags |= C.IBV_ACCESS_MW_BIND
	}
	return flags
}
