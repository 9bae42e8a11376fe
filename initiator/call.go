package initiator

import (
	"context"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/scsi"
)

// These calls are made outside the owner, and block until it has answered.

// start submits a request from outside the owner. Its done channel has room for one signal.
func (q *Queue) start(r *Request) {
	if !q.mail(letter{request: r}) {
		r.Err = ErrClosed
		r.done <- struct{}{}
	}
}

// await reports whether a started request finished before ctx ended. If not, it must be abandoned.
func await(ctx context.Context, r *Request) bool {
	select {
	case <-r.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// abandon withdraws what has not been sent of a started request. When the rest has ended it calls
// release, which must not block.
func (q *Queue) abandon(r *Request, release func()) {
	reap := func() {
		<-r.done
		release()
	}
	posted := q.post(func() {
		if r.tasks == 0 {
			reap()
			return
		}
		if r.Err, r.abandoned = context.Canceled, release; r.mutates() {
			q.strays++
		}
		q.failWaiting(func(t task) bool { return t.request == r }, r.Err)
	})
	if !posted {
		reap()
	}
}

// Sync makes durable every write that has finished. The owner must be polling, so it cannot be the
// caller: it submits [OpFlush] instead.
func (q *Queue) Sync(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r := &Request{Op: OpFlush, done: make(chan struct{}, 1)}
	if q.start(r); !await(ctx, r) {
		q.abandon(r, func() {})
		return ctx.Err()
	}
	return r.Err
}

// run sends a command on this session alone, from outside the owner. It sends out if that is not nil,
// and otherwise returns a copy of up to in bytes.
func (s *session) run(ctx context.Context, cdb scsi.CDB, out []byte, in int) ([]byte, error) {
	p, q := s.path, s.path.queue
	var buffer []byte
	select {
	case buffer = <-p.scratch:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-q.background.Done():
		return nil, ErrClosed
	}
	release := func() { p.scratch <- buffer }
	r := &Request{Op: OpCommand, Command: Command{CDB: cdb[:], In: buffer[:in], Out: buffer[:copy(buffer, out)]}, pinned: s, done: make(chan struct{}, 1)}
	clear(r.Command.In)
	if q.start(r); !await(ctx, r) {
		q.abandon(r, release)
		return nil, ctx.Err()
	}
	defer release()
	return slices.Clone(buffer[:min(in, r.Transferred)]), r.Err
}

// liveSessions waits as I/O does for a route, and returns its sessions followed by the others that are
// known to lead to the disk.
func (q *Queue) liveSessions(ctx context.Context) ([]*session, error) {
	const retryEvery = 50 * time.Millisecond
	type answer struct {
		sessions []*session
		err      error
	}
	for answers := make(chan answer, 1); ; pause(ctx, retryEvery) {
		if !q.post(func() { answers <- answer{q.verifiedSessions(), q.failure} }) {
			return nil, ErrClosed
		}
		select {
		case a := <-answers:
			if a.sessions != nil || a.err != nil {
				return a.sessions, a.err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (q *Queue) verifiedSessions() []*session {
	if len(q.route) == 0 {
		q.wanted = true
		return nil
	}
	sessions := slices.Clone(q.route)
	for _, p := range q.paths {
		if p.verified() && !slices.Contains(sessions, p.session) {
			sessions = append(sessions, p.session)
		}
	}
	return sessions
}
