package node

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/csi/internal/volume"
)

// NodeGetVolumeStats returns a filesystem's bytes and inodes, or the size of a raw block volume. It
// takes no lock, so it answers while another call waits for the disk.
func (n *Node) NodeGetVolumeStats(ctx context.Context, r *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := checkVolumePath(r); err != nil {
		return nil, err
	}
	v, err := n.load(keyOf(r.GetVolumeId()))
	if err == nil {
		err = v.checkAt(r.GetVolumePath())
	}
	if err != nil {
		return nil, asStatus(err)
	}
	if v.Block {
		device, err := n.device(ctx, v, readWrite)
		return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: device.Size}}}, asStatus(err)
	}
	var s unix.Statfs_t
	if err := unix.Statfs(r.GetVolumePath(), &s); err != nil {
		return nil, status.Errorf(codes.Internal, "examine %s: %v", r.GetVolumePath(), err)
	}
	bytes := func(blocks uint64) int64 { return int64(blocks) * s.Frsize }
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: bytes(s.Blocks), Used: bytes(s.Blocks - s.Bfree), Available: bytes(s.Bavail)},
		{Unit: csi.VolumeUsage_INODES, Total: int64(s.Files), Used: int64(s.Files - s.Ffree), Available: int64(s.Ffree)},
	}}, nil
}

type volumePathRequest interface {
	GetVolumeId() string
	GetVolumePath() string
}

func checkVolumePath(r volumePathRequest) error {
	switch {
	case r.GetVolumeId() == "":
		return volume.Missing("volume ID")
	case r.GetVolumePath() == "":
		return volume.Missing("volume path")
	}
	return nil
}

// checkAt checks that the volume is staged, and that a path can be one of its own. The kubelet resolves
// the links in some paths, so they cannot be compared with those of the record.
func (v *record) checkAt(path string) error {
	mounted, err := filesystem.At(path)
	if err == nil && (!v.isStaged() || mounted == nil && path != v.StagingPath) {
		return status.Errorf(codes.NotFound, "the volume is not at %s on this node", path)
	}
	return err
}
