package bench

import (
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
)

// BenchmarkNeighbours measures the 99th percentile of a 4k reader's and a flusher's latency, beside a
// session with 128 heavy commands in flight. All three use one disk, and the heavy one its second half.
func BenchmarkNeighbours(b *testing.B) {
	const depth, sector, sameBlocks = 128, 512, 0xffff
	upperHalf := func(length int64) int64 { return imageSize/2 + rand.Int64N((imageSize/2-length)/block)*block }
	disk := image(b)
	for _, heavy := range []struct {
		name    string
		size    int
		prepare func(*initiator.Request)
	}{
		{"write-1M", 1 << 20, func(r *initiator.Request) { r.Op, r.Offset = initiator.OpWrite, upperHalf(1<<20) }},
		{"write-same", sector, func(r *initiator.Request) {
			cdb := scsi.WriteSame16(uint64(upperHalf(sameBlocks*sector)/sector), sameBlocks, false)
			r.Data[0] = 1 // Zeros would be a call to fallocate.
			r.Op, r.Command = initiator.OpCommand, initiator.Command{CDB: cdb[:], Out: r.Data}
		}},
	} {
		for _, scheme := range schemes() {
			b.Run(heavy.name+"/"+scheme, func(b *testing.B) {
				url := serve(b, disk).URL(scheme)
				neighbour := openSessions(b, url, 1, depth, heavy.size)
				reader, flusher := openSessions(b, url, 1, 1, block), openSessions(b, url, 1, 1, block)
				var reads, flushes []float64
				for range *rounds {
					var running sync.WaitGroup
					running.Go(func() { tail(b, neighbour, heavy.prepare) })
					running.Go(func() { reads = append(reads, tail(b, reader, randomRead)) })
					flushes = append(flushes, tail(b, flusher, func(r *initiator.Request) { r.Op = initiator.OpFlush }))
					running.Wait()
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(median(func(i int) float64 { return reads[i] }), "read-p99-ms")
				b.ReportMetric(median(func(i int) float64 { return flushes[i] }), "flush-p99-ms")
			})
		}
	}
}

// tail runs a load, and returns the 99th percentile of its latency in milliseconds.
func tail(b *testing.B, s *sessions, prepare func(*initiator.Request)) float64 {
	latencies := []time.Duration{*runTime} // It stands for the request that the end of the run cuts short.
	if err := s.run(b.Context(), *runTime, prepare, func(_ int, latency time.Duration) { latencies = append(latencies, latency) }); err != nil {
		b.Error(err)
	}
	slices.Sort(latencies)
	return latencies[len(latencies)*99/100].Seconds() * 1000
}
