package bench

import (
	"fmt"
	"math/rand/v2"

	"github.com/goiser/goiser/initiator"
)

// workload is what a job does.
type workload struct {
	random, fua bool
	readPercent uint64
	size        int64 // The bytes in one I/O. In this package a block is a range of that size.
	depth       int
	offset      int64 // Where the job's own part of the disk begins.
	blocks      int64 // The length of that part, in blocks.
}

// job keeps one session's queue full.
type job struct {
	workload
	*tally    // The jobs of one thread share this.
	queue     *initiator.Queue
	requests  []initiator.Request
	generator rand.PCG
	next      int64
	unread    int64   // The first block that has not been read back.
	ledger    *ledger // Nil without --verify.
}

// newJob returns a job whose requests have consecutive tags, starting at firstTag.
func newJob(queue *initiator.Queue, w workload, t *tally, firstTag int, verify bool) *job {
	j := &job{
		workload: w,
		tally:    t,
		queue:    queue,
		requests: make([]initiator.Request, w.depth),
	}
	j.generator.Seed(rand.Uint64(), rand.Uint64())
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
		block = int64(j.generator.Uint64() % uint64(j.blocks))
	} else {
		j.next++
		if j.next == j.blocks {
			j.next = 0
		}
	}
	if j.readPercent == 100 || j.generator.Uint64()%100 < j.readPercent {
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

// failureOf says what a failed request was for.
func failureOf(r *initiator.Request) error {
	if r.Op == initiator.OpRead {
		return fmt.Errorf("cannot read at byte %d: %w", r.Offset, r.Err)
	}
	return fmt.Errorf("cannot write at byte %d: %w", r.Offset, r.Err)
}
