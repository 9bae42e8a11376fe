package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	sessionDepth = 8
	sessionBlock = 4096
)

func openSessions(b *testing.B, url string, count int) (queues []*initiator.Queue) {
	b.Helper()
	for range count {
		q, err := initiator.OpenQueue(b.Context(), url, sessionDepth*sessionBlock, initiator.Options{InitiatorName: rig.InitiatorName, Depth: sessionDepth})
		rig.Check(b, err)
		b.Cleanup(func() { q.Close() })
		queues = append(queues, q)
	}
	return queues
}

// readUntil keeps a session's queue full, and returns how many reads finished in time.
func readUntil(ctx context.Context, q *initiator.Queue, start, end time.Time) (reads float64, err error) {
	requests := make([]initiator.Request, sessionDepth)
	submit := func(r *initiator.Request) {
		r.Offset = rand.Int64N(imageSize/sessionBlock) * sessionBlock
		q.Submit(r)
	}
	for i := range requests {
		requests[i].Data = q.Memory()[i*sessionBlock:][:sessionBlock]
		submit(&requests[i])
	}
	for inFlight := sessionDepth; inFlight > 0; {
		done, err := q.Wait(ctx)
		if err != nil {
			return 0, err
		}
		now := time.Now()
		for _, r := range done {
			if r.Err != nil {
				return 0, r.Err
			}
			if now.After(end) {
				inFlight--
				continue
			}
			if now.After(start) {
				reads++
			}
			submit(r)
		}
	}
	return reads, nil
}

// readAll loads every session at once. It returns the total rate, and the slowest session's share as
// a part of an even one.
func readAll(b *testing.B, queues []*initiator.Queue) (iops, leastShare float64) {
	b.Helper()
	const warmUp = 500 * time.Millisecond
	start := time.Now().Add(warmUp)
	reads, errs := make([]float64, len(queues)), make([]error, len(queues))
	var running sync.WaitGroup
	for i, q := range queues {
		running.Go(func() { reads[i], errs[i] = readUntil(b.Context(), q, start, start.Add(*runTime)) })
	}
	running.Wait()
	rig.Check(b, errors.Join(errs...))
	var total float64
	for _, n := range reads {
		total += n
	}
	return total / runTime.Seconds(), slices.Min(reads) / total * float64(len(queues))
}

// BenchmarkSessions measures 4k random reads at depth 8 in each of many sessions. The counts take
// turns, each with a target of its own, because a machine's speed drifts by more than they differ.
func BenchmarkSessions(b *testing.B) {
	counts := []int{10, 100, 1000}
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		b.Run(scheme, func(b *testing.B) {
			type crowd struct {
				queues       []*initiator.Queue
				iops, shares []float64
			}
			crowds := make([]crowd, len(counts))
			for i, count := range counts {
				crowds[i].queues = openSessions(b, serve(b, image(b)).URL(scheme), count)
			}
			for range *rounds {
				for i := range crowds {
					c := &crowds[i]
					iops, share := readAll(b, c.queues)
					c.iops, c.shares = append(c.iops, iops), append(c.shares, share)
				}
			}
			b.ReportMetric(0, "ns/op")
			for _, c := range crowds {
				unit := func(name string) string { return fmt.Sprintf("%s@%d", name, len(c.queues)) }
				b.ReportMetric(median(func(i int) float64 { return c.iops[i] }), unit("IOPS"))
				b.ReportMetric(median(func(i int) float64 { return c.iops[i] / crowds[0].iops[i] }), unit("x-fewest"))
				b.ReportMetric(slices.Min(c.shares), unit("least-share"))
			}
		})
	}
}

// BenchmarkIdle measures what 1,000 sessions cost the target once they have worked and gone quiet.
// The span includes a round of the target's pings.
func BenchmarkIdle(b *testing.B) {
	const count, settle, span = 1000, 8 * time.Second, 15 * time.Second
	disk := image(b)
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		b.Run(scheme, func(b *testing.B) {
			target := serve(b, disk)
			empty := residentKiB(b, target.PID())
			readAll(b, openSessions(b, target.URL(scheme), count))
			time.Sleep(settle)
			cpu := cpuTime(b, target.PID())
			time.Sleep(span)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*float64(cpuTime(b, target.PID())-cpu)/float64(span), "%core")
			b.ReportMetric((residentKiB(b, target.PID())-empty)/count, "KiB/session")
		})
	}
}
