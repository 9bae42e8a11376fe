//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"net/netip"
	"sync"
)

// removalWatch keeps an idle identifier on each device that a listener has been on, until the listener is closed.
// Only an identifier gets the event that its device is being removed, and the removal of a software device waits
// until we have handled it; see detachContext. The listening identifier cannot stay on the old device for that, because it
// holds the port.
type removalWatch struct {
	watched  sync.Map // Of device names.
	watching sync.WaitGroup
}

// add watches the device that a local address is on, until ctx is done.
func (w *removalWatch) add(ctx context.Context, addr netip.Addr) {
	id, err := bindCMID(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return // At worst a removal waits for the process to end.
	}
	name := C.GoString(&id.native.verbs.device.name[0])
	if _, known := w.watched.LoadOrStore(name, nil); known {
		id.close()
		return
	}
	w.watching.Go(func() {
		defer w.watched.Delete(name)
		defer id.close()
		defer context.AfterFunc(ctx, id.events.close)()
		for {
			if event, err := id.next(); err != nil || event.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL {
				return
			}
		}
	})
}

// wait returns once the contexts of all calls of add are done, and the identifiers are closed.
func (w *removalWatch) wait() { w.watching.Wait() }
