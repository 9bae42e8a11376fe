//go:build ceph

package pool

/*
#cgo LDFLAGS: -lrbd
#include <stdlib.h>
#include <rbd/librbd.h>

static int trash_source(rados_ioctx_t pool, const char *id) {
	rbd_trash_image_info_t info;
	int result = rbd_trash_get(pool, id, &info);
	if (result < 0)
		return result;
	result = info.source;
	rbd_trash_get_cleanup(&info);
	return result;
}
*/
import "C"

import (
	"context"
	"strings"
	"time"
	"unsafe"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/internal/cephconn"
	"github.com/goiser/goiser/internal/config"
)

// Ceph keeps a deleted disk in its trash while it has clones, and removes it with the last of them.
// It tries only once, so a crash at that moment, or a client that has the disk open, leaves it there
// for good. A pool therefore looks for such disks.
const (
	// firstSweepDelay is longer than the cluster takes to forget a client that has crashed.
	firstSweepDelay = time.Minute
	sweepInterval   = 15 * time.Minute
)

// keepSweeping sweeps at once, and then at intervals until ctx ends.
func (p *cephPool) keepSweeping(ctx context.Context) {
	for delay := firstSweepDelay; ctx.Err() == nil; delay = sweepInterval {
		// What fails now is tried again the next time.
		_ = p.link.use(func(_ *cephconn.Conn, pool *rados.IOContext) error { return sweep(ctx, pool) })
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
	}
}

func sweep(ctx context.Context, pool *rados.IOContext) error {
	entries, err := librbd.GetTrashList(pool)
	for _, entry := range entries {
		if ctx.Err() == nil && strings.HasSuffix(entry.Name, config.PoolSuffix) && isKeptForClones(pool, entry.Id) && lacksClones(pool, entry.Id) {
			_ = librbd.TrashRemove(pool, entry.Id, false) // One failure must not keep the others from being removed.
		}
	}
	return err
}

// isKeptForClones reports whether Ceph put an image in the trash because it has clones. It is false for one that
// an administrator has put there, and may want back. go-ceph does not expose that difference.
func isKeptForClones(pool *rados.IOContext, id string) bool {
	cID := C.CString(id)
	defer C.free(unsafe.Pointer(cID))
	return C.trash_source(C.rados_ioctx_t(pool.Pointer()), cID) == C.RBD_TRASH_IMAGE_SOURCE_USER_PARENT
}

// lacksClones reports whether an image has no clones. It only saves a failed attempt, because Ceph itself refuses
// to remove an image that has any.
func lacksClones(pool *rados.IOContext, id string) bool {
	handle, err := librbd.OpenImageByIdReadOnly(pool, id, librbd.NoSnapshot)
	if err != nil {
		return true // Its removal may have been interrupted.
	}
	defer handle.Close()
	_, clones, err := handle.ListChildren()
	return err == nil && len(clones) == 0
}
