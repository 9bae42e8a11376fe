package bench

import (
	"context"
	"time"

	"github.com/goiser/goiser/initiator"
)

// thread drives some jobs from one goroutine. Their queues are siblings, and a request's tag says
// which job it belongs to.
type thread struct {
	tally
	jobs  []*job
	depth int // The depth of each job.
}

// open returns the queue for the thread's next job.
func (t *thread) open(ctx context.Context, url string, memory int, options initiator.Options) (*initiator.Queue, error) {
	if len(t.jobs) == 0 {
		return initiator.OpenQueue(ctx, url, memory, options)
	}
	return t.jobs[0].queue.OpenSibling(ctx, url, memory, options)
}

// wait returns the requests of any job that have finished.
func (t *thread) wait(ctx context.Context) ([]*initiator.Request, error) {
	// Wait looks at the context only if no request has finished, which may never be so in a busy run.
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return t.jobs[0].queue.Wait(ctx)
}

// run is the measured loop. It reads the clock once for each batch of completions. All threads count
// from the same start, or one that is scheduled late would inflate the total.
func (t *thread) run(ctx context.Context, start time.Time, duration time.Duration) error {
	issued := make([]time.Duration, 0, len(t.jobs)*t.depth) // When each request was submitted, by tag.
	for _, j := range t.jobs {
		for i := range j.requests {
			issued = append(issued, time.Since(start))
			j.issue(&j.requests[i])
		}
	}
	for inFlight := len(issued); inFlight > 0; {
		done, err := t.wait(ctx)
		if err != nil {
			return err
		}
		now := time.Since(start)
		for _, r := range done {
			j := t.jobs[r.Tag/t.depth]
			if r.Err != nil || j.ledger != nil {
				if err := j.check(r); err != nil {
					return err
				}
			}
			record(t.latency, now-issued[r.Tag])
			if t.phases != nil {
				record(t.phases.queued, r.Sent-r.Submitted)
				record(t.phases.remote, r.Completed-r.Sent)
				record(t.phases.unpolled, r.Polled-r.Completed)
			}
			if now < duration {
				issued[r.Tag] = now
				j.issue(r)
			} else {
				inFlight--
			}
		}
		t.elapsed = now
	}
	return nil
}

// readBack checks every block that the run wrote.
func (t *thread) readBack(ctx context.Context) error {
	inFlight := 0
	for _, j := range t.jobs {
		for i := range j.requests {
			if j.issueReadBack(&j.requests[i]) {
				inFlight++
			}
		}
	}
	for inFlight > 0 {
		done, err := t.wait(ctx)
		if err != nil {
			return err
		}
		for _, r := range done {
			j := t.jobs[r.Tag/t.depth]
			if err := j.check(r); err != nil {
				return err
			}
			if !j.issueReadBack(r) {
				inFlight--
			}
		}
	}
	return nil
}
