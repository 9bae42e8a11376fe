package main

import (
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
	*tally   // Its thread's.
	queue    *initiator.Queue
	requests []initiator.Request
	dice     rand.PCG
	next     int64
	unread   int64   // The first block that has not been read back.
	ledger   *ledger // Nil without --verify.
}

// newJob gives the requests consecutive tags.
func newJob(queue *initiator.Queue, w workload, t *tally, firstTag int, verify bool) *job {
	j := &job{
		workload: w,
		tally:    t,
		queue:    queue,
		requests: make([]initiator.Request, w.depth),
	}
	j.dice.Seed(rand.Uint64(), rand.Uint64())
	for i := range j.requests {
		data := queue.Memory()[int64(i)*w.size:][:w.size]
		fill(data, rand.Uint64()) // Zeros would flatter a disk that compresses.
		j.requests[i] = initiator.Request{Tag: firstTag + i, Data: data}
	}
	if verify {
		j.ledger = newLedger(w.blocks)
	}
	return j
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

// issueReadBack reads the next block that the run wrote, and reports whether there is one.
func (j *job) issueReadBack(r *initiator.Request) bool {
	for j.unread < j.blocks && j.ledger.blocks[j.unread] == 0 {
		j.unread++
	}
	if j.unread == j.blocks {
		return false
	}
	r.Op, r.Offset = initiator.OpRead, j.offset+j.unread*j.size
	j.queue.Submit(r)
	j.unread++
	return true
}
