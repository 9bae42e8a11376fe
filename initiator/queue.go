package initiator

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/fifo"
	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/scsi"
)

// A request passes through these stages, all in the owner's goroutine:
//
//	Submit   checks it, and makes it one waiting task.
//	dispatch cuts waiting tasks into commands on the sessions of the route (command.go).
//	settle   ends an answered task, or has it wait again (outcome.go).
//	Poll     hands back the requests whose tasks have all ended (driver.go).
//
// Whatever blocks (logins, inspections, fences) runs in other goroutines, which reach the owner
// through its mailbox (mailbox.go).

// Queue is a remote disk with one owner: one goroutine at a time may call Submit, Poll, Wait, Arm,
// OpenSibling and Close. Its other methods are safe for any goroutine.
//
// The sessions move only inside Poll, Wait and Arm, so the owner keeps calling them even when it has
// nothing to submit. Otherwise a target may drop the session, which costs the next request a login.
type Queue struct {
	options Options
	paths   []*path
	route   []*session   // Those that take I/O.
	disk    *description // Nil until the disk is open.

	waiting   fifo.Queue[task]
	delayed   []task
	strays    int   // Abandoned writes in flight, which later writes must not overtake.
	lostWrite error // A write failed after its GOOD; the next flush says so.

	clock    monotonic.Clock
	now, due time.Duration // This turn's time, and the next tick's.
	recovery

	mapping, memory, zeros []byte

	*driver
	member *reactor.Member

	mailbox      mailbox
	status       status
	identity     atomic.Pointer[identity]
	registration atomic.Pointer[registration]

	background context.Context
	stop       context.CancelFunc
	helpers    sync.WaitGroup
}

// Memory returns the buffers that requests' data must lie in. They are mapped until Close.
func (q *Queue) Memory() []byte { return q.memory }

// Submit queues a request, which the next Poll, Wait or Arm sends. There is no limit on how many may
// wait. A bad request comes back like any other, with its error.
func (q *Queue) Submit(r *Request) {
	if r.tasks > 0 {
		panic("initiator: a request was submitted while it was in the queue")
	}
	r.Err, r.Transferred, r.Times, r.progress = nil, 0, Times{}, progress{tasks: 1}
	if q.options.Timestamps {
		r.Submitted = q.clock.Now()
	}
	t := task{request: r, op: r.Op}
	switch r.Op {
	case OpRead, OpWrite:
		t.offset, t.length = r.Offset, int64(len(r.Data))
	case OpDiscard, OpWriteZeroes:
		t.offset, t.length = r.Offset, r.Length
	}
	if err := q.check(r, t); err != nil || t.length == 0 && r.Op != OpFlush && r.Op != OpCommand {
		q.end(t, err)
	} else {
		q.enqueue(t)
	}
}

func (q *Queue) check(r *Request, t task) error {
	switch {
	case q.closed:
		return ErrClosed
	case r.pinned != nil || r.Op == OpFlush:
		return nil
	case r.Op == OpCommand:
		_, data, _ := r.Command.encode()
		if err := r.Command.check(q.disk.MaxTransfer); err != nil {
			return err
		}
		return q.checkBuffer(data)
	case r.Op > OpCommand:
		return fmt.Errorf("%d is no operation; use one of the constants", r.Op)
	case t.offset < 0 || t.length < 0 || t.length > q.disk.Size-t.offset:
		return outOfRange(t.offset, t.length, q.disk.Size)
	case (t.offset|t.length)&int64(q.disk.BlockSize-1) != 0:
		return fmt.Errorf("%d bytes at offset %d are not whole blocks; use multiples of %d", t.length, t.offset, q.disk.BlockSize)
	case r.Op == OpDiscard && !q.disk.Thin:
		return fmt.Errorf("%w: the disk is not thin provisioned, so it cannot discard; write zeros instead", errors.ErrUnsupported)
	case r.Op == OpRead || r.Op == OpWrite:
		return q.checkBuffer(r.Data)
	}
	return nil
}

func outOfRange(offset, length, size int64) error {
	return fmt.Errorf("%d bytes at offset %d are %w; stay within its %d bytes", length, offset, ErrOutOfRange, size)
}

func (q *Queue) checkBuffer(data []byte) error {
	if _, inside := arena.Offset(q.memory, data); !inside && len(data) > 0 {
		return errors.New("a request's buffer is not the queue's; use a part of Queue.Memory")
	}
	return nil
}

func (c *Command) check(maxTransfer int) error {
	const shortestCDB = 6
	switch {
	case len(c.CDB) < shortestCDB || len(c.CDB) > len(scsi.CDB{}):
		return fmt.Errorf("a CDB has %d bytes; give 6 to 16", len(c.CDB))
	case len(c.In) > 0 && len(c.Out) > 0:
		return errors.New("a command moves data both ways; give only one of In and Out")
	case len(c.In)+len(c.Out) > maxTransfer:
		return fmt.Errorf("a command moves %d bytes; use at most %d", len(c.In)+len(c.Out), maxTransfer)
	}
	return nil
}

func (q *Queue) enqueue(t task) {
	q.member.Schedule()
	switch s := t.request.pinned; {
	case s == nil:
		q.waiting.Push(t)
	case s.path.session == s:
		s.pinned.Push(t)
	default:
		q.end(t, errSessionLost)
	}
}

// dropFailed runs a check on every session, and drops those on which it fails.
func (q *Queue) dropFailed(check func(*session) error) {
	for _, p := range q.paths {
		if s := p.session; s != nil {
			if err := check(s); err != nil {
				q.drop(s, err)
			}
		}
	}
}

// dispatch hands the datamovers what they have room for.
func (q *Queue) dispatch() {
	for _, p := range q.paths {
		if s := p.session; s != nil {
			s.sendControls()
			for s.pinned.Len() > 0 && !s.resetting() {
				if !s.sendFirst(&s.pinned) {
					break
				}
			}
		}
	}
	for q.failure != nil && q.waiting.Len() > 0 {
		q.end(q.waiting.Pop(), q.failure)
	}
	for q.waiting.Len() > 0 && (q.strays == 0 || !q.waiting.Front().request.mutates()) {
		s := q.leastBusy()
		if s == nil || !s.sendFirst(&q.waiting) {
			break
		}
	}
}

func (q *Queue) leastBusy() (best *session) {
	for _, s := range q.route {
		if (best == nil || s.inFlight < best.inFlight) && s.windowOpen() && !s.inDoubt() && !s.resetting() {
			best = s
		}
	}
	return best
}
