package node

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/initiator/attach"
)

// NodeStageVolume attaches a volume, and mounts its filesystem. It makes one only on a blank disk.
func (n *Node) NodeStageVolume(ctx context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	switch {
	case r.GetVolumeId() == "":
		return nil, volume.Missing("volume ID")
	case r.GetStagingTargetPath() == "":
		return nil, volume.Missing("staging path")
	}
	if err := volume.CheckCapabilities(r.GetVolumeCapability()); err != nil {
		return nil, err
	}
	publication, err := n.parsePublication(r.GetPublishContext())
	if err != nil {
		return nil, err
	}
	return &csi.NodeStageVolumeResponse{}, n.withVolume(ctx, r.GetVolumeId(), func(ctx context.Context, v *record) error {
		path, capability := r.GetStagingTargetPath(), r.GetVolumeCapability()
		if err := n.recordExport(ctx, v, publication, path, capability.GetBlock() != nil); err != nil {
			return err
		}
		_, err := n.stage(ctx, v, path, capability)
		if err != nil {
			return n.stagingFailed(ctx, v, err)
		}
		return nil
	})
}

// recordExport starts a volume's record, unless it has one for the same export. A volume that has been unpublished
// from this node and published to it again is first released: its old LUN leads nowhere, or by now to another
// volume. Another node may have had it meanwhile, so nothing that the old record says of its contents is kept.
func (n *Node) recordExport(ctx context.Context, v *record, publication volume.Publication, stagingPath string, block bool) error {
	if v.isStaged() {
		if v.SameExport(publication) {
			return nil
		}
		if err := n.release(ctx, v); err != nil {
			return err
		}
	}
	*v = record{key: v.key, path: v.path, Publication: publication, StagingPath: stagingPath, Block: block}
	return v.save()
}

// parsePublication reads a publish context, and refuses one that is for another host.
func (n *Node) parsePublication(publishContext map[string]string) (volume.Publication, error) {
	publication, err := volume.ParsePublication(publishContext)
	if err == nil && publication.Host != n.key.Host() {
		err = status.Errorf(codes.FailedPrecondition, "the volume was published to %s, but this node's key makes it %s; "+
			"remove the volume's pods from the node until its VolumeAttachment has gone", publication.Host, n.key.Host())
	}
	return publication, err
}

// stagingFailed cleans up after a staging that has failed, and returns the error for the kubelet. The kubelet
// takes most codes to mean that nothing was staged, and then never calls NodeUnstageVolume.
//
// The volume stays if it is mounted or is a raw device, since an earlier call may have staged it. It also
// stays while it is half formatted, since only its record allows another attempt.
func (n *Node) stagingFailed(ctx context.Context, v *record, cause error) error {
	mounted, err := filesystem.At(v.StagingPath)
	device, _ := n.device(ctx, v, readWrite)
	if err == nil && mounted == nil && !v.Formatting && (!v.Block || device.Device == "") {
		_ = n.unstage(ctx, v) // The cause of the first failure is the one to report.
	}
	if v.isStaged() && status.Code(cause) == codes.Unknown {
		return status.Error(codes.Unavailable, cause.Error()) // After this code the kubelet does unstage.
	}
	return cause
}

// stage makes a recorded volume ready for a pod, from whatever state it is in, and returns its device.
func (n *Node) stage(ctx context.Context, v *record, path string, capability *csi.VolumeCapability) (device attach.Status, err error) {
	if v.StagingPath != path || v.Block != (capability.GetBlock() != nil) {
		return device, status.Errorf(codes.AlreadyExists, "the volume is staged at %s, or in another mode; unstage it first", v.StagingPath)
	}
	if device, err = n.device(ctx, v, readWrite); err != nil {
		return device, err
	}
	// Replace a device that is lost, or could not grow with its disk. That is possible only while no pod has it.
	switch users := v.published(); {
	case len(users) == 0 && (isLost(device) || device.Size < device.DiskSize):
		err = n.release(ctx, v)
	case isLost(device):
		err = status.Errorf(codes.FailedPrecondition, "the volume's device has lost its server; delete the pods that still have it, at %s", users[0])
	}
	if err != nil {
		return device, err
	}
	device, err = n.attach(ctx, v, readWrite)
	if err != nil || v.Block {
		return device, err
	}
	wanted := volume.Filesystem(capability)
	mounted, err := filesystem.At(path)
	switch {
	case err != nil:
		return device, err
	case mounted == nil:
		if err := n.mount(ctx, v, device.Device, capability); err != nil {
			return device, err
		}
	case wanted != "" && wanted != mounted.Kind:
		return device, status.Errorf(codes.AlreadyExists, "the volume is staged with %s, not %s", mounted.Kind, wanted)
	}
	// From here on a pod may store data, so no later call may take the filesystem for unfinished.
	if err := v.setFormatting(false); err != nil {
		return device, err
	}
	// A clone may be larger than its source, and a disk may have grown while nobody had it.
	return device, growFilesystem(v, device)
}

// NodeUnstageVolume unmounts a volume and detaches it.
func (n *Node) NodeUnstageVolume(ctx context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	switch {
	case r.GetVolumeId() == "":
		return nil, volume.Missing("volume ID")
	case r.GetStagingTargetPath() == "":
		return nil, volume.Missing("staging path")
	}
	return &csi.NodeUnstageVolumeResponse{}, n.withVolume(ctx, r.GetVolumeId(), func(ctx context.Context, v *record) error {
		if v.StagingPath != r.GetStagingTargetPath() {
			return nil
		}
		return n.unstage(ctx, v)
	})
}

func (n *Node) unstage(ctx context.Context, v *record) error {
	if !v.isStaged() {
		return nil
	}
	if err := n.release(ctx, v); err != nil {
		return err
	}
	return v.remove()
}

// release unmounts and detaches a volume, and keeps its record. It refuses while a pod has the volume.
func (n *Node) release(ctx context.Context, v *record) error {
	if users := v.published(); len(users) > 0 {
		return status.Errorf(codes.FailedPrecondition, "the volume is still in use at %s; delete that pod first", users[0])
	}
	if err := filesystem.Unmount(v.StagingPath); err != nil {
		return err
	}
	return n.detach(ctx, v)
}
