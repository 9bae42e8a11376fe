// Package initiator_test holds the initiator library's tests that need a faulty network or a foreign
// target.
package initiator_test

import (
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	diskSize  = 8 << 20
	quickPing = 400 * time.Millisecond
)

func dial(t testing.TB, url string, options initiator.Options) *initiator.Disk {
	t.Helper()
	options.Logger, _ = rig.Logger(t, "initiator")
	disk, err := initiator.Dial(t.Context(), url, options)
	rig.Check(t, err)
	t.Cleanup(func() { rig.Check(t, disk.Close()) })
	return disk
}

func write(t testing.TB, disk *initiator.Disk, data []byte) {
	t.Helper()
	_, err := disk.WriteAt(data, 0)
	rig.Check(t, err)
}

func wantBytes(t *testing.T, disk io.ReaderAt, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := disk.ReadAt(got, 0)
	rig.Check(t, err)
	rig.Same(t, "the disk", got, want)
}

func awaitState(t testing.TB, disk *initiator.Disk, path int, state initiator.PathState) {
	t.Helper()
	rig.Eventually(t, "a path is "+string(state), func() bool { return disk.Paths()[path].State == state })
}

// proxied returns a proxy in front of an address, and the URL through it.
func proxied(t testing.TB, address, url string) (*rig.Proxy, string) {
	proxy := rig.NewProxy(t, address)
	return proxy, strings.Replace(url, address, proxy.Address, 1)
}

func eachTransport(t *testing.T, test func(t *testing.T, s *rig.Server, url string)) {
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		t.Run(scheme, func(t *testing.T) {
			s := rig.Serve(t, rig.Disks(rig.Memory(t, diskSize)))
			test(t, s, s.URL(scheme, 0))
		})
	}
}

// failOverAndBack has the first path keep a write until a newer one has gone by the second.
func failOverAndBack(t *testing.T, address, first, second string) {
	proxy, first := proxied(t, address, first)
	disk := dial(t, first, initiator.Options{Paths: []string{second}, PingInterval: quickPing, FenceAfter: initiator.Forever})
	before := proxy.Bytes(rig.ToTarget)
	proxy.BlackHole()
	write(t, disk, rig.Random(1, 4096))
	if proxy.Bytes(rig.ToTarget) == before || disk.Stats().Fences == 0 {
		t.Fatalf("no write was held and fenced: %+v", disk.Stats())
	}
	newer := rig.Random(2, 4096)
	write(t, disk, newer)

	proxy.Release()
	awaitState(t, disk, 0, initiator.PathActive)
	rig.Eventually(t, "I/O returns to the first path", func() bool {
		before = proxy.Bytes(rig.ToInitiator)
		wantBytes(t, disk, newer)
		return proxy.Bytes(rig.ToInitiator)-before >= len(newer)
	})
}

func TestHeldWriteDoesNotLandAfterFailover(t *testing.T) {
	eachTransport(t, func(t *testing.T, s *rig.Server, url string) { failOverAndBack(t, s.Address, url, s.URL("iscsi", 0)) })
}

func TestCutsAtAnyByte(t *testing.T) {
	eachTransport(t, func(t *testing.T, s *rig.Server, url string) {
		proxy, url := proxied(t, s.Address, url)
		disk := dial(t, url, initiator.Options{Sessions: 2})
		for i, after := range []int{0, 1, 47, 100, 9000, 300_000} {
			data := rig.Random(uint64(i), 1<<20)
			proxy.CutAfter(rig.ToTarget, after)
			write(t, disk, data)
			proxy.CutAfter(rig.ToInitiator, after)
			wantBytes(t, disk, data)
		}
		rig.Eventually(t, "sessions were cut and are back", func() bool { return disk.Stats().Reconnects > 0 })
	})
}

func TestLoginIntoSilenceIsGivenUp(t *testing.T) {
	eachTransport(t, func(t *testing.T, s *rig.Server, url string) {
		proxy, url := proxied(t, s.Address, url)
		disk := dial(t, url, initiator.Options{PingInterval: quickPing, LoginTimeout: time.Hour})
		proxy.BlackHole()
		rig.Eventually(t, "a login is stuck", func() bool { return proxy.Connections() > 1 })
		proxy.Readmit()
		awaitState(t, disk, 0, initiator.PathActive)
	})
}

func TestReturningPathCatchesUpWithTheRegistration(t *testing.T) {
	for name, want := range map[string][]uint64{"registered": {1, 1, 2}, "preempted": {2}} {
		t.Run(name, func(t *testing.T) {
			s, ctx := rig.Serve(t, rig.Disks(rig.Memory(t, diskSize))), t.Context()
			proxy, second := proxied(t, s.Address, s.URL("iscsi", 0))
			disk, rival := dial(t, s.URL("iscsi", 0), initiator.Options{Paths: []string{second}}), dial(t, s.URL("iscsi", 0), initiator.Options{}).Reservations()
			proxy.BlackHole()
			proxy.Cut()
			awaitState(t, disk, 1, initiator.PathConnecting)
			rig.Check(t, disk.Reservations().Register(ctx, 1, false))
			rig.Check(t, rival.Register(ctx, 2, false))
			if name == "preempted" {
				rig.Check(t, rival.Preempt(ctx, 2, 1, initiator.WriteExclusive))
			}
			proxy.Release()
			awaitState(t, disk, 1, initiator.PathActive)
			status, err := rival.Status(ctx)
			slices.Sort(status.Keys)
			if err != nil || !slices.Equal(status.Keys, want) {
				t.Errorf("the status is %+v, %v", status, err)
			}
		})
	}
}
