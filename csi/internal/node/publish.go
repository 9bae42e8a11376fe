package node

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/csi/internal/volume"
)

// NodePublishVolume shows a staged volume to a pod.
func (n *Node) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	switch {
	case r.GetVolumeId() == "":
		return nil, volume.Missing("volume ID")
	case r.GetTargetPath() == "":
		return nil, volume.Missing("target path")
	}
	if err := volume.CheckCapabilities(r.GetVolumeCapability()); err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, n.withVolume(ctx, r.GetVolumeId(), func(ctx context.Context, v *record) error {
		return n.publish(ctx, v, r)
	})
}

func (n *Node) publish(ctx context.Context, v *record, r *csi.NodePublishVolumeRequest) error {
	target, mode := r.GetTargetPath(), r.GetVolumeCapability().GetAccessMode().GetMode()
	staged, err := filesystem.At(r.GetStagingTargetPath())
	if err != nil {
		return err
	}
	// If the mount options have made the staging mount read-only, every bind mount of it is so too.
	onlyReads := r.GetReadonly() || mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY || staged != nil && staged.ReadOnly
	mounted, err := filesystem.At(target)
	switch users := v.published(); {
	case err != nil:
		return err
	case !v.isStaged() || v.StagingPath != r.GetStagingTargetPath():
		return status.Errorf(codes.FailedPrecondition, "the volume is not staged at %q; stage it first", r.GetStagingTargetPath())
	case mounted != nil && slices.Contains(users, target) && mounted.ReadOnly == onlyReads:
		return nil
	case mounted != nil:
		return status.Errorf(codes.AlreadyExists, "%s has another volume, or this one with other access; unpublish that first", target)
	case len(users) > 0 && mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER:
		return status.Errorf(codes.FailedPrecondition, "the volume is for one pod at a time, and is in use at %s", users[0])
	}

	// The kubelet does not stage again for a pod that follows another closely. So this call too replaces
	// a device that is lost, is too small, or belongs to an earlier export.
	publication, err := n.parsePublication(r.GetPublishContext())
	if err != nil {
		return err
	}
	if err := n.recordExport(ctx, v, publication, v.StagingPath, v.Block); err != nil {
		return err
	}
	device, err := n.stage(ctx, v, v.StagingPath, r.GetVolumeCapability())
	if err == nil && v.Block && onlyReads {
		device, err = n.attach(ctx, v, readOnly)
	}
	if err != nil {
		return err
	}
	v.Targets = append(v.published(), target)
	if err := v.save(); err != nil {
		return err
	}
	source := v.StagingPath
	if v.Block {
		source, err = device.Device, unix.Mknod(target, unix.S_IFREG|0o600, 0)
	} else {
		err = unix.Mkdir(target, 0o750)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return &fs.PathError{Op: "create", Path: target, Err: err}
	}
	return filesystem.Bind(source, target, onlyReads)
}

// NodeUnpublishVolume takes a volume from a pod.
func (n *Node) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	switch {
	case r.GetVolumeId() == "":
		return nil, volume.Missing("volume ID")
	case r.GetTargetPath() == "":
		return nil, volume.Missing("target path")
	}
	return &csi.NodeUnpublishVolumeResponse{}, n.withVolume(ctx, r.GetVolumeId(), func(_ context.Context, v *record) error {
		if err := filesystem.Unmount(r.GetTargetPath()); err != nil {
			return err
		}
		if err := ignoreMissing(os.Remove(r.GetTargetPath())); err != nil || !v.isStaged() {
			return err
		}
		v.Targets = v.published()
		return v.save()
	})
}
