package target

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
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

// lateDevice is a provider that has no device until it is given one.
type lateDevice struct {
	verbs.Provider
	present atomic.Bool
}

func (d *lateDevice) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	if !d.present.Load() {
		return nil, verbs.ErrNoDevice
	}
	return d.Provider.Listen(netip.AddrPortFrom(addr.Addr(), 0)) // The portal's own TCP listener has the port.
}

func TestAPortalServesTCPWhileItWaitsForItsDevice(t *testing.T) {
	device := &lateDevice{Provider: iwarp.New(iwarp.Options{})}
	server, err := Start(Config{AllowDegraded: true, Portals: []Portal{{Address: "127.0.0.1:0", Transports: []Transport{TCP, ISER}, Provider: device}}})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	before := server.Status().Portals[0]
	if before.Up || !slices.Equal(before.Transports, []Transport{TCP}) {
		t.Errorf("without its device the portal is %+v", before)
	}
	device.present.Store(true)
	for deadline := time.Now().Add(time.Minute); !server.Status().Portals[0].Up && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	if after := server.Status().Portals[0]; !slices.Equal(after.Transports, []Transport{TCP, ISER}) || after.Local != before.Local {
		t.Errorf("with its device the portal is %+v", after)
	}
}
