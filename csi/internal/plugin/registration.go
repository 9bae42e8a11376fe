package plugin

import (
	"context"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// registerAgainAfter is the pause after the kubelet has refused the plugin.
const registerAgainAfter = 10 * time.Second

// Register tells the kubelet of the plugin at an endpoint, for as long as ctx lasts. The kubelet looks
// at each new socket in its folder plugins_registry, so a new socket is also how to ask again.
func Register(ctx context.Context, kubeletDir, endpoint string, logger *zap.Logger) error {
	for ctx.Err() == nil {
		listener, err := listen(filepath.Join(kubeletDir, "plugins_registry", Name+"-reg.sock"))
		if err != nil {
			return err
		}
		server := grpc.NewServer()
		registration.RegisterRegistrationServer(server, registrar{endpoint: endpoint, logger: logger, stop: server.Stop})
		release := context.AfterFunc(ctx, server.Stop)
		_ = server.Serve(listener) // However it ends, the remedy is a new socket.
		release()
	}
	return nil
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	endpoint string
	logger   *zap.Logger
	stop     func()
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: Name, Endpoint: r.endpoint, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if status.GetPluginRegistered() {
		r.logger.Info("registered with the kubelet")
	} else {
		r.logger.Warn("the kubelet has refused the driver; trying again", zap.String("error", status.GetError()))
		time.AfterFunc(registerAgainAfter, r.stop)
	}
	return &registration.RegistrationStatusResponse{}, nil
}
