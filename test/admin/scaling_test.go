package admin

import (
	"encoding/json"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// turnstile blocks reads until it is opened. They block on the connections' own goroutines at first, and on
// workers once the watchdog has seen one block.
type turnstile struct {
	*backend.Null
	inside atomic.Int32
	open   chan struct{}
}

func (s *turnstile) ReadAt(p []byte, off int64) (int, error) {
	s.inside.Add(1)
	<-s.open
	return s.Null.ReadAt(p, off)
}

func (s *turnstile) TryReadAt(p []byte, off int64) bool {
	_, err := s.ReadAt(p, off)
	return err == nil
}

// Other targets put all of a target's connections on one thread. Here eight sessions must be
// executing a command on one LUN at the same instant, which no shared thread or lock would allow.
func TestSessionsOfOneLUNRunInParallel(t *testing.T) {
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		t.Run(scheme, func(t *testing.T) {
			const sessions = 8
			null := &turnstile{Null: backend.NewNull(1 << 30), open: make(chan struct{})}
			server := rig.Serve(t, rig.Disks(null))
			var wg sync.WaitGroup
			defer wg.Wait()
			defer close(null.open)
			for range sessions {
				disk := rig.Dial(t, server.URL(scheme, 0), initiator.Options{Depth: 4})
				wg.Go(func() {
					if _, err := disk.ReadAt(make([]byte, 4096), 0); err != nil {
						t.Error(err)
					}
				})
			}
			rig.Eventually(t, "all sessions are in the backend", func() bool { return null.inside.Load() >= sessions })
		})
	}
}

// BenchmarkCoreScaling shows how the rate of one null LUN rises until the cores are used. Each session
// takes up to two, one at either end.
func BenchmarkCoreScaling(b *testing.B) {
	url := rig.ServeProcess(b, "--listen", "127.0.0.1:0", "null:1G").URL("iscsi")
	for _, sessions := range []int{1, 2, 4, 8} {
		b.Run(fmt.Sprint(sessions), func(b *testing.B) {
			var result struct{ IOPS float64 }
			for b.Loop() {
				output := rig.Run(b, "iser-init", "bench", url, "--json", "--time=2s", "--depth=8", "--jobs="+strconv.Itoa(sessions))
				rig.Check(b, json.Unmarshal([]byte(output), &result))
			}
			b.ReportMetric(result.IOPS, "IOPS")
			b.ReportMetric(0, "ns/op")
		})
	}
}
