package controller

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/target/api"
)

const (
	defaultSize = 1 << 30
	// sizeUnit is a whole number of blocks of any size.
	sizeUnit = 4096

	// cloningPrefix starts the name of the temporary snapshot through which a volume is cloned.
	cloningPrefix = ownPrefix + "cloning-"
)

// CreateVolume makes an empty disk, or a clone of a snapshot or of a volume.
func (c *Controller) CreateVolume(ctx context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	wanted, err := describeDisk(r)
	if err != nil {
		return nil, err
	}
	disk, err := c.disk(ctx, wanted.Name)
	if isNotFound(err) {
		disk, err = c.create(ctx, wanted, r)
	}
	// Delete the temporary snapshot even after a failure, because Kubernetes may never call DeleteVolume then.
	if isCloning(wanted.From) {
		err = cmp.Or(err, statusOf(c.target.DeleteSnapshot(context.WithoutCancel(ctx), wanted.From)))
	}
	if err != nil {
		return nil, err
	}
	if !matches(disk, wanted, r.GetCapacityRange()) {
		return nil, status.Errorf(codes.AlreadyExists, "the disk %s exists, with another size, source, pool or block size; choose another name", disk.Name)
	}
	parameters := maps.Clone(r.GetParameters())
	maps.DeleteFunc(parameters, func(key, _ string) bool { return volume.IsKubernetesKey(key) })
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{
		VolumeId: disk.Name, CapacityBytes: disk.Size, VolumeContext: parameters, ContentSource: r.GetVolumeContentSource(),
	}}, nil
}

// describeDisk returns the disk that a request asks for, without its size, which may depend on its source.
func describeDisk(r *csi.CreateVolumeRequest) (api.NewDisk, error) {
	if r.GetName() == "" {
		return api.NewDisk{}, volume.Missing("name")
	}
	parameters, err := volume.ParseParameters(r.GetParameters())
	if err != nil {
		return api.NewDisk{}, err
	}
	if err := volume.CheckCapabilities(r.GetVolumeCapabilities()...); err != nil {
		return api.NewDisk{}, err
	}
	if len(r.GetMutableParameters()) > 0 {
		return api.NewDisk{}, status.Error(codes.InvalidArgument, "a VolumeAttributesClass is not supported; put its parameters in the StorageClass")
	}
	disk := api.NewDisk{Name: nameFor(r.GetName()), Pool: parameters.Pool, BlockSize: parameters.BlockSize, Limit: parameters.Limit}
	switch source := r.GetVolumeContentSource(); {
	case source.GetSnapshot().GetSnapshotId() != "":
		disk.From = source.GetSnapshot().GetSnapshotId()
	case source.GetVolume().GetVolumeId() != "":
		disk.From = source.GetVolume().GetVolumeId() + "@" + cloningPrefix + volume.Hash(disk.Name)
	case source != nil:
		return disk, volume.Missing("ID in its content source")
	}
	if disk.From != "" && !isSnapshotID(disk.From) {
		return disk, status.Errorf(codes.NotFound, "there is no such source as %v", r.GetVolumeContentSource())
	}
	return disk, nil
}

func (c *Controller) create(ctx context.Context, wanted api.NewDisk, r *csi.CreateVolumeRequest) (disk api.Disk, err error) {
	least, err := c.leastSize(ctx, wanted.From, r)
	if err != nil {
		return disk, err
	}
	if wanted.Size, err = sizeWithin(r.GetCapacityRange(), least); err != nil {
		return disk, err
	}
	disk, err = c.target.CreateDisk(ctx, wanted)
	// The source has been found, so what is missing is the StorageClass's pool.
	return disk, recode(statusOf(err), codes.NotFound, codes.InvalidArgument)
}

// leastSize returns the size that a new disk needs for its source or its filesystem. It takes the
// snapshot through which a volume is cloned.
func (c *Controller) leastSize(ctx context.Context, from string, r *csi.CreateVolumeRequest) (least int64, err error) {
	if isCloning(from) {
		if _, err := c.target.CreateSnapshots(ctx, []string{from}); err != nil {
			// This is how CSI says that a source cannot be cloned.
			return 0, recode(statusOf(err), codes.FailedPrecondition, codes.InvalidArgument)
		}
	}
	if from != "" {
		snapshot, err := c.target.Snapshot(ctx, from)
		return snapshot.Size, statusOf(err)
	}
	if r.GetCapacityRange().GetRequiredBytes() == 0 {
		least = min(defaultSize, cmp.Or(r.GetCapacityRange().GetLimitBytes(), defaultSize)/sizeUnit*sizeUnit)
	}
	for _, capability := range r.GetVolumeCapabilities() {
		if capability.GetMount() != nil {
			least = max(least, volume.Filesystem(capability).LeastSize())
		}
	}
	return least, nil
}

// sizeWithin returns the smallest whole number of blocks that is in a range, and no less than least.
func sizeWithin(r *csi.CapacityRange, least int64) (int64, error) {
	required, limit := r.GetRequiredBytes(), r.GetLimitBytes()
	if required < 0 || limit < 0 {
		return 0, status.Error(codes.InvalidArgument, "a size is negative")
	}
	size := (min(required, math.MaxInt64-sizeUnit) + sizeUnit - 1) / sizeUnit * sizeUnit
	size = max(size, least, sizeUnit)
	if limit > 0 && size > limit {
		return 0, status.Errorf(codes.OutOfRange, "the volume needs %d bytes, and the limit is %d; raise or drop the limit", size, limit)
	}
	return size, nil
}

func matches(disk api.Disk, wanted api.NewDisk, r *csi.CapacityRange) bool {
	return disk.Owner == api.OwnerAPI && disk.From == wanted.From &&
		disk.Pool == cmp.Or(wanted.Pool, disk.Pool) && disk.BlockSize == cmp.Or(wanted.BlockSize, disk.BlockSize) &&
		disk.Size >= r.GetRequiredBytes() && disk.Size <= cmp.Or(r.GetLimitBytes(), disk.Size)
}

func isCloning(snapshot string) bool { return strings.Contains(snapshot, "@"+cloningPrefix) }

// DeleteVolume is refused while the volume is published or has snapshots.
func (c *Controller) DeleteVolume(ctx context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	disk, err := c.disk(ctx, r.GetVolumeId())
	if isNotFound(err) {
		return &csi.DeleteVolumeResponse{}, nil
	} else if err != nil {
		return nil, err
	}
	snapshots, err := c.target.Snapshots(ctx, disk.Name)
	if err != nil {
		return nil, statusOf(err)
	}
	// A controller that died while cloning may have left a snapshot, of this disk or of its source.
	names := []string{disk.From}
	for _, s := range snapshots {
		names = append(names, s.Name)
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return !isCloning(name) }) {
		if err := c.target.DeleteSnapshot(ctx, name); err != nil {
			return nil, statusOf(err)
		}
	}
	return &csi.DeleteVolumeResponse{}, statusOf(c.target.DeleteDisk(ctx, disk.Name))
}

// ControllerExpandVolume grows the disk. The node then grows the device and the filesystem.
func (c *Controller) ControllerExpandVolume(ctx context.Context, r *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if r.GetCapacityRange() == nil {
		return nil, volume.Missing("capacity range")
	}
	disk, err := c.disk(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	size, err := sizeWithin(r.GetCapacityRange(), disk.Size)
	if err != nil {
		return nil, err
	}
	// This is asked even if the size is right, in case an earlier call ended before the hosts were told.
	if disk, err = c.target.ResizeDisk(ctx, disk.Name, size); err != nil {
		return nil, statusOf(err)
	}
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: disk.Size, NodeExpansionRequired: true}, nil
}

// ValidateVolumeCapabilities implements [csi.ControllerServer].
func (c *Controller) ValidateVolumeCapabilities(ctx context.Context, r *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if len(r.GetVolumeCapabilities()) == 0 {
		return nil, volume.Missing("volume capability")
	}
	if _, err := c.disk(ctx, r.GetVolumeId()); err != nil {
		return nil, err
	}
	if err := volume.CheckCapabilities(r.GetVolumeCapabilities()...); err != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: status.Convert(err).Message()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{
		Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.GetVolumeCapabilities()},
	}, nil
}
