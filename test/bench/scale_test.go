package bench

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

const sessionDepth = 8

// BenchmarkSessions measures 4k random reads at depth 8 in each of many sessions. The counts take
// turns, each with a target of its own, because a machine's speed drifts by more than they differ.
func BenchmarkSessions(b *testing.B) {
	counts := []int{10, 100, 1000}
	for _, scheme := range schemes() {
		b.Run(scheme, func(b *testing.B) {
			type sessionGroup struct {
				*sessions
				iops, shares []float64
			}
			groups := make([]sessionGroup, len(counts))
			for i, count := range counts {
				groups[i].sessions = openSessions(b, serve(b, image(b)).URL(scheme), count, sessionDepth, block)
			}
			for range *rounds {
				for i := range groups {
					c := &groups[i]
					iops, share := c.read(b, *runTime)
					c.iops, c.shares = append(c.iops, iops), append(c.shares, share)
				}
			}
			b.ReportMetric(0, "ns/op")
			for _, c := range groups {
				unit := func(name string) string { return fmt.Sprintf("%s@%d", name, len(c.queues)) }
				b.ReportMetric(median(func(i int) float64 { return c.iops[i] }), unit("IOPS"))
				b.ReportMetric(median(func(i int) float64 { return c.iops[i] / groups[0].iops[i] }), unit("x-fewest"))
				b.ReportMetric(slices.Min(c.shares), unit("least-share"))
			}
		})
	}
}

// percentOfCore returns how much of a core a process uses while a function runs.
func percentOfCore(b *testing.B, pid int, during func()) float64 {
	b.Helper()
	cpu, start := cpuTime(b, pid), time.Now()
	during()
	return 100 * float64(cpuTime(b, pid)-cpu) / float64(time.Since(start))
}

// BenchmarkIdle measures what 1,000 sessions cost the target once they have worked and gone quiet.
// Each initiator probes its disk every five seconds.
func BenchmarkIdle(b *testing.B) {
	const count, settle, span = 1000, 8 * time.Second, 5 * time.Second
	disk := image(b)
	for _, scheme := range schemes() {
		b.Run(scheme, func(b *testing.B) {
			target := serve(b, disk)
			empty := statusKiB(b, target.PID(), "RssAnon")
			s := openSessions(b, target.URL(scheme), count, sessionDepth, block)
			s.read(b, time.Second)
			s.idle(b, settle)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(func(int) float64 { return percentOfCore(b, target.PID(), func() { s.idle(b, span) }) }), "%core")
			b.ReportMetric((statusKiB(b, target.PID(), "RssAnon")-empty)/count, "KiB/session")
		})
	}
}

// BenchmarkTrickle measures what one session costs the target at 1,000 reads a second.
func BenchmarkTrickle(b *testing.B) {
	disk := image(b)
	for _, scheme := range schemes() {
		b.Run(scheme, func(b *testing.B) {
			target := serve(b, disk)
			s := openSessions(b, target.URL(scheme), 1, 1, block)
			trickle := func() {
				next := time.Now()
				rig.Check(b, s.run(b.Context(), *runTime, func(r *initiator.Request) {
					next = next.Add(time.Millisecond)
					pause := unix.NsecToTimespec(max(time.Until(next), 0).Nanoseconds())
					_ = unix.Nanosleep(&pause, nil) // Go's own timers are too coarse. The next pause makes up for a short one.
					randomRead(r)
				}, func(int, time.Duration) {}))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(func(int) float64 { return percentOfCore(b, target.PID(), trickle) }), "%core")
		})
	}
}

// BenchmarkLoginStorm restarts a target under 3,000 sessions, which all return at once and then work.
func BenchmarkLoginStorm(b *testing.B) {
	const count = 3000
	disk := image(b)
	for _, scheme := range schemes() {
		b.Run(scheme, func(b *testing.B) {
			target := rig.ServeProcess(b, "--listen", rig.FreeAddress(b), disk)
			s := openSessions(b, target.URL(scheme), count, 1, block)
			s.read(b, 0)
			firstCPU := cpuTime(b, target.PID())
			var seconds, cpu, peaks []float64
			for range *rounds {
				target.Restart()
				start := time.Now()
				s.read(b, 0)
				seconds = append(seconds, time.Since(start).Seconds())
				cpu = append(cpu, float64(cpuTime(b, target.PID()))/float64(firstCPU))
				s.read(b, *runTime)
				peaks = append(peaks, statusKiB(b, target.PID(), "VmHWM")/1024)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(func(i int) float64 { return seconds[i] }), "s-to-return")
			b.ReportMetric(median(func(i int) float64 { return cpu[i] }), "x-first-CPU")
			b.ReportMetric(slices.Max(peaks), "peak-MiB")
			b.ReportMetric(float64(strings.Count(target.Log(), "connection ended")), "logins-ended")
		})
	}
}
