package controller

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/target/api"
)

// CreateSnapshot takes a snapshot, which is ready at once.
func (c *Controller) CreateSnapshot(ctx context.Context, r *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if r.GetName() == "" {
		return nil, volume.Missing("name")
	}
	for key := range r.GetParameters() {
		if !volume.IsKubernetesKey(key) {
			return nil, status.Errorf(codes.InvalidArgument, "the VolumeSnapshotClass has the parameter %q; this driver takes none", key)
		}
	}
	disk, err := c.disk(ctx, r.GetSourceVolumeId())
	if err != nil {
		return nil, err
	}
	// The target's names need only differ within a disk, but CSI's must differ across all.
	suffix := "@" + nameFor(r.GetName())
	all, err := c.target.Snapshots(ctx, "")
	if err != nil {
		return nil, statusOf(err)
	}
	for _, s := range all {
		if strings.HasSuffix(s.Name, suffix) && s.Disk != disk.Name {
			return nil, status.Errorf(codes.AlreadyExists, "%s is a snapshot of another volume; choose another name", s.Name)
		}
	}
	taken, err := c.target.CreateSnapshots(ctx, []string{disk.Name + suffix})
	if err != nil {
		return nil, statusOf(err)
	}
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(taken.Snapshots[0])}, nil
}

// DeleteSnapshot leaves the snapshot's clones as they are.
func (c *Controller) DeleteSnapshot(ctx context.Context, r *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	switch id := r.GetSnapshotId(); {
	case id == "":
		return nil, volume.Missing("snapshot ID")
	case isSnapshotID(id):
		return &csi.DeleteSnapshotResponse{}, statusOf(c.target.DeleteSnapshot(ctx, id))
	}
	return &csi.DeleteSnapshotResponse{}, nil
}

// ListSnapshots lists by ID. The token for the next page is the last ID of this one, so a deletion
// between two pages skips nothing.
func (c *Controller) ListSnapshots(ctx context.Context, r *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	after := r.GetStartingToken()
	if after != "" && !isSnapshotID(after) {
		return nil, status.Error(codes.Aborted, "the starting token is not one of this driver's; list from the start")
	}
	if r.GetMaxEntries() < 0 {
		return nil, status.Error(codes.InvalidArgument, "the number of entries is negative")
	}
	all, err := c.target.Snapshots(ctx, "")
	if err != nil {
		return nil, statusOf(err)
	}
	all = slices.DeleteFunc(all, func(s api.Snapshot) bool {
		return s.Name <= after || isCloning(s.Name) || s.Name != cmp.Or(r.GetSnapshotId(), s.Name) || s.Disk != cmp.Or(r.GetSourceVolumeId(), s.Disk)
	})
	slices.SortFunc(all, func(a, b api.Snapshot) int { return strings.Compare(a.Name, b.Name) })
	response := &csi.ListSnapshotsResponse{}
	if most := int(r.GetMaxEntries()); most > 0 && len(all) > most {
		all, response.NextToken = all[:most], all[most-1].Name
	}
	for _, s := range all {
		response.Entries = append(response.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(s)})
	}
	return response, nil
}

func describeSnapshot(s api.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{SnapshotId: s.Name, SourceVolumeId: s.Disk, SizeBytes: s.Size, CreationTime: timestamppb.New(s.Created), ReadyToUse: true}
}

func isSnapshotID(id string) bool {
	disk, name, _ := strings.Cut(id, "@")
	return attach.ValidName(disk) && attach.ValidName(name)
}
