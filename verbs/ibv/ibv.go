// Package ibv is the [verbs.Provider] for RDMA devices: InfiniBand, RoCE, iWARP and their software forms. Get one
// from [New]. It needs cgo, libibverbs, librdmacm and the build tag rdma.
//
// When a bond fails over, its addresses move to another device. A listener then moves with its address.
// Connections end with [verbs.ErrDisconnected], and the caller must connect again.
//
// A provider opens a device for its first endpoint or listener there and closes it after the last. In addition,
// librdmacm keeps two descriptors open on each device that the process has used. This package releases them when
// an endpoint, or a listener that has been on the device's own address, learns that the device is being removed.
// If the process has neither open, deleting a Soft-RoCE or soft iWARP link waits until the process ends.
package ibv

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goiser/goiser/verbs"
)

// ErrNotBuilt means that the program was built without the tag rdma, or without cgo.
var ErrNotBuilt = errors.New("built without RDMA support")

// Polling is a way to read completions.
type Polling string

// The ways of polling.
const (
	// AutoPolling is ExtendedPolling where the device's driver is known to report all that is needed
	// that way, and LegacyPolling elsewhere. It is the default.
	AutoPolling Polling = "auto"
	// ExtendedPolling walks an extended completion queue. A device that has none is refused.
	ExtendedPolling Polling = "extended"
	// LegacyPolling calls ibv_poll_cq, which every driver has. Timestamps are then taken in software.
	LegacyPolling Polling = "legacy"
)

// ParsePolling reads the name of a way of polling, in any letter case. The empty name is the default.
func ParsePolling(name string) (Polling, error) {
	switch p := Polling(strings.ToLower(name)); p {
	case "":
		return AutoPolling, nil
	case AutoPolling, ExtendedPolling, LegacyPolling:
		return p, nil
	}
	return "", fmt.Errorf("unknown way of polling %q; use %s, %s or %s", name, AutoPolling, ExtendedPolling, LegacyPolling)
}

// Options configure a provider. The zero value is the usual choice.
type Options struct {
	Polling Polling
	// LegacyPoll is the same as setting Polling to [LegacyPolling].
	LegacyPoll bool
}

// New returns a provider, which needs no closing. It fails with [ErrNotBuilt], or with
// [verbs.ErrNoDevice] on a machine that has no RDMA device.
func New(options Options) (verbs.Provider, error) {
	if options.LegacyPoll {
		options.Polling = LegacyPolling
	}
	polling, err := ParsePolling(string(options.Polling))
	if err != nil {
		return nil, err
	}
	return newProvider(polling)
}

// Description is what a bug report should say of a device. What cannot be found out is empty.
type Description struct {
	// Driver is the name of the device's provider in rdma-core, such as mlx5.
	Driver   string
	Firmware string
	// RDMACore is the version of rdma-core, such as 44.0.
	RDMACore string
	// Polling is the way in use, so it is never [AutoPolling].
	Polling Polling
}

// Describe describes a device of this package's. For any other it returns the zero value.
func Describe(device verbs.Device) Description {
	if d, ours := device.(interface{ describe() Description }); ours {
		return d.describe()
	}
	return Description{}
}
