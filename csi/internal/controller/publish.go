package controller

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/nodekey"
	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/target/api"
)

// ControllerPublishVolume exports the disk to the node. The target refuses that while another host
// may write to it.
func (c *Controller) ControllerPublishVolume(ctx context.Context, r *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	if r.GetNodeId() == "" {
		return nil, volume.Missing("node ID")
	}
	if err := volume.CheckCapabilities(r.GetVolumeCapability()); err != nil {
		return nil, err
	}
	parameters, err := volume.ParseParameters(r.GetVolumeContext())
	if err != nil {
		return nil, err
	}
	disk, err := c.disk(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	node, err := nodekey.ParseID(r.GetNodeId())
	if err != nil {
		return nil, status.Error(codes.NotFound, err.Error())
	}
	// The target's own refusal would advise sharing the disk, which would ruin a filesystem.
	for _, other := range disk.Exports {
		if other.Host != node.Host() && !other.ReadOnly {
			return nil, status.Errorf(codes.FailedPrecondition, "the volume is still published to %s; stop its pods there, or mark that node out of service", other.Host)
		}
	}
	host, err := c.hostOf(ctx, node)
	if err != nil {
		return nil, err
	}
	export, err := c.target.AddExport(ctx, api.NewExport{Disk: disk.Name, Host: host.Name})
	if err != nil {
		return nil, recode(statusOf(err), codes.OutOfRange, codes.ResourceExhausted)
	}
	urls, err := parameters.URLs(export)
	if err != nil {
		// Kubernetes need not unpublish after a refusal, so remove the export if this call has made it.
		if !slices.ContainsFunc(disk.Exports, func(e api.Export) bool { return e.Host == host.Name }) {
			_ = c.target.RemoveExport(context.WithoutCancel(ctx), disk.Name, host.Name)
		}
		return nil, err
	}
	publication := volume.Publication{Host: host.Name, URLs: urls, CHAPUser: host.CHAPUser, FailAfter: parameters.FailAfter}
	return &csi.ControllerPublishVolumeResponse{PublishContext: publication.Context()}, nil
}

// hostOf returns the target's host for a node, and adds it if there is none.
func (c *Controller) hostOf(ctx context.Context, node nodekey.ID) (api.Host, error) {
	host, err := c.target.Host(ctx, node.Host())
	if !isNotFound(statusOf(err)) {
		return host, statusOf(err)
	}
	settings, err := node.NewHost()
	if err != nil {
		return host, status.Errorf(codes.InvalidArgument, "the key in the node's ID cannot be used: %v", err)
	}
	host, err = c.target.AddHost(ctx, settings)
	if status.Code(statusOf(err)) == codes.AlreadyExists { // The call for another volume was quicker.
		host, err = c.target.Host(ctx, node.Host())
	}
	return host, statusOf(err)
}

// ControllerUnpublishVolume returns once no command of the node can touch the disk. A request that
// names no node is for all of them.
func (c *Controller) ControllerUnpublishVolume(ctx context.Context, r *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	disk, err := c.disk(ctx, r.GetVolumeId())
	if isNotFound(err) {
		return &csi.ControllerUnpublishVolumeResponse{}, nil
	} else if err != nil {
		return nil, err
	}
	for _, host := range hostsToFence(disk, r.GetNodeId()) {
		if err := statusOf(c.target.RemoveExport(ctx, disk.Name, host)); err != nil && !isNotFound(err) {
			return nil, err
		}
	}
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

// hostsToFence returns the hosts that must lose the disk: those of one node or, without an ID, of all nodes.
func hostsToFence(disk api.Disk, nodeID string) (hosts []string) {
	concerned := nodekey.IsNode
	if nodeID != "" {
		node, err := nodekey.ParseID(nodeID)
		if err != nil {
			return nil // Nothing can have been published to it.
		}
		// The node's own host counts even if no export is listed, since an earlier call that has timed out may
		// still be running at the target. A node that was reinstalled has its exports under its former key.
		hosts, concerned = []string{node.Host()}, node.SharesNameWith
	}
	for _, export := range disk.Exports {
		if concerned(export.Host) && !slices.Contains(hosts, export.Host) {
			hosts = append(hosts, export.Host)
		}
	}
	return hosts
}
