// Package plugin is what the controller and the node have in common as CSI plugins: their identity,
// their socket, and how a node is registered with its kubelet.
package plugin

import (
	"context"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/goiser/goiser/internal/cli"
)

// Name is the driver's name in Kubernetes.
const Name = "iser.goiser.github.io"

// Plugin is a gRPC server with the Identity service. Add the others to it, and then call Serve.
type Plugin struct {
	*grpc.Server
	listener net.Listener
}

// Listen returns a plugin on a Unix socket. It logs each call that fails.
func Listen(socket string, logger *zap.Logger) (*Plugin, error) {
	listener, err := listen(socket)
	if err != nil {
		return nil, err
	}
	logFailure := func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		response, err := handle(ctx, request)
		if err != nil {
			logger.Warn("a call has failed", zap.String("call", path.Base(info.FullMethod)),
				zap.Stringer("code", status.Code(err)), zap.String("error", status.Convert(err).Message()))
		}
		return response, err
	}
	p := &Plugin{grpc.NewServer(grpc.UnaryInterceptor(logFailure)), listener}
	csi.RegisterIdentityServer(p, identity{})
	return p, nil
}

// Serve answers calls until ctx ends, and then waits for those that are under way.
func (p *Plugin) Serve(ctx context.Context) error {
	defer context.AfterFunc(ctx, p.GracefulStop)()
	return p.Server.Serve(p.listener)
}

// listen replaces the socket that an earlier process has left.
func listen(socket string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(socket), 0o750); err != nil {
		return nil, fmt.Errorf("make the folder for a socket: %w", err)
	}
	if info, err := os.Lstat(socket); err == nil && info.Mode().Type() == os.ModeSocket {
		_ = os.Remove(socket) // If it stays, listening fails and says so.
	}
	return net.Listen("unix", socket)
}

type identity struct {
	csi.UnimplementedIdentityServer
}

func (identity) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: Name, VendorVersion: cli.Version()}, nil
}

func (identity) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{
		{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}}},
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}}},
	}}, nil
}

// Probe does not ask the target. The sidecars make no other call until it succeeds, and only the
// failures of those other calls reach `kubectl describe`.
func (identity) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}
