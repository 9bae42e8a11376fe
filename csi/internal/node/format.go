package node

import (
	"context"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/initiator/transfer"
)

// mount mounts the volume's filesystem, after making one if the disk has no data.
func (n *Node) mount(ctx context.Context, v *record, device string, capability *csi.VolumeCapability) error {
	if err := os.MkdirAll(v.StagingPath, 0o750); err != nil {
		return err
	}
	found, err := filesystem.Probe(device)
	if err != nil {
		return err
	}
	kind, options := volume.Filesystem(capability), capability.GetMount().GetMountFlags()
	if kind == "" {
		kind = filesystem.Ext4
		if found == filesystem.XFS {
			kind = found
		}
	}
	switch {
	case found == kind:
		err := filesystem.Mount(kind, device, v.StagingPath, options)
		if err == nil || !v.Formatting {
			return err
		}
		// An interrupted mkfs has left this filesystem, and no pod has had it, so it is made again.
	case found != "":
		return status.Errorf(codes.FailedPrecondition, "the volume holds %s, and %s was asked for; set the fstype to match, or use it as a raw block volume", found, kind)
	case !v.Formatting:
		if err := n.checkBlank(ctx, v); err != nil {
			return err
		}
	}
	if err := v.setFormatting(true); err != nil {
		return err
	}
	if err := filesystem.Make(kind, device); err != nil {
		return err
	}
	if err := v.setFormatting(false); err != nil {
		return err
	}
	return filesystem.Mount(kind, device, v.StagingPath, options)
}

func (v *record) setFormatting(formatting bool) error {
	if v.Formatting == formatting {
		return nil
	}
	v.Formatting = formatting
	return v.save()
}

// checkBlank looks at the whole disk, because data need not have a signature that blkid knows.
func (n *Node) checkBlank(ctx context.Context, v *record) error {
	options, err := n.options(v)
	if err != nil {
		return err
	}
	options.Paths = v.URLs[1:]
	blank, err := transfer.IsBlank(ctx, v.URLs[0], options)
	switch {
	case err != nil:
		return loginStatus(err)
	case !blank:
		return status.Error(codes.FailedPrecondition, "the volume has data but no filesystem, so it is not formatted; "+
			"use it as a raw block volume, or delete its claim if the data is not needed")
	}
	return nil
}
