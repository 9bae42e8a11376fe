// Package node is the CSI Node service. It attaches volumes with package attach, and mounts them.
//
// Each device is served by a process of its own, so a fault in one volume's server costs no other.
// The node records each staged volume, so that it can resume the device after that process has died.
package node

import (
	"context"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/csi/internal/nodekey"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/keylock"
)

// Config describes a node.
type Config struct {
	// Name is the node's name in Kubernetes.
	Name string
	// StateDir must outlive the pod. It has the node's key and its records.
	StateDir string
	// Frontend defaults to ublk where that works.
	Frontend blockdev.Frontend
	// ServerArgs are the arguments with which this program calls [attach.ServeStarted].
	ServerArgs []string
	Logger     *zap.Logger
}

// Node implements [csi.NodeServer].
type Node struct {
	csi.UnimplementedNodeServer
	config      Config
	key         nodekey.Key
	attachments attach.Store
	// A call holds its volume's lock in calls throughout. The one in devices is held only to attach or
	// detach, so that a device can be resumed while a call waits for its I/O.
	calls, devices keylock.Set[string]
}

// New returns a node. Run [Node.KeepDevices] beside its calls.
func New(config Config) (*Node, error) {
	if err := config.Frontend.Check(); err != nil {
		return nil, err
	}
	if why := blockdev.Ublk.Check(); why != nil && config.Frontend == "" {
		config.Logger.Warn("volumes will use loop, so their I/O fails if this pod restarts", zap.Error(why))
	}
	var err error
	if config.StateDir, err = filepath.Abs(config.StateDir); err != nil {
		return nil, err
	}
	key, err := nodekey.Load(config.StateDir, config.Name)
	if err != nil {
		return nil, err
	}
	return &Node{config: config, key: key, attachments: attach.NewStore(config.StateDir)}, nil
}

// NodeGetInfo implements [csi.NodeServer].
func (n *Node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.key.String()}, nil
}

// NodeGetCapabilities implements [csi.NodeServer].
func (*Node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME, csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

// withVolume runs work on a volume's record, once the volume's earlier calls have ended. The work goes
// on if the caller gives up, so that it is done when the caller asks again.
func (n *Node) withVolume(ctx context.Context, id string, work func(context.Context, *record) error) error {
	key := keyOf(id)
	unlock, err := n.calls.Lock(ctx, key)
	if err != nil {
		return status.Errorf(codes.Aborted, "an earlier call for the volume %s is still waiting for its disk", id)
	}
	defer unlock()
	v, err := n.load(key)
	if err == nil {
		err = work(context.WithoutCancel(ctx), v)
	}
	return asStatus(err)
}

// asStatus makes an internal error of one that has no code yet. It accepts nil.
func asStatus(err error) error {
	if _, hasCode := status.FromError(err); hasCode {
		return err
	}
	return status.Error(codes.Internal, err.Error())
}
