package target

import (
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/goiser/goiser/target/backend"
)

func TestStartKeepsItsErrorsUnlessItMayDegrade(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	free, good, tiny := Portal{Address: "127.0.0.1:0"}, Disk{Backend: backend.NewNull(1 << 20)}, Disk{LUN: 1, Backend: backend.NewNull(100)}
	for reason, config := range map[string]Config{
		"in use":         {Portals: []Portal{free, {Address: taken.Addr().String()}}, Targets: []Target{{Disks: []Disk{good}}}},
		"than one block": {Portals: []Portal{free}, Targets: []Target{{Disks: []Disk{good, tiny}}}},
	} {
		config.Targets[0].Name = "iqn.2026-01.com.example:disks"
		if _, err := Start(config); !errors.As(err, new(*ConfigError)) || !strings.Contains(err.Error(), reason) {
			t.Fatalf("got %v, want %q", err, reason)
		}
		config.AllowDegraded = true
		server, err := Start(config)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := server.Reload(config); err != nil {
			t.Errorf("a fault that was there before refuses a reload: %v", err)
		}
		status := server.Status()
		reasons := status.Portals[len(status.Portals)-1].Reason + status.Disks[len(status.Disks)-1].Reason
		if !status.Portals[0].Up || !status.Disks[0].Ready || !strings.Contains(reasons, reason) || len(server.Addrs()) != 1 {
			t.Errorf("got %+v, want only %q", status, reason)
		}
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	}
}
