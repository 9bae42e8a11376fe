package initiator_test

import (
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// BenchmarkFailover times a write whose path falls silent, with the default timeouts.
func BenchmarkFailover(b *testing.B) {
	s := rig.Serve(b, rig.Disks(rig.Memory(b, diskSize)))
	proxy, first := proxied(b, s.Address, s.URL("iser+tcp", 0))
	disk := dial(b, first, initiator.Options{Paths: []string{s.URL("iscsi", 0)}})
	for b.Loop() {
		write(b, disk, make([]byte, 4096))
		proxy.BlackHole()
		write(b, disk, make([]byte, 4096))
		b.StopTimer()
		proxy.Release()
		awaitState(b, disk, 0, initiator.PathActive)
		b.StartTimer()
	}
}

// BenchmarkResumeAfterRestart times a write from the moment that the target listens again.
func BenchmarkResumeAfterRestart(b *testing.B) {
	s := rig.Serve(b, rig.Disks(rig.Memory(b, diskSize)))
	s.Config.Portals[0].Address = s.Address
	disk := dial(b, s.URL("iscsi", 0), initiator.Options{})
	for b.Loop() {
		b.StopTimer()
		rig.Check(b, s.Close())
		time.Sleep(time.Second)
		var err error
		s.Server, err = target.Start(s.Config)
		rig.Check(b, err)
		b.StartTimer()
		write(b, disk, make([]byte, 4096))
	}
}

// BenchmarkResumeAfterSilence times a write from the moment that new connections get through again.
func BenchmarkResumeAfterSilence(b *testing.B) {
	s := rig.Serve(b, rig.Disks(rig.Memory(b, diskSize)))
	proxy, url := proxied(b, s.Address, s.URL("iscsi", 0))
	disk := dial(b, url, initiator.Options{PingInterval: quickPing})
	for b.Loop() {
		b.StopTimer()
		before := proxy.Connections()
		proxy.BlackHole()
		rig.Eventually(b, "a probe is lost", func() bool { return proxy.Connections() > before+1 })
		proxy.Readmit()
		b.StartTimer()
		write(b, disk, make([]byte, 4096))
	}
}
