package node

import (
	"context"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/bytesize"
)

const (
	// growthTimeout covers an idle session, which hears of a new size only at its next ping.
	growthTimeout  = 20 * time.Second
	growthInterval = 100 * time.Millisecond
)

// NodeExpandVolume waits for the device to follow its disk, and grows the filesystem.
func (n *Node) NodeExpandVolume(ctx context.Context, r *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	if err := checkVolumePath(r); err != nil {
		return nil, err
	}
	response := &csi.NodeExpandVolumeResponse{}
	return response, n.withVolume(ctx, r.GetVolumeId(), func(ctx context.Context, v *record) error {
		if err := v.checkAt(r.GetVolumePath()); err != nil {
			return err
		}
		device, err := n.awaitSize(ctx, v, r.GetCapacityRange().GetRequiredBytes())
		if err != nil {
			return err
		}
		response.CapacityBytes = device.Size
		return growFilesystem(v, device)
	})
}

func (n *Node) awaitSize(ctx context.Context, v *record, size int64) (device attach.Status, err error) {
	for start := time.Now(); time.Since(start) < growthTimeout; time.Sleep(growthInterval) {
		device, err = n.device(ctx, v, readWrite)
		if err != nil || device.State == attach.Serving && device.Size >= size {
			return device, err
		}
	}
	if device.Frontend == blockdev.Ublk && device.DiskSize >= size {
		return device, status.Errorf(codes.FailedPrecondition, "the disk has grown to %s, but this kernel cannot grow a ublk device in use, which takes Linux 6.16; "+
			"restart the volume's pods, and it grows at the next mount", bytesize.Exact(device.DiskSize))
	}
	return device, status.Errorf(codes.Unavailable, "the node has not seen the disk grow to %s; check that it reaches the target", bytesize.Exact(size))
}

// growFilesystem does nothing for a raw block volume, or for a filesystem that is mounted read-only.
func growFilesystem(v *record, device attach.Status) error {
	mounted, err := filesystem.At(v.StagingPath)
	if mounted == nil || mounted.ReadOnly || v.Grown == device.Size {
		return err
	}
	if err := filesystem.Grow(mounted.Kind, device.Device, v.StagingPath); err != nil {
		return err
	}
	v.Grown = device.Size
	return v.save()
}
