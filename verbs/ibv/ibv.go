// Package ibv is the [verbs.Provider] for RDMA devices: InfiniBand, RoCE, iWARP and their software
// forms. It needs cgo, libibverbs, librdmacm and the build tag rdma.
//
// A provider opens a device for its first endpoint there and closes it after the last. Apart from
// that, librdmacm keeps two descriptors on each device that the process has used. They are let go
// when an endpoint, or a listener on the device's own address, learns that it is being removed.
// With neither open, deleting a Soft-RoCE or soft iWARP link waits for the process to end.
package ibv

import (
	"errors"

	"github.com/goiser/goiser/verbs"
)

// ErrNotBuilt means that the program was built without the tag rdma, or without cgo.
var ErrNotBuilt = errors.New("built without RDMA support")

// Options configure a provider. The zero value is the usual choice.
type Options struct {
	// LegacyPoll uses ibv_poll_cq even where the extended completion queue exists.
	LegacyPoll bool
}

// New returns a provider, which needs no closing. It fails with [ErrNotBuilt], or with
// [verbs.ErrNoDevice] on a machine that has no RDMA device.
func New(options Options) (verbs.Provider, error) {
	return newProvider(options)
}
