//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

// The software devices are known by vendor, which works even where their drivers are linked statically.
const (
	vendorRXE    = 0xffffff
	vendorOldRXE = 0
	vendorSIW    = 0x626d74
)

// maxReadDepth is the most that the connection manager can state: it has a byte, and reserves 255.
const maxReadDepth = 254

// query finds out what a newly opened device is, and what it can do.
func (d *device) query(port C.uint8_t) (err error) {
	var extended C.struct_ibv_device_attr_ex
	var portAttr C.struct_ibv_port_attr
	if err := check(C.ibv_query_device_ex(d.context, nil, &extended), nil); err != nil {
		return err
	}
	if err := check(C.shim_query_port(d.context, port, &portAttr), nil); err != nil {
		return err
	}
	attr := &extended.orig_attr
	d.identify(attr)
	if d.description.Polling, err = d.choosePolling(); err != nil {
		return err
	}
	if extended.completion_timestamp_mask != 0 && extended.hca_core_clock != 0 {
		d.ticks = tickClock{mask: uint64(extended.completion_timestamp_mask), kHz: uint64(extended.hca_core_clock)}
	}
	d.limits = verbs.Limits{
		MaxRequests:    int(attr.max_qp_wr),
		MaxCompletions: int(attr.max_cqe),
		MaxSpans:       int(attr.max_sge),
		MaxTransfer:    int(min(uint64(portAttr.max_msg_sz), uint64(attr.max_mr_size), math.MaxInt32)),
		MaxReadsOut:    min(int(attr.max_qp_init_rd_atom), maxReadDepth),
		MaxReadsIn:     min(int(attr.max_qp_rd_atom), maxReadDepth),
		RemoteSink:     d.iWARP,
		PinsMemory:     arena.LockLimit() != arena.Unlimited,
		NUMANode:       numaNode(C.GoString(&d.context.device.ibdev_path[0])),
		// If the completion does not report that a key was invalidated, we invalidate it again, which breaks the
		// connection.
		NoRemoteInvalidation: d.description.Polling == ExtendedPolling && !hasSoundExtendedCQ(d.description.Driver),
	}
	// mlx4 has windows, and states no number of them. It takes them from its table of regions.
	windows := int(cmp.Or(attr.max_mw, attr.max_mr))
	const type2 = C.IBV_DEVICE_MEM_WINDOW_TYPE_2A | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B
	if attr.device_cap_flags&type2 != 0 && d.allocatesWindow(C.IBV_MW_TYPE_2) {
		d.limits.MaxWindows = windows
	}
	if attr.device_cap_flags&C.IBV_DEVICE_MEM_WINDOW != 0 && d.allocatesWindow(C.IBV_MW_TYPE_1) {
		d.limits.MaxType1Windows = windows
	}
	return nil
}

func (d *device) identify(attr *C.struct_ibv_device_attr) {
	d.iWARP = d.context.device.transport_type == C.IBV_TRANSPORT_IWARP
	d.rxe = !d.iWARP && (attr.vendor_id == vendorRXE || attr.vendor_id == vendorOldRXE)
	d.siw = attr.vendor_id == vendorSIW
	switch {
	case d.rxe:
		d.description.Driver = driverRXE
	case d.siw:
		d.description.Driver = driverSIW
	default:
		d.description.Driver = driverName(C.GoString(C.shim_driver_path(d.context)))
	}
	library, _ := filepath.EvalSymlinks(C.GoString(C.shim_library_path())) // Without it there is no version.
	d.description.RDMACore = rdmaCoreVersion(library)
	d.description.Firmware = C.GoString(&attr.fw_ver[0])
}

func (d *device) choosePolling() (Polling, error) {
	asked := d.provider.polling
	if asked == LegacyPolling || asked == AutoPolling && !hasSoundExtendedCQ(d.description.Driver) {
		return LegacyPolling, nil
	}
	const probeSize = 16
	cq, err := d.extendedCQ(probeSize, nil, 0, 0)
	switch {
	case cq != nil:
		return ExtendedPolling, freed("a completion queue", C.ibv_destroy_cq(cq))
	case asked == AutoPolling:
		return LegacyPolling, nil
	case errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM):
		return "", pinError("create a completion queue", probeSize*entrySize, err)
	}
	return "", fmt.Errorf("%w: it has no extended completion queue; use the way of polling %s or %s", errors.ErrUnsupported, AutoPolling, LegacyPolling)
}

// extendedCQ returns an extended completion queue that has the readers for a receive, and for more
// fields. If there is none it returns nil, and errno if the driver set it.
func (d *device) extendedCQ(size int, channel *C.struct_ibv_comp_channel, vector C.int, more C.uint64_t) (*C.struct_ibv_cq, error) {
	// The invalidated key shares its reader with immediate data.
	const fields = C.IBV_WC_EX_WITH_BYTE_LEN | C.IBV_WC_EX_WITH_IMM
	cq, err := C.ibv_create_cq_ex(d.context, &C.struct_ibv_cq_init_attr_ex{
		cqe: C.uint32_t(size), channel: channel, comp_vector: C.uint32_t(vector), wc_flags: fields | more,
	}) //nolint:gocritic // Flags code that cgo generates.
	return C.ibv_cq_ex_to_cq(cq), err
}

// allocatesWindow reports whether allocating a window really works. The kernel's flags are not enough: it claims
// windows for cxgb4 and bnxt_re, whose drivers in user space have none.
func (d *device) allocatesWindow(kind C.enum_ibv_mw_type) bool {
	pd := C.ibv_alloc_pd(d.context)
	if pd == nil {
		return false
	}
	defer C.ibv_dealloc_pd(pd)
	mw := C.ibv_alloc_mw(pd, kind)
	return mw != nil && C.ibv_dealloc_mw(mw) == 0
}

func numaNode(sysfs string) int {
	text, _ := os.ReadFile(sysfs + "/device/numa_node") // Software devices have none.
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}
