package bench

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

const block = 4096

// schemes returns the transports that need no device.
func schemes() []string { return []string{"iscsi", "iser+tcp"} }

// sessions are sibling queues, which one goroutine drives.
type sessions struct {
	queues []*initiator.Queue
	depth  int
}

// openSessions gives each of a session's requests a buffer of the given size.
func openSessions(b *testing.B, url string, count, depth, size int) *sessions {
	b.Helper()
	s, open := &sessions{depth: depth}, initiator.OpenQueue
	for range count {
		q, err := open(b.Context(), url, depth*size, initiator.Options{InitiatorName: rig.InitiatorName, Depth: depth})
		rig.Check(b, err)
		b.Cleanup(func() { q.Close() })
		s.queues, open = append(s.queues, q), q.OpenSibling
	}
	return s
}

// randomRead makes a request a 4k read from the first half of the image.
func randomRead(r *initiator.Request) {
	r.Op, r.Offset = initiator.OpRead, rand.Int64N(imageSize/2/block)*block
}

// run keeps every session's queue full for a time, and submits each request at least once. It calls
// prepare before a request is submitted, and finished with its session and latency.
func (s *sessions) run(ctx context.Context, length time.Duration, prepare func(*initiator.Request), finished func(session int, latency time.Duration)) error {
	requests := make([]initiator.Request, len(s.queues)*s.depth)
	submitted, end := make([]time.Time, len(requests)), time.Now().Add(length)
	submit := func(r *initiator.Request) {
		prepare(r)
		submitted[r.Tag] = time.Now()
		s.queues[r.Tag/s.depth].Submit(r)
	}
	for tag := range requests {
		memory := s.queues[tag/s.depth].Memory()
		size := len(memory) / s.depth
		requests[tag] = initiator.Request{Tag: tag, Data: memory[tag%s.depth*size:][:size]}
		submit(&requests[tag])
	}
	for inFlight := len(requests); inFlight > 0; {
		done, err := s.queues[0].Wait(ctx)
		if err != nil {
			return err
		}
		now := time.Now()
		for _, r := range done {
			if r.Err != nil {
				return r.Err
			}
			if now.After(end) {
				inFlight--
				continue
			}
			finished(r.Tag/s.depth, now.Sub(submitted[r.Tag]))
			submit(r)
		}
	}
	return nil
}

// read loads every session at once. It returns the total rate, and the slowest session's share as a
// part of an even one.
func (s *sessions) read(b *testing.B, length time.Duration) (iops, leastShare float64) {
	b.Helper()
	reads, total := make([]float64, len(s.queues)), 0.0
	rig.Check(b, s.run(b.Context(), length, randomRead, func(session int, _ time.Duration) {
		reads[session]++
		total++
	}))
	return total / length.Seconds(), slices.Min(reads) / total * float64(len(reads))
}

// idle keeps the sessions alive for a time, as an initiator with nothing to do does.
func (s *sessions) idle(b *testing.B, length time.Duration) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.Context(), length)
	defer cancel()
	for ctx.Err() == nil {
		_, _ = s.queues[0].Wait(ctx) // It fails only when the time is up.
	}
}
