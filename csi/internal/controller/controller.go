// Package controller is the CSI Controller service. Each call is a few calls to the target's
// management API, and it keeps nothing between them. A volume's ID is the name of its disk, and a
// snapshot's is DISK@NAME.
package controller

import (
	"context"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/target/api"
)

// ownPrefix starts the names that the controller makes up.
const ownPrefix = "csi-"

// Controller implements [csi.ControllerServer].
type Controller struct {
	csi.UnimplementedControllerServer
	target *api.Client
}

// New returns a controller for one target.
func New(target *api.Client) *Controller { return &Controller{target: target} }

// ControllerGetCapabilities implements [csi.ControllerServer].
func (*Controller) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME, csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT, csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME, csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY, csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

// GetCapacity returns the free space of the pool that the parameters lead to.
func (c *Controller) GetCapacity(ctx context.Context, r *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	parameters, err := volume.ParseParameters(r.GetParameters())
	if err != nil {
		return nil, err
	}
	pools, err := c.target.Pools(ctx)
	if err != nil {
		return nil, statusOf(err)
	}
	i := slices.IndexFunc(pools, func(p api.Pool) bool {
		return p.Name == parameters.Pool || parameters.Pool == "" && (len(pools) == 1 || p.Name == "default")
	})
	usable := len(r.GetVolumeCapabilities()) == 0 || volume.CheckCapabilities(r.GetVolumeCapabilities()...) == nil
	if i < 0 || !usable {
		return &csi.GetCapacityResponse{}, nil
	}
	return &csi.GetCapacityResponse{AvailableCapacity: pools[i].Free}, nil
}

// nameFor returns the target's name for a volume or a snapshot that Kubernetes asks for. The
// target's names follow the same rule as those of attachments.
func nameFor(requested string) string {
	if attach.ValidName(requested) && !strings.HasPrefix(requested, ownPrefix) {
		return requested
	}
	return ownPrefix + volume.Hash(requested)
}

// disk returns the disk of a volume.
func (c *Controller) disk(ctx context.Context, id string) (api.Disk, error) {
	if id == "" {
		return api.Disk{}, volume.Missing("volume ID")
	}
	if !attach.ValidName(id) {
		return api.Disk{}, status.Errorf(codes.NotFound, "there is no volume %q; a volume's handle is the name of a disk", id)
	}
	disk, err := c.target.Disk(ctx, id)
	return disk, statusOf(err)
}
