package rig

import (
	"fmt"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// Server is our target, in this process.
type Server struct {
	*target.Server
	// Config is what it was started with, defaults included. Change it for a Reload.
	Config target.Config
	// Address is the first portal's host:port.
	Address string
	// Log is shown if the test fails.
	Log *Output
}

// Disks returns a configuration with the one target TargetName, and its LUNs numbered from 0.
func Disks(backends ...backend.Backend) target.Config {
	disks := make([]target.Disk, len(backends))
	for i, b := range backends {
		disks[i] = target.Disk{LUN: uint16(i), Name: fmt.Sprint("disk", i), Backend: b}
	}
	return target.Config{Targets: []target.Target{{Name: TargetName, Disks: disks}}}
}

// Memory returns a backend that is closed when the test ends.
func Memory(t testing.TB, size int64) *backend.Memory {
	t.Helper()
	memory, err := backend.NewMemory(size)
	Check(t, err)
	t.Cleanup(func() { memory.Close() })
	return memory
}

// Serve starts a target. By default it has a free loopback port and a new state directory.
func Serve(t testing.TB, config target.Config) *Server {
	t.Helper()
	if config.StateDir == "" {
		config.StateDir = t.TempDir()
	}
	return ServeStateless(t, config)
}

// ServeStateless is Serve without the default state directory, and so without the wait for its syncs.
func ServeStateless(t testing.TB, config target.Config) *Server {
	t.Helper()
	s := &Server{Config: config}
	if config.Portals == nil {
		s.Config.Portals = []target.Portal{{Address: "127.0.0.1:0"}}
	}
	if config.Logger == nil {
		s.Config.Logger, s.Log = Logger(t, "target")
	}
	var err error
	s.Server, err = target.Start(s.Config)
	Check(t, err)
	t.Cleanup(func() { s.Close() })
	s.Address = s.Addrs()[0].String()
	return s
}

// URL returns the URL of a LUN of the first target.
func (s *Server) URL(scheme string, lun int) string {
	return fmt.Sprintf("%s://%s/%s/%d", scheme, s.Address, s.Config.Targets[0].Name, lun)
}

// Logger returns a logger and what it has written, which a test that failed shows.
func Logger(t testing.TB, whose string) (*zap.Logger, *Output) {
	log := new(Output)
	t.Cleanup(func() {
		if text := log.String(); t.Failed() && text != "" {
			t.Logf("the %s's log:\n%s", whose, text[max(0, len(text)-8<<10):])
		}
	})
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(log), zap.DebugLevel)), log
}
