// Package volume reads what Kubernetes says of a volume: how it is to be used, its StorageClass's
// parameters, and what the controller tells a node. Its errors are gRPC statuses.
package volume

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
)

// Missing is the error for a request that lacks a field.
func Missing(field string) error {
	return status.Errorf(codes.InvalidArgument, "the request has no %s", field)
}

// CheckCapabilities refuses every use that the driver cannot give a volume.
func CheckCapabilities(capabilities ...*csi.VolumeCapability) error {
	if len(capabilities) == 0 {
		return Missing("volume capability")
	}
	for _, c := range capabilities {
		if c.GetAccessType() == nil || c.GetAccessMode() == nil {
			return Missing("volume capability with an access type and mode")
		}
		switch mode := c.GetAccessMode().GetMode(); mode {
		case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
			csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
		default:
			return status.Errorf(codes.InvalidArgument, "a volume is used by one node at a time, not as %v; ask for ReadWriteOnce or ReadWriteOncePod", mode)
		}
		if kind := Filesystem(c); kind != "" && kind != filesystem.Ext4 && kind != filesystem.XFS {
			return status.Errorf(codes.InvalidArgument, "the filesystem %q is not supported; set csi.storage.k8s.io/fstype to ext4 or xfs", kind)
		}
	}
	return nil
}

// Filesystem returns the filesystem that a capability asks for, if any.
func Filesystem(c *csi.VolumeCapability) filesystem.Kind {
	return filesystem.Kind(c.GetMount().GetFsType())
}
