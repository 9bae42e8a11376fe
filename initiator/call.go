package initiator

import (
	"context"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/scsi"
)

// The functions in this file let other goroutines run commands and wait for them. The owner must not call
// them, because it would be waiting for itself.

// start has the owner submit a request. The request's done channel must have room for one signal.
func (b *mailbox) start(r *Request) {
	if !b.send(message{request: r}) {
		r.Err = ErrClosed
		r.done <- struct{}{}
	}
}

// await reports whether a started request finished before ctx ended. If not, the caller must abandon it.
func await(ctx context.Context, r *Request) bool {
	select {
	case <-r.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// abandon gives up on a started request. It cancels the parts that have not been sent, and calls release
// when those in flight have ended and the buffer is free. That function must not block.
func (b *mailbox) abandon(r *Request, release func()) {
	releaseFinished := func() {
		<-r.done
		release()
	}
	posted := b.post(func(o *owner) {
		if r.tasks == 0 {
			releaseFinished()
		} else {
			o.io.abandon(r, release)
		}
	})
	if !posted {
		releaseFinished()
	}
}

// flush runs an [OpFlush].
func (b *mailbox) flush(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r := &Request{Op: OpFlush, done: make(chan struct{}, 1)}
	b.start(r)
	if !await(ctx, r) {
		b.abandon(r, func() {})
		return ctx.Err()
	}
	return r.Err
}

// run sends a command on this session and no other. The command carries out if that is not nil.
// Otherwise run returns a copy of the data that came back, up to in bytes.
func (s *session) run(ctx context.Context, cdb scsi.CDB, out []byte, in int) ([]byte, error) {
	p, mailbox := s.path, &s.path.shared.mailbox
	var buffer []byte
	select {
	case buffer = <-p.scratch:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-p.shared.background.Done():
		return nil, ErrClosed
	}
	release := func() { p.scratch <- buffer }
	sent := copy(buffer, out)
	r := &Request{Op: OpCommand, Command: Command{CDB: cdb[:], In: buffer[:in], Out: buffer[:sent]}, session: s, done: make(chan struct{}, 1)}
	clear(r.Command.In)
	mailbox.start(r)
	if !await(ctx, r) {
		mailbox.abandon(r, release)
		return nil, ctx.Err()
	}
	defer release()
	return slices.Clone(buffer[:min(in, r.Transferred)]), r.Err
}

// liveSessions returns the sessions that carry I/O, followed by the others that are known to lead to the
// disk. While no session carries I/O, it waits or fails as I/O does.
func (b *mailbox) liveSessions(ctx context.Context) ([]*session, error) {
	const retryEvery = 50 * time.Millisecond
	type answer struct {
		sessions []*session
		err      error
	}
	answers := make(chan answer, 1)
	for {
		if !b.post(func(o *owner) { answers <- answer{o.paths.requestSessions(), o.paths.failure} }) {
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
		pause(ctx, retryEvery)
	}
}
