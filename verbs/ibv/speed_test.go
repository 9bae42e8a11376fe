//go:build rdma && cgo

package ibv

import (
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

// BenchmarkPairs takes a target's Write and Send as far as the doorbell, so it needs no device.
func BenchmarkPairs(b *testing.B) {
	data := make([]byte, 4096)
	for _, name := range []string{"preallocated", "built"} {
		b.Run(name, func(b *testing.B) {
			q := &queuePair{setUp: &setUp{domain: &domain{device: new(device)}}}
			must(b, q.allocate(verbs.QueueConfig{Prepared: 2}, arena.AnyNode))
			defer func() { must(b, arena.Unmap(q.mapping)) }()
			var write *verbs.Write
			var send *verbs.Send
			b.ReportAllocs()
			for built := name == "built"; b.Loop(); {
				if built || write == nil {
					write, send, q.requests, q.chains = new(verbs.Write), new(verbs.Send), q.requests[:0], q.chains[:0]
					if _, err := q.Prepare(write, send); err != nil {
						b.Fatal(err)
					}
				}
				write.From, write.To = verbs.Span{Bytes: data, Key: 1}, verbs.Remote{Address: 1 << 30, Key: 2}
				send.Head, send.Invalidate = verbs.Span{Bytes: data[:76], Key: 1}, 2
				for i, request := range q.requests {
					q.patch(&q.sends[i], request)
				}
			}
		})
	}
}

// BenchmarkPoll times only the Poll that takes a waiting batch, and reports the median.
func BenchmarkPoll(b *testing.B) {
	const batch = 32
	for _, c := range []struct {
		name               string
		legacy, timestamps bool
	}{{"iterator", false, false}, {"ibv_poll_cq", true, false}, {"iterator+timestamps", false, true}} {
		b.Run(c.name, func(b *testing.B) {
			p, addr := lab(b, Options{LegacyPoll: c.legacy})
			client, server := connectWith(b, p, listen(b, p, addr), addr.Addr(), verbs.QueueConfig{Sends: batch, Receives: 1, Prepared: batch, Timestamps: c.timestamps})
			open, err := server.domain.Register(server.memory, verbs.LocalWrite|verbs.RemoteWrite)
			must(b, err)
			defer open.Close()
			chain, err := client.qp.Prepare(slices.Repeat([]verbs.Request{&verbs.Write{
				Work: verbs.Work{Signal: true}, From: verbs.Span{Bytes: client.memory[:8], Key: client.region.LocalKey()},
				To: verbs.Remote{Address: verbs.Address(server.memory), Key: open.RemoteKey()},
			}}, batch)...)
			must(b, err)
			var times []time.Duration
			for b.Loop() {
				must(b, client.qp.Post(nil, []verbs.Chain{chain}))
				for left := batch; left > 0; {
					time.Sleep(5 * time.Millisecond)
					began := time.Now()
					taken, err := client.qp.Poll()
					if took := time.Since(began); len(taken) == batch {
						times = append(times, took)
					}
					must(b, err)
					left -= len(taken)
				}
			}
			slices.Sort(times)
			if len(times) == 0 {
				b.Fatal("no batch was ever whole")
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(times[len(times)/2])/batch, "ns/completion")
		})
	}
}
