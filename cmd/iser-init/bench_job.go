package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/goiser/goiser/initiator"
)

// longestLatency is the top of a histogram's range.
const longestLatency = time.Hour

// workload is what a job does.
type workload struct {
	random, fua bool
	readPercent uint64
	size        int64 // Of one I/O.
	depth       int
	offset      int64 // Of the job's own part of the disk,
	blocks      int64 // and its length, in I/Os.
}

// tally is what was measured.
type tally struct {
	reads, writes, verified int64
	elapsed                 time.Duration
	latency                 *hdrhistogram.Histogram
	phases                  *phases // Nil without --breakdown.
}

// phases are the three parts of an I/O's latency.
type phases struct{ queued, remote, unpolled *hdrhistogram.Histogram }

func newTally(breakdown bool) tally {
	histogram := func() *hdrhistogram.Histogram { return hdrhistogram.New(1, int64(longestLatency), 2) }
	t := tally{latency: histogram()}
	if breakdown {
		t.phases = &phases{histogram(), histogram(), histogram()}
	}
	return t
}

func (t *tally) add(other *tally) {
	t.reads += other.reads
	t.writes += other.writes
	t.verified += other.verified
	t.elapsed = max(t.elapsed, other.elapsed)
	t.latency.Merge(other.latency)
	if t.phases != nil {
		t.phases.queued.Merge(other.phases.queued)
		t.phases.remote.Merge(other.phases.remote)
		t.phases.unpolled.Merge(other.phases.unpolled)
	}
}

func record(h *hdrhistogram.Histogram, d time.Duration) {
	_ = h.RecordValue(int64(min(max(d, 0), longestLatency))) // It is in range.
}

// job keeps one session's queue full.
type job struct {
	workload
	tally
	queue    *initiator.Queue
	requests []initiator.Request
	issued   []time.Duration // When each request was submitted, from the start of the run.
	dice     rand.PCG
	next     int64
	ledger   *ledger // Nil without --verify.
}

func newJob(queue *initiator.Queue, w workload, breakdown, verify bool) *job {
	j := &job{
		workload: w,
		tally:    newTally(breakdown),
		queue:    queue,
		requests: make([]initiator.Request, w.depth),
		issued:   make([]time.Duration, w.depth),
	}
	j.dice.Seed(rand.Uint64(), rand.Uint64())
	for i := range j.requests {
		data := queue.Memory()[int64(i)*w.size:][:w.size]
		fill(data, rand.Uint64()) // Zeros would flatter a disk that compresses.
		j.requests[i] = initiator.Request{Tag: i, Data: data}
	}
	if verify {
		j.ledger = newLedger(w.blocks)
	}
	return j
}

// run is the measured loop. It reads the clock once for each batch of completions. All jobs count
// from the same start, or one that is scheduled late would inflate the total.
func (j *job) run(ctx context.Context, start time.Time, duration time.Duration) error {
	for i := range j.requests {
		j.issued[i] = time.Since(start)
		j.issue(&j.requests[i])
	}
	for inFlight := j.depth; inFlight > 0; {
		done, err := j.queue.Wait(ctx)
		if err != nil {
			return err
		}
		now := time.Since(start)
		for _, r := range done {
			if r.Err != nil || j.ledger != nil {
				if err := j.check(r); err != nil {
					return err
				}
			}
			record(j.latency, now-j.issued[r.Tag])
			if j.phases != nil {
				record(j.phases.queued, r.Sent-r.Submitted)
				record(j.phases.remote, r.Completed-r.Sent)
				record(j.phases.unpolled, r.Polled-r.Completed)
			}
			if now < duration {
				j.issued[r.Tag] = now
				j.issue(r)
			} else {
				inFlight--
			}
		}
		j.elapsed = now
		// A busy queue never sleeps, and so need not look at the context.
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (j *job) issue(r *initiator.Request) {
	block := j.next
	if j.random {
		block = int64(j.dice.Uint64() % uint64(j.blocks))
	} else if j.next++; j.next == j.blocks {
		j.next = 0
	}
	if j.readPercent == 100 || j.dice.Uint64()%100 < j.readPercent {
		r.Op, r.FUA = initiator.OpRead, false
		j.reads++
	} else {
		r.Op, r.FUA = initiator.OpWrite, j.fua
		j.writes++
	}
	if j.ledger != nil {
		block = j.ledger.begin(block, r)
	}
	r.Offset = j.offset + block*j.size
	j.queue.Submit(r)
}

func (j *job) check(r *initiator.Request) error {
	if r.Err != nil {
		return failureOf(r)
	}
	compared, same := j.ledger.end((r.Offset-j.offset)/j.size, r)
	if compared {
		j.verified++
	}
	if !same {
		return fmt.Errorf("verify failed: the %d bytes at offset %d are not what was last written there; check that nothing else writes to the disk", j.size, r.Offset)
	}
	return nil
}

// readBack checks every block that the run wrote.
func (j *job) readBack(ctx context.Context) error {
	var block int64
	var inFlight int
	issue := func(r *initiator.Request) {
		for block < j.blocks && j.ledger.blocks[block] == 0 {
			block++
		}
		if block < j.blocks {
			r.Op, r.Offset = initiator.OpRead, j.offset+block*j.size
			j.queue.Submit(r)
			block++
			inFlight++
		}
	}
	for i := range j.requests {
		issue(&j.requests[i])
	}
	for inFlight > 0 && ctx.Err() == nil {
		done, err := j.queue.Wait(ctx)
		if err != nil {
			return err
		}
		for _, r := range done {
			if err := j.check(r); err != nil {
				return err
			}
			inFlight--
			issue(r)
		}
	}
	return ctx.Err()
}
